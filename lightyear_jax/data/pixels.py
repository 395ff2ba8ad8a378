"""Bringing images to one size, number of channels and type."""

import dataclasses
import math
from typing import Any

import numpy as np
from PIL import Image

from lightyear_jax.core.errors import InputError
from lightyear_jax.data.dataset import SHRINK, Dataset, Rows
from lightyear_jax.host import machine

_LUMA = np.array([0.299, 0.587, 0.114], np.float32)


def conform(image: Rows, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Rows:
    """A [..., height, width, channels] image or volume, resized linearly to `shape`."""
    if image.shape == shape and image.dtype == dtype:
        return image
    deepen = image.dtype == np.uint8 and dtype == np.uint16
    values = image.astype(np.float32) * (257 if deepen else 1)
    if values.shape[-1] != shape[-1]:
        values = values[..., :3] if values.shape[-1] > 2 else values[..., :1]  # without alpha
        values = (values @ _LUMA)[..., None] if values.shape[-1] > shape[-1] else values
    if values.shape[:-1] != shape[:-1]:
        values = np.stack([resize(one, shape[:-1]) for one in np.moveaxis(values, -1, 0)], -1)
    return np.broadcast_to(values if dtype.kind == "f" else np.rint(values), shape).astype(dtype)


def resize(values: Rows, size: tuple[int, ...]) -> Rows:
    """One float32 channel of an image or a volume."""
    if values.ndim == 2:
        return np.asarray(Image.fromarray(values).resize([*size[::-1]], Image.Resampling.BILINEAR))
    slices = np.stack([resize(one, size[1:]).ravel() for one in values])
    return resize(slices, (size[0], slices.shape[1])).reshape(size)


def resize_mask(mask: Rows, size: tuple[int, ...]) -> Rows:
    """The nearest pixel, so that no new class is blended in."""
    nearest = (
        (2 * np.arange(new) + 1) * old // (2 * new)
        for old, new in zip(mask.shape, size, strict=True)
    )
    return mask[np.ix_(*nearest)]


def conform_dataset(
    dataset: Dataset, size: tuple[int, ...] | None, channels: int | None
) -> Dataset:
    *sides, own = dataset.x.shape[1:]
    shape = (*(size or sides), channels or own)
    if shape == dataset.x.shape[1:]:
        return dataset
    if own > 4 and shape[-1] != own:
        raise InputError(f"Images of {own} channels have no RGB. Unset data.channels.")
    x = allocate(len(dataset.x), shape, dataset.x.dtype)
    for row, image in enumerate(dataset.x):
        x[row] = conform(image, shape, x.dtype)
    y = dataset.y
    if dataset.segmentation:
        y = np.stack([resize_mask(mask, shape[:-1]) for mask in y])
    return dataclasses.replace(dataset, x=x, y=y)


def allocate(count: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Rows:
    what = f"{count:,} images of {'×'.join(map(str, shape))}"
    machine.require_ram(count * math.prod(shape) * dtype.itemsize, what, SHRINK)
    return np.empty((count, *shape), dtype)


def white_of(low: float, peak: float) -> int | None:
    """The value of white in floats of this range, if it is 0–1, 0–255 or 0–65,535."""
    for white, least in ((1, 0), (255, 16), (65535, 2**14)):
        if low >= -white / 16 and least <= peak <= 1.25 * white:  # resampling overshoots
            return white
    return None


def white_in(dataset: Dataset) -> int | None:
    """As `white`, but a table's features and a scan's own units have none."""
    has_units = "columns" in dataset.coding or dataset.coding.get("window") == "none"
    return None if has_units else white(dataset.x)


def white(x: Rows) -> int | None:
    """The value of white in images, or None for floats on a scale of their own."""
    if x.ndim == 2:  # tokens
        return None
    if x.dtype.kind != "f":
        return int(np.iinfo(x.dtype).max)
    sample = x[:: -(-x.nbytes // 2**26)]
    return white_of(sample.min(), sample.max())
