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
    """A [height, width, channels] image, resized bilinearly to `shape`."""
    if image.shape == shape and image.dtype == dtype:
        return image
    deepen = image.dtype == np.uint8 and dtype == np.uint16
    values = image.astype(np.float32) * (257 if deepen else 1)
    if values.shape[2] != shape[2]:
        values = values[..., :3] if values.shape[2] > 2 else values[..., :1]  # without alpha
        values = (values @ _LUMA)[..., None] if values.shape[2] > shape[2] else values
    if values.shape[:2] != shape[:2]:
        planes = [Image.fromarray(plane) for plane in np.moveaxis(values, 2, 0)]
        resized = [
            plane.resize((shape[1], shape[0]), Image.Resampling.BILINEAR) for plane in planes
        ]
        values = np.stack([np.asarray(plane) for plane in resized], axis=2)
    return np.broadcast_to(values if dtype.kind == "f" else np.rint(values), shape).astype(dtype)


def resize_mask(mask: Rows, size: tuple[int, ...]) -> Rows:
    """The nearest pixel, so that no new class is blended in."""
    rows, columns = (
        (2 * np.arange(new) + 1) * old // (2 * new)
        for old, new in zip(mask.shape, size, strict=True)
    )
    return mask[np.ix_(rows, columns)]  # type: ignore[no-any-return]


def conform_dataset(
    dataset: Dataset, size: tuple[int, ...] | None, channels: int | None
) -> Dataset:
    shape = (*(size or dataset.x.shape[1:3]), channels or dataset.x.shape[3])
    if shape == dataset.x.shape[1:]:
        return dataset
    if dataset.x.shape[3] > 4 and shape[2] != dataset.x.shape[3]:
        raise InputError(
            f"Images of {dataset.x.shape[3]} channels have no RGB. Unset data.channels."
        )
    x = allocate(len(dataset.x), shape, dataset.x.dtype)
    for row, image in enumerate(dataset.x):
        x[row] = conform(image, shape, x.dtype)
    y = dataset.y
    if dataset.segmentation:
        y = np.stack([resize_mask(mask, shape[:2]) for mask in y])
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


def white(x: Rows) -> int | None:
    """The value of white in images, or None for floats on a scale of their own."""
    if x.dtype.kind != "f":
        return int(np.iinfo(x.dtype).max)
    sample = x[:: -(-x.nbytes // 2**26)]
    return white_of(sample.min(), sample.max())
