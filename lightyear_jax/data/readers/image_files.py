"""Decoding a list of image files into a dataset."""

import os
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from PIL import Image

from lightyear_jax.core.errors import InputError, warn
from lightyear_jax.data import pixels
from lightyear_jax.data.dataset import Dataset, Role, Rows, encode
from lightyear_jax.data.options import DataOptions
from lightyear_jax.data.readers import cache, mask_files, masks, pictures
from lightyear_jax.data.readers.mask_files import MaskFile
from lightyear_jax.data.readers.pictures import Header, Picture
from lightyear_jax.host import progress

T = TypeVar("T")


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

    def decode() -> Dataset:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            return _decode(entries, options, origin)

    return cache.cached((file for file, _ in files), (facts, options.reading), decode)


def _decode(entries: Sequence[Entry], options: DataOptions, origin: str) -> Dataset:
    headers = _each(lambda e: pictures.header(e.image, e.place), entries, "Reading image sizes")
    shape, kinds = _common_shape(headers, options), np.array([header.kind for header in headers])
    dtype = np.result_type(*("f4" if kind == "i4" else kind for kind in set(kinds.tolist())))
    x = pixels.allocate(len(entries), shape, dtype)
    unturned: list[Path] = []

    def decode(row: int) -> MaskFile | None:
        entry = entries[row]
        picture = pictures.read(entry.image, entry.place)
        x[row] = pixels.conform(picture.pixels, shape, dtype)
        if entry.mask is None:
            return None
        mask = _mask_of(entry, entry.mask, picture, unturned)
        return MaskFile.of(str(entry.mask), mask.image, mask.stored, shape[:2])

    files = [file for file in _each(decode, range(len(entries)), "Decoding images") if file]
    _match_scales(x, kinds, entries)
    if unturned:
        warn(
            f"{len(unturned)} masks, such as {min(unturned)}, lack their image's EXIF rotation. "
            "They are taken as drawn on the upright image. If not, strip the images' EXIF."
        )
    if files:
        y, classes = masks.encode(mask_files.settle(files, options), options, origin)
    else:
        y, classes = encode([entry.label for entry in entries])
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


def _common_shape(headers: Sequence[Header], options: DataOptions) -> tuple[int, ...]:
    sizes = Counter(header.size for header in headers)
    height, width = options.image_size or sizes.most_common(1)[0][0]
    if len(sizes) > 1 and options.size is None:
        warn(
            f"The images come in {len(sizes)} sizes, so all are resized to the most common, "
            f"{height}×{width}. Set data.size to choose."
        )
    return height, width, options.channels or (1 if all(h.is_grey for h in headers) else 3)


def _mask_of(entry: Entry, path: Path, picture: Picture, unturned: list[Path]) -> Picture:
    """The upright mask. `unturned` gains it if its size cannot tell which way up it was drawn."""
    mask, size = pictures.read(path, entry.place), picture.stored.shape[:2]
    if picture.orientation != mask.orientation == 1:
        if picture.orientation < 5 or size[0] == size[1]:
            unturned.append(path)
        elif mask.stored.shape[:2] == size[::-1]:
            mask = pictures.read(path, entry.place, picture.orientation)
    if mask.stored.shape[:2] != size:
        raise InputError(
            f"{entry.place}: the mask {path} is {mask.image.height}×{mask.image.width}, but its "
            f"image is {size[0]}×{size[1]}. Give a mask of the image's size."
        )
    return mask


def _match_scales(x: Rows, kinds: Rows, entries: Sequence[Entry]) -> None:
    """Give white one value in `x`, whose rows came from files of several `kinds` of number."""
    lows, peaks = x.min(axis=(1, 2, 3)), x.max(axis=(1, 2, 3))

    def example(rows: Rows) -> Path:
        return entries[int(rows.argmax())].image

    unit, large = (kinds == "f4") & (peaks > 0) & (peaks <= 1), (kinds == "f4") & (peaks > 127)
    if unit.any() and large.any():
        warn(
            f"{example(unit)} holds floats up to 1, and {example(large)} far larger ones. They are "
            "used as they are. If their scales differ, save them on one."
        )
    if len(set(kinds)) == 1:
        return
    if (deep := kinds == "u2").any() and peaks[deep].max() < 2**14:
        warn(
            f"16-bit images such as {example(deep)} reach only {peaks[deep].max():.0f} of 65,535, "
            "so they are far darker than the others. If they hold 10 to 14 bits, scale them up."
        )
    if x.dtype.kind != "f":
        return
    whites = {"u1": 255, "u2": 65535}
    for kind in sorted({"f4", "i4"} & set(kinds), reverse=True):
        rows = kinds == kind
        white = pixels.white_of(lows[rows].min(), peaks[rows].max())
        if white is None:
            raise InputError(
                f"Images such as {example(rows)} hold {lows[rows].min():g} to "
                f"{peaks[rows].max():g}, so they have no white to match with {example(~rows)}'s. "
                "Save all images on one scale."
            )
        whites[kind] = common = white
    for row, kind in zip(x, kinds, strict=True):
        row *= np.float32(common / whites[kind])
