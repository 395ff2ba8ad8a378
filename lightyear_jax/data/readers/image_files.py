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
from lightyear_jax.data.readers import cache, mask_files, masks, media, nifti, pictures, targets
from lightyear_jax.data.readers.mask_files import MaskFile
from lightyear_jax.data.readers.pictures import File, Header
from lightyear_jax.data.readers.sheets import Sheet
from lightyear_jax.data.readers.windows import Window
from lightyear_jax.host import progress

T = TypeVar("T")


@dataclass(frozen=True)
class Entry:
    """One image and what is known of it. `place` says where it was listed, for errors.

    Attributes:
      columns: in place of a `label`, the header and the cell of each of a table's label columns.
    """

    image: File
    place: str
    label: str | None = None
    mask: File | None = None
    site: str | None = None
    patient: str | None = None
    role: Role = Role.TRAIN
    columns: tuple[tuple[str, str], ...] = ()


def load(entries: Sequence[Entry], options: DataOptions, origin: str) -> Dataset:
    files = {f: e.place for e in entries for f in (e.image, e.mask) if isinstance(f, Path)}
    for file, place in files.items():
        if not file.is_file():
            raise InputError(f"{place}: there is no file {file}. Correct the path.")
    facts = [(e.image, e.mask, e.label, e.columns, e.site, e.patient, int(e.role)) for e in entries]
    return cache.cached(
        files,
        (facts, options.reading),
        lambda: decode(entries, options, origin, _labels(entries, options, origin)),
    )


def decode(
    entries: Sequence[Entry], options: DataOptions, origin: str, labels: targets.Targets | None
) -> Dataset:
    """Without `labels`, the entries have masks."""
    with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
        headers = _each(lambda e: media.header(e.image, e.place), entries, "Reading image sizes")
        window = _window(entries, headers, options)
        x, files = _pixels(entries, headers, _common_shape(entries, headers, options), window)
    coding: dict[str, Any] = {} if window is None else {"window": window}
    if labels is None:
        settled = mask_files.settle(files, options)
        labels = masks.encode(settled, options, origin)
        coding |= mask_files.appearance(files, settled, labels, options)
    site, sites = encode([e.site for e in entries]) if entries[0].site else (None, ())
    roles = np.array([entry.role for entry in entries], np.int8)
    patient = _patients(entries, headers, roles)
    names = (
        np.array([e.image.name for e in entries]) if isinstance(entries[0].image, Path) else None
    )
    mixed = _compromises(headers, options)
    return Dataset(x, labels[0], roles, labels[1], site, sites, patient, coding, names, mixed)


def _compromises(headers: Sequence[Header], options: DataOptions) -> dict[str, str]:
    facts = {
        "size": ("size", options.size, "Set data.size."),
        "channels": ("channels", options.channels, "Set data.channels."),
        "having a window": ("has_window", options.window, "Set data.window."),
        "their type of pixel": ("kind", None, "Save them all in one type."),
    }
    return {
        f"The files differ in {difference}": remedy
        for difference, (field, given, remedy) in facts.items()
        if not given and len({getattr(header, field) for header in headers}) > 1
    }


def _labels(entries: Sequence[Entry], options: DataOptions, origin: str) -> targets.Targets | None:
    if entries[0].mask:
        return None
    rows = [dict(entry.columns or [("label", entry.label or "")]) for entry in entries]
    columns = {name: [row[name] for row in rows] for name in rows[0]}
    return targets.of_sheet(Sheet(origin, columns, lambda row: entries[row].place), options)


def _pixels(
    entries: Sequence[Entry],
    headers: Sequence[Header],
    shape: tuple[int, ...],
    window: Window | None,
) -> tuple[Rows, list[MaskFile]]:
    kinds = np.array([header.kind for header in headers])
    dtype = np.result_type(*("f4" if kind == "i4" else kind for kind in set(kinds.tolist())))
    x = pixels.allocate(len(entries), shape, dtype)
    unturned: list[str] = []

    def fill(row: int) -> MaskFile | None:
        entry = entries[row]
        values, orientation = media.read(entry.image, entry.place, window or "none")
        x[row] = pixels.conform(values, shape, dtype)
        if entry.mask is None:
            return None
        return _mask_of(entry, entry.mask, values.shape[:-1], orientation, shape[:-1], unturned)

    files = [file for file in _each(fill, range(len(entries)), "Decoding images") if file]
    _match_scales(x, kinds, entries)
    if unturned:
        warn(
            f"{len(unturned)} masks, such as {min(unturned)}, lack their image's EXIF rotation. "
            "They are taken as drawn on the upright image. If not, strip the images' EXIF."
        )
    return x, files


def _window(
    entries: Sequence[Entry], headers: Sequence[Header], options: DataOptions
) -> Window | None:
    """None unless there are scans. Files' own windows count only if all have one."""
    if not any(media.is_scan(entry.image) for entry in entries):
        return None
    if options.window not in (None, "file"):
        return options.window if isinstance(options.window, str) else list(options.window or ())
    owns = [header.has_window for header in headers]
    if True in owns and False in owns:
        problem = f"{entries[owns.index(False)].image} has no window, and other files have one."
        if options.window or None in owns:
            raise InputError(f"{problem} Set data.window to [centre, width].")
        warn(f"{problem} None is applied. To choose one, set data.window to [centre, width].")
    return "file" if True in owns and False not in owns else "none"


def _patients(entries: Sequence[Entry], headers: Sequence[Header], roles: Rows) -> Rows | None:
    """Those that are listed, or else those that all DICOM files name."""
    if entries[0].patient:
        return encode([entry.patient for entry in entries])[0]
    if not all(header.patient for header in headers):
        return None
    names = [f"{e.site} {h.patient}" for e, h in zip(entries, headers, strict=True)]
    if len(set(names)) == len({entry.site for entry in entries}):
        warn(
            f"The files of a site all name one patient, such as {headers[0].patient}, so slices "
            "are split one by one. To keep patients together, list them in a manifest."
        )
        return None
    if len(set(zip(names, roles.tolist(), strict=True))) > len(set(names)):
        warn("Some patients' DICOM files lie in several splits, which flatters the test scores.")
    return encode(names)[0]


def _each(fn: Callable[[Any], T], items: Sequence[Any], label: str) -> list[T]:
    results: list[T] = []
    with ThreadPoolExecutor(os.cpu_count()) as pool, progress.bars() as bars:
        task = bars.add_task(label, total=len(items))
        for start in range(0, len(items), 256):  # in batches, so that an error stops the rest
            results += pool.map(fn, items[start : start + 256])
            bars.update(task, completed=len(results))
    return results


def _common_shape(
    entries: Sequence[Entry], headers: Sequence[Header], options: DataOptions
) -> tuple[int, ...]:
    def form(header: Header) -> tuple[int, int]:
        is_rgb = len(header.size) == 2 and header.channels == 3  # which mixes with grey
        return len(header.size), 1 if is_rgb else header.channels

    for entry, header in zip(entries, headers, strict=True):
        if form(header) != form(headers[0]):
            raise InputError(
                f"{entry.image} is {_written(*header.size, header.channels)} and "
                f"{entries[0].image} is {_written(*headers[0].size, headers[0].channels)}. "
                "Give images or volumes, with one number of channels."
            )
    sizes = Counter(header.size for header in headers)
    sides = options.sides(len(headers[0].size)) or sizes.most_common(1)[0][0]
    if len(sizes) > 1 and options.size is None:
        warn(
            f"The images come in {len(sizes)} sizes, so all are resized to the most common, "
            f"{_written(*sides)}. Set data.size to choose."
        )
    channels = max(header.channels for header in headers)
    if options.channels and channels not in (1, 3):
        raise InputError(f"Scans of {channels} channels have no RGB. Unset data.channels.")
    return *sides, options.channels or channels


def _written(*sides: int) -> str:
    return "×".join(map(str, sides))


def _mask_of(
    entry: Entry,
    path: File,
    size: tuple[int, ...],
    orientation: int,
    wanted: tuple[int, ...],
    unturned: list[str],
) -> MaskFile:
    """The upright mask. `unturned` gains it if its size cannot tell which way up it was drawn."""
    if media.is_nifti(path) != media.is_nifti(entry.image):
        raise InputError(f"{entry.place}: {entry.image} and {path} must both be NIfTI, or neither.")
    picture = None
    if isinstance(path, Path) and isinstance(entry.image, Path) and media.is_nifti(path):
        values = nifti.read_mask(path, entry.image, entry.place)
    elif media.is_scan(path):
        values = media.read(path, entry.place, "none")[0][..., 0]
    else:
        picture = pictures.read(path, entry.place)
        if orientation != picture.orientation == 1:
            if orientation < 5 or size[0] == size[1]:
                unturned.append(str(path))
            elif picture.stored.shape[:2] == size[::-1]:
                picture = pictures.read(path, entry.place, orientation)
        values = picture.stored[..., 0]
    if values.shape != size:
        raise InputError(
            f"{entry.place}: the mask {path} is {_written(*values.shape)}, but its image is "
            f"{_written(*size)}. Give a mask of the image's size."
        )
    if picture is None:
        return MaskFile(masks.Mask.of(str(path), values, wanted))
    return MaskFile.of(str(path), picture.image, picture.stored, wanted)


def _match_scales(x: Rows, kinds: Rows, entries: Sequence[Entry]) -> None:
    """Give white one value in `x`, whose rows came from files of several `kinds` of number."""
    lows, peaks = x.reshape(len(x), -1).min(1), x.reshape(len(x), -1).max(1)

    def example(rows: Rows) -> File:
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
