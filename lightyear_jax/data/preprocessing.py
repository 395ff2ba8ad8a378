"""The stored record of how a sample becomes a model's input. Nothing in it looks at a batch."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from lightyear_jax.core.errors import InputError
from lightyear_jax.data import arrays, features, grids, pixels, scales, tokens
from lightyear_jax.data.dataset import Rows
from lightyear_jax.data.formats import dicom, pictures
from lightyear_jax.data.formats.media import Media
from lightyear_jax.data.options import DataOptions
from lightyear_jax.data.table import Table

KEYS = ("image", "white", "mean", "std", "coding")


@dataclass(frozen=True)
class Preprocessing:
    """Its fields are keys of `run.json`, and of an exported file.

    Attributes:
      image: the shape of one input.
      white: the value of white on the scale of `mean` and `std`, unless that has units of its own.
      coding: `Dataset.coding`.
    """

    image: Sequence[int]
    white: int | None
    mean: Sequence[float]
    std: Sequence[float]
    coding: Mapping[str, Any]

    @classmethod
    def of(cls, description: Mapping[str, Any]) -> "Preprocessing":
        return cls(tuple(description["image"]), *map(description.__getitem__, KEYS[1:]))

    @property
    def takes_rows(self) -> bool:
        """Of features or tokens, which are no pixels."""
        return len(self.image) == 1 or self.image[:-1] == (1, 1)

    @property
    def options(self) -> DataOptions:
        """How to find the samples of a source."""
        headers = {header.partition("[")[0]: None for header in self.coding.get("columns", ())}
        return DataOptions(
            features=tuple(headers or self.coding.get("channels", ())) or None,
            axes="dhw" if len(self.image) == 4 else "hwc",
            size=None if self.takes_rows else tuple(self.image[:-1]),  # type: ignore[arg-type]
            tokens=len(self.image) == 1,
        )

    def of_table(self, table: Table) -> Iterator[Rows]:
        return map(self._standardised, features.coded(table, self.coding))

    def of_arrays(self, given: Any) -> Iterator[Rows]:
        """A batch, one sample, or a list of arrays or Pillow images of any sizes."""
        if len(self.image) == 1:
            return iter(self._tokens(np.concatenate(_stacks(given))))
        return (self._of_array(x) for raw in _stacks(given) for x in self._batch(raw))

    def of_file(self, image: Media) -> list[Rows]:
        """One input; or several that cover a volume which is larger than any in training."""
        header, shape, coding = image.header, tuple(self.image), self.coding
        mixes = {header.channels, shape[-1]} <= {1, 3} and not image.channels
        if len(header.size) != len(shape) - 1 or not (mixes or header.channels == shape[-1]):
            raise InputError(
                f"{image} has the shape {(*header.size, header.channels)}, channels last, and the "
                f"model takes {shape}. Give files with as many sides and channels."
            )
        if image.channels and list(image.channels) != coding.get("channels", list(image.channels)):
            raise InputError(
                f"{image} has the channels {image.channels}. Give {coding['channels']}."
            )
        window = coding.get("window") or ("file" if header.has_window and self.white else "none")
        values = grids.resampled(image, shape, {**coding, "window": window}, np.dtype(header.dtype))
        white = header.white_under(window, coding.get("bits"))
        if (factor := coding.get("scales", {}).get(scales.kind_of(white))) is None:
            if not self.white and white in (1, 255) and not header.is_scan and "window" in coding:
                raise InputError(
                    f"{image} is a picture, and the run was trained on scans in their own units. "
                    "Give scans, or train with a data.window."
                )
            factor = self._factor(values, white, image)
        padded = pixels.framed(values, self._canvas(values.shape[:-1]), values.min())
        return [self._standardised(padded[tile], factor) for tile in self._tiles(padded.shape)]

    def joined(self, outputs: Sequence[Rows], image: Media) -> Rows:
        """One output from those for `of_file(image)`: their mean, in its place if it is a mask."""
        if outputs[0].ndim == 1:
            return np.asarray(np.mean(outputs, 0))
        size = grids.size_at(image.header, self.coding.get("spacing")) or tuple(self.image[:-1])
        canvas = self._canvas(size)
        total, count = np.zeros((*canvas, outputs[0].shape[-1]), "f4"), np.zeros((*canvas, 1), "f4")
        for tile, output in zip(self._tiles(canvas), outputs, strict=True):
            total[tile] += output
            count[tile] += 1
        return pixels.framed(total / count, size, 0)

    def _canvas(self, size: Sequence[int]) -> tuple[int, ...]:
        return tuple(map(max, size, self.image))

    def _tiles(self, canvas: Sequence[int]) -> Iterator[tuple[slice, ...]]:
        spans = [
            [
                slice(at, at + side)
                for at in np.linspace(0, whole - side, -(-whole // side), dtype=int)
            ]
            for whole, side in zip(canvas, self.image[:-1], strict=False)
        ]
        return itertools.product(*spans)

    def _standardised(self, x: Rows, factor: float = 1) -> Rows:
        mean, std = np.array(self.mean, np.float32), np.array(self.std, np.float32)
        return np.asarray((x * np.float32(factor) - mean) * (1 / std), np.float32)

    def _of_array(self, x: Rows) -> Rows:
        if self.takes_rows:
            return self._standardised(x)
        window, white = self.coding.get("window"), scales.of_type(x.dtype, self.coding.get("bits"))
        if isinstance(window, list) and not white and (x.min() < 0 or x.max() > 1):
            x = dicom.windowed(x, *window)
        factor = self._factor(x, white, "An image")
        return self._standardised(pixels.conform(x, tuple(self.image), x.dtype), factor)

    def _factor(self, x: Rows, white: int | None, name: object) -> float:
        """What brings values of this white, or floats, to the scale of the training data."""
        ours = self.white
        reach = np.max(np.add(self.mean, np.multiply(3, self.std)))
        if not ours or white == ours or (ours > 1 and reach <= 16):  # bytes may be mere flags
            return 1
        low, peak = float(x.min()), float(x.max())
        if white and not scales.is_filled(white, peak):
            if ours == 255 and peak <= 255:
                return 1
            raise InputError(
                f"{name} reaches only {peak:g} of {white:,}, so it may be dark, or use fewer bits. "
                "Save it as the training images were, or train with data.bits."
            )
        if own := white or scales.of_floats(low, peak):
            return ours / own
        if low < -ours / 4 or peak > max(16, 2 * ours) or (low < -0.25 and peak < 16):
            raise InputError(
                f"{name} holds {low:.3g} to {peak:.3g}, and the training images had 0 to {ours}. "
                "Give raw pixels on that scale."
            )
        return 1

    def _tokens(self, x: Rows) -> Rows:
        (length,), vocabulary = self.image, self.coding["vocabulary"]
        if x.dtype.kind == "U" and "alphabet" in self.coding:
            x = tokens.of_text(x.ravel().tolist(), self.coding["alphabet"])
        x = np.atleast_2d(x)
        if x.shape[1:] != (length,) or not (x.size and tokens.are_valid(x, vocabulary)):
            raise InputError(
                f"The model takes rows of {length} tokens, from 0 to {vocabulary - 1}, and "
                f"these are {x.shape} of {x.dtype}. Match them."
            )
        return x.astype(np.int32)

    def _batch(self, raw: Rows) -> Iterator[Rows]:
        """Each [..., height, width, channels] sample of a batch, or the one that `raw` is."""
        shape, channels = tuple(self.image), self.image[-1]
        if raw.ndim in (1, 2) and raw.shape[-1] == math.prod(shape) and raw.shape != shape[:2]:
            batch = raw.reshape(-1, *shape)
        elif self.takes_rows and raw.shape[-3:] != shape and raw.shape != (1, 1):
            raise InputError(
                f"The model takes rows of {channels} features, not {raw.shape}. Match them."
            )
        else:
            batch = raw[None] if _is_one(raw.shape, shape) else raw
            batch = batch[..., None] if batch.ndim == len(shape) else batch
        colours = (1, 2, 3, 4) if channels in (1, 3) and len(shape) == 3 else (channels,)
        is_last = batch.shape[-1] == channels or (
            batch.shape[-1] in colours and batch.shape[1] != channels
        )
        if batch.ndim != len(shape) + 1 or not (is_last or batch.shape[1] in colours):
            raise InputError(f"The model takes samples of {shape}, not {raw.shape}. Match them.")
        for one in batch:
            x = arrays.as_images(one[None], "the images", "hwc" if is_last else "chw")[0]
            # Integers of no stated depth, as in a Python list, are on the training data's scale.
            yield x if raw.dtype in (np.uint8, np.uint16) else x.astype(np.float32)


def _stacks(given: Any) -> list[Rows]:
    """One array, or one for each image of a list, whose sizes may differ."""
    if isinstance(given, Image.Image):
        return [pictures.pixels_of(given)[None]]
    if isinstance(given, list | tuple) and any(
        isinstance(one, Image.Image) or getattr(one, "ndim", 0) > 1 for one in given
    ):
        return [
            _stacks(one)[0] if isinstance(one, Image.Image) else np.asarray(one)[None]
            for one in given
        ]
    try:
        return [np.atleast_1d(given)]
    except ValueError:
        raise InputError("The images differ in shape. Give a list of arrays, one each.") from None


def _is_one(given: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    if len(given) != len(shape):
        return len(given) < len(shape)
    if len(shape) == 4:
        return shape[-1] > 1 or given[-1] == 1
    if given[1:] == shape[:2] or given[2] not in (1, 3, 4, shape[2]):
        return given[0] == shape[2] > 1  # channels first, unless it is a batch of grey images
    return True
