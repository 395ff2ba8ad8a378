"""Bringing images to one size and number of channels."""

import dataclasses
import math
from typing import Any

import numpy as np
from PIL import Image

from lightyear_jax.core.errors import InputError, human_bytes
from lightyear_jax.data.dataset import SHRINK, Dataset, Rows
from lightyear_jax.host import machine

_LUMA = np.array([0.299, 0.587, 0.114], np.float32)


def conform(image: Rows, shape: tuple[int, ...], dtype: np.dtype[Any], factor: float = 1) -> Rows:
    """A [..., height, width, channels] image or volume, resized linearly to `shape`."""
    if image.shape == shape and image.dtype == dtype and factor == 1:
        return image
    values = image.astype(np.float32) * np.float32(factor)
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


def framed(values: Rows, size: tuple[int, ...], fill: float) -> Rows:
    """The middle `size` of the leading axes, with `fill` around what is smaller."""
    spare = [old - new for old, new in zip(values.shape, size, strict=False)]
    if not any(spare):
        return values
    middle = (
        slice(max(0, n) // 2, max(0, n) // 2 + new) for n, new in zip(spare, size, strict=True)
    )
    widths = [(max(0, -n) // 2, max(0, 1 - n) // 2) for n in spare]
    rest = [(0, 0)] * (values.ndim - len(size))
    return np.pad(values[tuple(middle)], widths + rest, constant_values=fill)


def conform_dataset(
    dataset: Dataset, size: tuple[int, ...] | None, channels: int | None, copies: int = 1
) -> Dataset:
    *sides, own = dataset.x.shape[1:]
    shape = (*(size or sides), channels or own)
    if shape == dataset.x.shape[1:]:
        return dataset
    if own > 4 and shape[-1] != own:
        raise InputError(f"Images of {own} channels have no RGB. Unset data.channels.")
    require_room(
        len(dataset.x), shape, dataset.x.itemsize + dataset.segmentation / shape[-1], copies
    )
    x = np.empty((len(dataset.x), *shape), dataset.x.dtype)
    for row, image in enumerate(dataset.x):
        x[row] = conform(image, shape, x.dtype)
    y = dataset.y
    if dataset.segmentation:
        y = np.stack([resize_mask(mask, shape[:-1]) for mask in y])
    return dataclasses.replace(dataset, x=x, y=y)


def require_room(count: int, shape: tuple[int, ...], itemsize: float, copies: int = 1) -> None:
    size = int(count * math.prod(shape) * itemsize)
    what = f"{count:,} samples of {written(*shape)} are {human_bytes(size)}. Training on them"
    machine.require_ram(copies * size, what, SHRINK)


def written(*sides: int) -> str:
    return "×".join(map(str, sides))
