"""Decoding a column of image files, and their masks, onto one grid and one scale."""

import math
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from lightyear_jax.core.errors import InputError, warn
from lightyear_jax.data import grids, leaks, pixels, scales, targets
from lightyear_jax.data.dataset import Dataset, Rows
from lightyear_jax.data.formats import media
from lightyear_jax.data.formats.header import Header
from lightyear_jax.data.formats.media import Media
from lightyear_jax.data.masks import files as mask_files
from lightyear_jax.data.options import DataOptions
from lightyear_jax.data.roles import Roles
from lightyear_jax.data.table import Table
from lightyear_jax.host import machine, progress

T = TypeVar("T")


def dataset_of(
    table: Table, used: Roles, options: DataOptions, groups: Mapping[str, Rows]
) -> Dataset:
    images = media.column(table, used.input)
    has_masks = any(isinstance(cell, Media) for cell in table.columns[used.label[0]][:100])
    masks = media.column(table, used.label[:1]) if has_masks else None
    labels = None if masks else targets.of_table(table, used.label, options)
    rows: dict[Path, int] = {}
    for row, image in enumerate(images):
        if (first := rows.setdefault(image.path, row)) != row:
            raise InputError(
                f"{table.place(row)} repeats the image of {table.place(first)}. Keep one."
            )
    headers = _each(lambda row: images[row].header, table, "Reading image sizes", False)
    shape, coding = grids.common(images, headers, options)
    coding |= _window(images, headers, options)
    whites = [header.white_under(coding.get("window"), options.bits) for header in headers]
    dtype = np.result_type(*{header.dtype for header in headers})
    pixels.require_room(len(images), shape, dtype.itemsize + has_masks / shape[-1], options.copies)
    x, deepest = np.empty((len(images), *shape), dtype), max(white or 0 for white in whites)

    def fill(row: int) -> mask_files.MaskFile | None:
        factor = 1 if dtype.kind == "f" else deepest / (whites[row] or 1)
        values = grids.resampled(images[row], shape, coding, dtype, factor)
        x[row] = pixels.framed(values, shape[:-1], values.min())
        return mask_files.read(masks[row], images[row], values.shape[:-1]) if masks else None

    are_large = math.prod(headers[0].size) > 128**2  # threads only slow small files down
    files = [file for file in _each(fill, table, "Decoding images", are_large) if file]
    kinds = np.array(list(map(scales.kind_of, whites)))
    white, coding["scales"] = scales.match(x, kinds, images, options)
    scales.check_alike(x, groups, options, images.__getitem__)
    if labels is None:
        labels, appearance = mask_files.encode(files, shape[:-1], options, table)
        coding |= appearance
    leaks.refuse_twins(images, x)
    coding |= {"bits": options.bits} if options.bits else {}
    names = np.array([image.path.name for image in images])
    mixed = _compromises(headers, options)
    return Dataset(x, *labels, white=white, coding=coding, files=names, compromises=mixed)


def _each(fn: Callable[[int], T], table: Table, label: str, in_threads: bool) -> list[T]:
    def placed(row: int) -> T:
        try:
            return fn(row)
        except InputError as error:
            place = table.place(row)
            raise error if place in str(error) else InputError(f"{place}: {error}") from None

    results: list[T] = []
    with ThreadPoolExecutor(machine.cores()) as pool, progress.bars() as bars:
        task = bars.add_task(label, total=len(table))
        for start in range(0, len(table), 256):  # in batches, so that an error stops the rest
            results += (pool.map if in_threads else map)(
                placed, range(len(table))[start : start + 256]
            )
            bars.update(task, completed=len(results))
    return results


def _window(
    images: Sequence[Media], headers: Sequence[Header], options: DataOptions
) -> dict[str, Any]:
    """Nothing unless there are scans. Files' own windows count only if all have one."""
    if not any(header.is_scan or header.tags for header in headers):
        return {}
    if options.window not in (None, "file"):
        return {"window": list(options.window) if isinstance(options.window, tuple) else "none"}
    owns = [header.has_window for header in headers]
    if False in owns and (True in owns or options.window):
        problem = f"{images[owns.index(False)]} has no window"
        if options.window or None in owns:
            raise InputError(f"{problem}. Set data.window to [centre, width].")
        warn(f"{problem}, so none is applied. To choose one, set data.window to [centre, width].")
    return {"window": "file" if True in owns and False not in owns else "none"}


def _compromises(headers: Sequence[Header], options: DataOptions) -> dict[str, str]:
    is_placed = options.spacing == "none" or (options.size and options.spacing)
    facts: dict[str, tuple[Callable[[Header], object], object, str]] = {
        "size": (lambda h: h.size, options.size, "Set data.size."),
        "extent": (lambda h: str(h.extent), is_placed, "Set data.size and data.spacing."),
        "channels": (lambda h: h.channels, options.channels, "Set data.channels."),
        "having a window": (lambda h: h.has_window, options.window, "Set data.window."),
        "their type of pixel": (
            lambda h: (h.dtype, None if h.is_scan and options.window else h.white),
            None,
            "Save them all in one type.",
        ),
    }
    return {
        f"The files differ in {difference}": remedy
        for difference, (of, given, remedy) in facts.items()
        if not given and len(set(map(of, headers))) > 1
    }
