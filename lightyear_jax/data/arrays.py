"""Samples that are arrays already, as images, volumes, features or tokens."""

from collections.abc import Mapping

import numpy as np

from lightyear_jax.core.errors import InputError
from lightyear_jax.data import next_tokens, scales, targets
from lightyear_jax.data.dataset import Dataset, Rows
from lightyear_jax.data.masks import classes as masks
from lightyear_jax.data.options import DataOptions
from lightyear_jax.data.roles import Roles
from lightyear_jax.data.table import Table


def dataset_of(
    table: Table, used: Roles, options: DataOptions, groups: Mapping[str, Rows]
) -> Dataset:
    if used.input[1:]:
        raise InputError(
            f"data.features lists several arrays of {table.origin}. Stack them as one."
        )
    x, y = table.columns[used.input[0]], table.columns[used.label[0]]
    if not used.label[1:] and next_tokens.are_meant(x, y, options):
        return next_tokens.dataset_of(x, y, options, table.origin)
    if "vocabulary" in table.coding:
        return Dataset(x, *targets.of_table(table, used.label, options), coding=dict(table.coding))
    has_masks = isinstance(y, np.ndarray) and y.ndim > 2
    has_depth = has_masks and x.ndim == 4 and x.shape == y.shape and min(x.shape[1:]) > 1
    axes = options.axes or ("dhw" if has_depth and x.shape[3] > 4 else None)
    x = as_images(x, f"{used.input[0]} of {table.origin}", axes)
    if has_masks:
        each = _masks(y, x, f"{used.label[0]} of {table.origin}")
        labels = masks.encode(each, options, table.origin)
    else:
        labels = targets.of_table(table, used.label, options)
    scales.check_alike(x, groups, options, table.place)
    kind = scales.kind_of(scales.of_type(x.dtype, options.bits))
    white = scales.settle(np.full(len(x), kind), x, options, table.place)[kind]
    coding = {"scales": {kind: 1}} | ({"bits": options.bits} if options.bits else {})
    return Dataset(x, *labels, white=white, coding=coding)


def as_images(x: Rows, origin: str, axes: str | None = None) -> Rows:
    """[images, height, width, channels], or volumes with a depth, of uint8, uint16 or float32."""
    if x.dtype.kind not in "buif" or x.ndim not in (2, 3, 4, 5) or not x.size:
        raise InputError(
            f"{origin} has shape {x.shape} and type {x.dtype}. "
            "Give numbers of shape [images, height, width] or [images, height, width, channels]; "
            "volumes have a depth before the height."
        )
    if x.ndim == 5:
        axes = axes or ("chw" if x.shape[1] <= 4 < x.shape[4] else "hwc")
    elif x.ndim == 4:
        axes = axes or _axes(x.shape, origin)
    if x.ndim > 3 and axes == "chw":
        x = np.moveaxis(x, 1, -1)
    has_channels = x.ndim == 5 or (x.ndim == 4 and axes != "dhw")
    x = x[:, None, None] if x.ndim == 2 else x if has_channels else x[..., None]
    if x.dtype.kind != "f" and x.min() >= 0 and x.max() < 2**16:
        wide = x.dtype == np.uint16 or x.max() > 255
        return x.astype(np.uint16 if wide else np.uint8, copy=False)
    with np.errstate(over="ignore"):
        x = x.astype(np.float32, copy=False)
    if not (finite := np.isfinite(x).reshape(len(x), -1).all(1)).all():
        raise InputError(
            f"Row {finite.argmin()} of {origin} has a NaN or infinite pixel. Mend or remove it."
        )
    return x


def _axes(shape: tuple[int, ...], origin: str) -> str:
    _, first, middle, last = shape
    if last <= 4 or middle <= 4 or (first == middle != last and last <= 16):
        return "hwc"
    if first in (1, 3) or (first <= 4 and middle == last):
        return "chw"
    if first == middle == last:
        return "dhw"
    raise InputError(
        f"{origin}, {shape}, may be volumes or images of many channels. Set data.axes to dhw for "
        "volumes, or to hwc (channels last) or chw (channels first)."
    )


def _masks(y: Rows, x: Rows, origin: str) -> list[masks.Mask]:
    y = y[..., 0] if y.ndim == x.ndim and y.shape[-1] == 1 else y
    y = y[:, 0] if y.ndim == x.ndim and y.shape[1] == 1 else y
    if y.shape != x.shape[:-1] or y.dtype.kind not in "buif":
        raise InputError(
            f"{origin} has shape {y.shape}. Give one label an image, {x.shape[:1]}, or one mask of "
            f"numbers an image, {x.shape[:-1]}. For one-hot masks, take their argmax."
        )
    if not (finite := np.isfinite(y).reshape(len(y), -1).all(1)).all():
        raise InputError(f"Row {finite.argmin()} of {origin} has no label. Mend or remove it.")
    return [masks.Mask.of(f"row {row}", mask) for row, mask in enumerate(y)]
