"""Decoding a list of image files into a dataset."""

import os
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from PIL import Image, ImageOps

from lightyear_jax.core import progress
from lightyear_jax.core.errors import InputError, warn
from lightyear_jax.data import cache, pixels
from lightyear_jax.data.dataset import Dataset, Role, Rows, encode, encode_masks
from lightyear_jax.data.options import MAX_SIDE, DataOptions

T = TypeVar("T")

SUFFIXES = (".jpg", ".png", ".jpeg", ".tif", ".tiff", ".bmp", ".webp", ".pgm", ".ppm", ".gif")
_FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "WEBP", "PPM", "GIF")
_GREY = {"1": "u1", "L": "u1", "LA": "u1", "I;16": "u2", "I;16B": "u2", "I": "f4", "F": "f4"}


@dataclass(frozen=True)
class Entry:
    """One image and what is known of it. `place` says where it was listed, for errors."""

    image: Path
    place: str
    label: str | None = None
    mask: Path | None = None
    site: str | None = None
    patient: str | None = None
    role: Role = Role.TRAIN


def load(entries: Sequence[Entry], options: DataOptions, origin: str) -> Dataset:
    files = [(file, entry) for entry in entries for file in (entry.image, entry.mask) if file]
    for file, entry in files:
        if not file.is_file():
            raise InputError(f"{entry.place}: there is no file {file}. Correct the path.")
    facts = [(entry.label, entry.site, entry.patient, int(entry.role)) for entry in entries]
    settings = (facts, options.image_size, options.channels, options.mask_threshold)
    return cache.cached((f for f, _ in files), settings, lambda: _decode(entries, options, origin))


def _decode(entries: Sequence[Entry], options: DataOptions, origin: str) -> Dataset:
    headers = Counter(_each(_header, entries, "Reading image sizes"))
    shape, dtype = _common_form(headers, options)
    x = pixels.allocate(len(entries), shape, dtype)

    def decode(row: int) -> Rows | None:
        entry = entries[row]
        image = _read_image(entry)
        x[row] = pixels.conform(image, shape, dtype)
        return None if entry.mask is None else _read_mask(entry, entry.mask, image, shape[:2])

    masks = _each(decode, range(len(entries)), "Decoding images")
    if entries[0].mask is None:
        y, classes = encode([entry.label for entry in entries])
    else:
        y, classes = encode_masks(np.array(masks), options.mask_threshold, origin)
    site, sites = encode([e.site for e in entries]) if entries[0].site else (None, ())
    patient = encode([entry.patient for entry in entries])[0] if entries[0].patient else None
    roles = np.array([entry.role for entry in entries], np.int8)
    return Dataset(x, y, roles, classes, site, sites, patient)


def _each(fn: Callable[[Any], T], items: Sequence[Any], label: str) -> list[T]:
    results: list[T] = []
    with ThreadPoolExecutor(os.cpu_count()) as pool, progress.bars() as bars:
        task = bars.add_task(label, total=len(items))
        for start in range(0, len(items), 256):  # in batches, so that an error stops the rest
            results += pool.map(fn, items[start : start + 256])
            bars.update(task, completed=len(results))
    return results


@contextmanager
def _opened(path: Path, place: str) -> Iterator[Image.Image]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            image = Image.open(path, formats=_FORMATS)
        with image:
            if max(image.size) > MAX_SIDE:
                raise ValueError(f"a side of {max(image.size):,} is over the limit, {MAX_SIDE:,}")
            if image.format != "MPO" and getattr(image, "n_frames", 1) > 1:
                raise ValueError("it holds several frames, where one is needed")
            yield image
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"{place}: cannot read {path} ({error}). Replace or remove it.") from None


def _header(entry: Entry) -> tuple[tuple[int, int], str]:
    with _opened(entry.image, entry.place) as image:
        return (image.height, image.width), image.mode


def _common_form(
    headers: Counter[tuple[tuple[int, int], str]], options: DataOptions
) -> tuple[tuple[int, ...], np.dtype[Any]]:
    modes = {mode for _, mode in headers}
    sizes: Counter[tuple[int, int]] = Counter()
    for (size, _), count in headers.items():
        sizes[size] += count
    height, width = options.image_size or sizes.most_common(1)[0][0]
    if len(sizes) > 1 and options.size is None:
        warn(
            f"The images come in {len(sizes)} sizes, so all are resized to the most common, "
            f"{height}×{width}. Set data.size to choose."
        )
    channels = options.channels or (1 if modes <= _GREY.keys() else 3)
    return (height, width, channels), np.result_type(*(_GREY.get(mode, "u1") for mode in modes))


def _read_image(entry: Entry) -> Rows:
    with _opened(entry.image, entry.place) as stored:
        image = ImageOps.exif_transpose(stored)
        dtype = _GREY.get(image.mode, "u1")
        if dtype == "u1":
            image = image.convert("L" if image.mode in _GREY else "RGB")
        array = np.atleast_3d(np.asarray(image, dtype))
        if not np.isfinite(array).all():
            raise ValueError("it has a NaN or infinite pixel")
    return array


def _read_mask(entry: Entry, path: Path, image: Rows, size: tuple[int, ...]) -> Rows:
    with _opened(path, entry.place) as stored:
        mask = np.atleast_3d(ImageOps.exif_transpose(stored))  # type: ignore[call-overload]
        if not np.isfinite(mask).all():
            raise ValueError("it has a NaN or infinite pixel")
    if mask.shape[:2] != image.shape[:2]:
        raise InputError(
            f"{entry.place}: the mask {path} is {mask.shape[0]}×{mask.shape[1]}, but its image is "
            f"{image.shape[0]}×{image.shape[1]}. Give a mask of the image's size."
        )
    if mask.shape[2] > 2 and np.any(mask[..., :3] != mask[..., :1]):  # a class for each colour
        return pixels.resize_mask(mask[..., :3] @ np.array([65536, 256, 1], np.int32), size)
    return pixels.resize_mask(mask[..., 0] * np.uint8(1), size)
