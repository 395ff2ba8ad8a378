"""From images as a caller holds them to the batch that a run's model was trained on."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from PIL import Image

from lightyear_jax.core.errors import InputError, warn
from lightyear_jax.data import pixels, tokens
from lightyear_jax.data.dataset import Rows
from lightyear_jax.data.readers import arrays, pictures
from lightyear_jax.runs.folder import Record

_FAR = 20  # deviations of the training pixels


def standardised(images: Any, description: Record) -> Iterator[Rows]:
    """Each sample as the model takes it."""
    shape = tuple(description["image"])
    if len(shape) == 1:
        return iter(_tokens(images, shape[0], description["coding"]))
    return _scaled([_stack(raw, shape) for raw in _raw_stacks(images)], description)


def of_file(values: Rows, description: Record, file: object) -> Rows:
    """A file's [..., height, width, channels] values, as the model takes them."""
    shape = tuple(description["image"])
    mixes = len(shape) == 3 and {values.shape[-1], shape[-1]} <= {1, 3}
    if values.ndim != len(shape) or not (mixes or values.shape[-1] == shape[-1]):
        raise InputError(
            f"{file} has the shape {values.shape}, channels last, and the model takes {shape}. "
            "Give files with as many sides and channels."
        )
    return next(
        _scaled(
            [values[None].astype(values.dtype if values.dtype.kind == "u" else "f4")], description
        )
    )


def batches(samples: Iterator[Rows], description: Record, chunk: int) -> Iterator[Rows]:
    """Stacks of at most `chunk` standardised samples."""
    total, count = 0.0, 0
    while rows := list(itertools.islice(samples, chunk)):
        yield (batch := np.stack(rows))
        total, count = total + float(batch.mean()) * len(rows), count + len(rows)
    if len(description["image"]) > 1 and abs(total) > _FAR * count:
        warn(
            f"The images lie {total / count:.0f} deviations from the training pixels' mean, "
            f"{np.mean(description['mean']):.3g}. Give them on the scale of the training data."
        )


def _scaled(stacks: Sequence[Rows], description: Record) -> Iterator[Rows]:
    shape, factors = tuple(description["image"]), _factors(stacks, description)
    mean, std = (np.array(description[key], np.float32) for key in ("mean", "std"))
    for x in itertools.chain.from_iterable(stacks):
        yield (pixels.conform(x, shape, x.dtype) * np.float32(factors[x.dtype.name]) - mean) * (
            1 / std
        )


def _tokens(given: Any, length: int, coding: Record) -> Rows:
    x = np.concatenate(_raw_stacks(given))
    if x.dtype.kind == "U" and "alphabet" in coding:
        x = tokens.of_text(x.ravel().tolist(), coding["alphabet"])
    x = np.atleast_2d(x)
    if x.shape[1:] != (length,) or not (x.size and tokens.are_valid(x, coding["vocabulary"])):
        raise InputError(
            f"The model takes rows of {length} tokens, from 0 to {coding['vocabulary'] - 1}, and "
            f"these are {x.shape} of {x.dtype}. Match them."
        )
    return x.astype(np.int32)


def _raw_stacks(images: Any) -> list[Rows]:
    """One array, or one for each image of a list, whose sizes may differ."""
    if isinstance(images, Image.Image):
        return [pictures.Picture.of(images).pixels[None]]
    if isinstance(images, list | tuple) and any(map(_is_image, images)):
        return [
            _raw_stacks(one)[0] if isinstance(one, Image.Image) else np.asarray(one)[None]
            for one in images
        ]
    try:
        return [np.atleast_1d(images)]
    except ValueError:
        raise InputError("The images differ in shape. Give a list of arrays, one each.") from None


def _is_image(item: Any) -> bool:
    return isinstance(item, Image.Image) or getattr(item, "ndim", 0) > 1


def _stack(raw: Rows, shape: tuple[int, ...]) -> Rows:
    """[images, height, width, channels] of a batch, or of one image."""
    if len(shape) == 4:
        return _volumes(raw, shape)
    is_flat = raw.ndim in (1, 2) and raw.shape[-1] == math.prod(shape)
    if is_flat and raw.shape != shape[:2]:
        raw = raw.reshape(-1, *shape)
    elif shape[:2] == (1, 1) and raw.ndim < 3:
        raise InputError(
            f"The model takes rows of {shape[2]} features, not {raw.shape}. Match them."
        )
    elif _is_one_image(raw.shape, shape):
        raw = raw[None]
    axes = "hwc" if raw.shape[-1:] == shape[-1:] else "chw" if shape[2] > 4 else None
    x = arrays.as_images(raw, "the images", axes)
    if x.ndim == 5 or (x.shape[3] != shape[2] and (x.shape[3] > 4 or shape[2] not in (1, 3))):
        raise InputError(
            f"The model takes {shape[2]} channels, and the images are {raw.shape}. Match them."
        )
    # Integers of no stated depth, as in a Python list, are on the training data's scale.
    return x if raw.dtype.kind in "uf" else x.astype(np.float32)


def _volumes(raw: Rows, shape: tuple[int, ...]) -> Rows:
    """[volumes, depth, height, width, channels] of a batch, or of one volume."""
    channels = shape[-1]
    is_one = raw.ndim == 3 or (raw.ndim == 4 and (channels > 1 or raw.shape[-1] == 1))
    batch = raw[None] if is_one else raw
    batch = batch[..., None] if batch.ndim == 4 else batch
    if batch.ndim != 5 or channels not in (batch.shape[1], batch.shape[-1]):
        raise InputError(f"The model takes volumes of {shape}, not {raw.shape}. Match them.")
    x = arrays.as_images(batch, "the volumes", "hwc" if batch.shape[-1] == channels else "chw")
    return x if raw.dtype.kind in "uf" else x.astype(np.float32)


def _is_one_image(given: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    if len(given) != 3:
        return len(given) == 2
    if given[1:] == shape[:2] or given[2] not in (1, 3, 4, shape[2]):
        return given[0] == shape[2] > 1  # channels first, unless it is a batch of grey images
    return True


def _factors(stacks: Sequence[Rows], description: Record) -> dict[str, float]:
    """What brings images of each type to the scale of the training data."""
    reach = float(np.max(np.add(description["mean"], np.multiply(3, description["std"]))))
    white, factors = description.get("white"), dict.fromkeys(["uint8", "uint16", "float32"], 1.0)
    if white and (white == 1 or reach > 16):  # bytes may also be mere flags
        factors |= {"uint8": white / 255, "uint16": white / 65535}
        deep = [x.max() for x in stacks if x.dtype == np.uint16]
        if white == 255 and max(deep, default=0) <= 255:
            factors["uint16"] = 1.0
    if "white" not in description and 16 < reach < 1000:  # earlier releases did not record it
        white = 255
    is_windowed = "window" in description.get("coding", {})  # the reader has set their scale
    if white and not is_windowed and (floats := [x for x in stacks if x.dtype.kind == "f"]):
        low, peak = min(x.min() for x in floats), max(x.max() for x in floats)
        if low < -0.25 and peak < 16 and (white == 1 or reach > 16):
            raise InputError(
                f"The images hold {low:.2g} to {peak:.2g}, as if standardised. Give raw pixels."
            )
        own = pixels.white_of(low, peak)
        if own and ((own == 1 and reach > 16) or white == 1):
            factors["float32"] = white / own
    return factors
