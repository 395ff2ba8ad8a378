"""Decoding a column of image files, and their masks, onto one grid and one scale."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from lightyear_jax.core.errors import InputError, warn
from lightyear_jax.data import pixels, scales, targets
from lightyear_jax.data.dataset import Dataset, Rows
from lightyear_jax.data.formats import media
from lightyear_jax.data.formats.header import Header
from lightyear_jax.data.formats.media import Media
from lightyear_jax.data.masks import files as mask_files
from lightyear_jax.data.options import DataOptions
from lightyear_jax.data.pixels import written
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
    shape, coding = _grid(images, headers, options)
    coding |= _window(images, headers, options)
    whites = [header.white_under(coding.get("window"), options.bits) for header in headers]
    dtype = np.result_type(*{header.dtype for header in headers})
    pixels.require_room(len(images), shape, dtype.itemsize + has_masks / shape[-1], options.copies)
    x, deepest = np.empty((len(images), *shape), dtype), max(white or 0 for white in whites)

    def fill(row: int) -> mask_files.MaskFile | None:
        factor = 1 if dtype.kind == "f" else deepest / (whites[row] or 1)
        values = resampled(images[row], shape, coding, dtype, factor)
        x[row] = pixels.framed(values, shape[:-1], values.min())
        return mask_files.read(masks[row], images[row], values.shape[:-1]) if masks else None

    are_large = math.prod(headers[0].size) > 128**2  # threads only slow small files down
    files = [file for file in _each(fill, table, "Decoding images", are_large) if file]
    kinds = np.array(list(map(scales.kind_of, whites)))
    white, coding["scales"] = _match_scales(x, kinds, images, options)
    scales.check_alike(x, groups, options, images.__getitem__)
    if labels is None:
        labels, appearance = mask_files.encode(files, shape[:-1], options, table)
        coding |= appearance
    _refuse_twins(images, x)
    coding |= {"bits": options.bits} if options.bits else {}
    names = np.array([image.path.name for image in images])
    mixed = _compromises(headers, options)
    return Dataset(x, *labels, white=white, coding=coding, files=names, compromises=mixed)


def resampled(
    image: Media,
    shape: tuple[int, ...],
    coding: Mapping[str, Any],
    dtype: np.dtype[Any],
    factor: float = 1,
) -> Rows:
    """In the window, and at the spacing, of `coding`. Without a spacing it has `shape`."""
    values = image.read(coding.get("window") or "none")
    size = size_at(image.header, coding.get("spacing"))
    return pixels.conform(values, (*(size or shape[:-1]), shape[-1]), dtype, factor)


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


def size_at(header: Header, spacing: Sequence[float] | Rows | None) -> tuple[int, ...] | None:
    """A volume's sides in voxels of this spacing."""
    if header.extent is None or spacing is None:
        return None
    return tuple(np.maximum(np.rint(header.extent / spacing), 1).astype(int).tolist())


def _grid(
    images: Sequence[Media], headers: Sequence[Header], options: DataOptions
) -> tuple[tuple[int, ...], dict[str, Any]]:
    """The one shape; and the names of the channels and the voxels' spacing, if there are such."""

    def form(row: int) -> object:
        size, channels = headers[row].size, headers[row].channels
        return len(size), 1 if channels == 3 and len(images[row].parts) == 1 else channels

    for row, (image, header) in enumerate(zip(images, headers, strict=True)):
        if form(row) != form(0) or image.channels != images[0].channels:
            raise InputError(
                f"{image} is {written(*header.size, header.channels)} and {images[0]} is "
                f"{written(*headers[0].size, headers[0].channels)}, with the channels "
                f"{image.channels} and {images[0].channels}. Give images or volumes, all with "
                "the same channels."
            )
    channels = max(header.channels for header in headers)
    if options.channels and channels not in (1, 3):
        raise InputError(f"Scans of {channels} channels have no RGB. Unset data.channels.")
    coding: dict[str, Any] = {"channels": list(images[0].channels)} if images[0].channels else {}
    sides, sizes = options.sides(len(headers[0].size)), Counter(header.size for header in headers)
    extents = np.array([header.extent for header in headers if header.extent is not None])
    if len(extents) == len(headers) and options.spacing != "none":
        spacing = np.median(extents / [header.size for header in headers], 0)
        spacing = extents.max(0) / sides if sides else spacing
        spacing = np.broadcast_to(options.spacing or spacing, 3)
        sides = sides or tuple(np.max([size_at(header, spacing) or () for header in headers], 0))
        coding["spacing"] = spacing.tolist()
    elif options.spacing not in (None, "none"):
        raise InputError("data.spacing needs volumes that all state their own. Unset it.")
    elif sides is None:
        sides = max(sizes, key=lambda size: (sizes[size], size))
        if len(sizes) > 1:
            warn(
                f"The images come in {len(sizes)} sizes, so all are resized to the most common, "
                f"{written(*sides)}. Set data.size to choose."
            )
    return (*map(int, sides), options.channels or channels), coding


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


def _match_scales(
    x: Rows, kinds: Rows, images: Sequence[Media], options: DataOptions
) -> tuple[int | None, dict[str, float]]:
    """Give white one value in `x`. Return it, and the factor that each of the `kinds` took."""
    are_units = all(image.header.is_scan for image in images) and "1" not in kinds
    declared = {kind: int(kind) for kind in set(kinds.tolist()) - {scales.FLOATS}}
    whites = scales.settle(kinds, x, options, images.__getitem__)
    unknown = [kind for kind, white in whites.items() if white is None]
    if are_units and (unknown or scales.FLOATS in whites or options.window == "none"):
        return None, dict.fromkeys(whites, 1.0)
    if unknown and len(whites) > 1:
        rows = kinds == unknown[0]
        raise InputError(
            f"Images such as {images[rows.argmax()]} hold {x[rows].min():g} to {x[rows].max():g}, "
            f"so they have no white to match with {images[rows.argmin()]}'s. Set data.bits if they "
            "use only 10 to 14 bits, set data.window for scans, or save all images on one scale."
        )
    if unknown:
        return None, {unknown[0]: 1.0}
    common = 1 if "1" in whites else whites.get(scales.FLOATS) or max(declared.values())
    factors = {kind: common / (white or 1) for kind, white in whites.items()}
    for row, kind in zip(x, kinds, strict=True) if x.dtype.kind == "f" and len(factors) > 1 else ():
        row *= np.float32(factors[kind])
    return common, factors


def _refuse_twins(images: Sequence[Media], x: Rows) -> None:
    """A picture that is there in two formats may be trained on in one and tested in the other."""
    if len({image.format for image in images}) == 1:
        return
    others = x[:: -(-len(x) // 32)]

    def distance(one: Rows, other: Rows) -> float:
        return float(np.abs(one.astype(np.float32) - other).mean())

    seen: dict[object, dict[str | None, int]] = {}
    for row, image in enumerate(images):
        stem = media.stem_of(image.path)
        for key in (hash(x[row].tobytes()), stem, (image.path.parent.name, stem)):
            formats = seen.setdefault(key, {})
            for twin in (at for format, at in formats.items() if format != image.format):
                gap = distance(x[row], x[twin])
                apart = {distance(x[row], other) for other in others} - {0, gap}
                if np.ptp(x[row]) and 4 * gap <= min(apart, default=0):
                    raise InputError(
                        f"{images[twin]} and {image} are one picture in two formats. Keep one."
                    )
            formats.setdefault(image.format, row)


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
