"""Sources that are arrays already: `.npz` files, and mappings passed from Python."""

import functools
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from lightyear_jax.core.errors import InputError, warn
from lightyear_jax.data.dataset import ROLE_NAMES, SHRINK, Dataset, Role, Rows, encode
from lightyear_jax.data.options import DataOptions
from lightyear_jax.data.readers import array_keys, columns, masks, targets
from lightyear_jax.host import files, machine

_PLAIN = DataOptions()
_ABSENT = ["", "None", "nan"]


class Archive:
    """An open `.npz`. Its members are read one by one, and never unpickled."""

    def __init__(self, file: zipfile.ZipFile) -> None:
        self.file = file
        self.members = {Path(member.filename).stem: member for member in file.infolist()}

    def require_ram(self, keys: Iterable[str]) -> None:
        size = sum(self.members[key].file_size for key in keys)
        machine.require_ram(2 * size, f"Loading {self.file.filename}", SHRINK)

    def read(self, key: str) -> Rows:
        with self.file.open(self.members[key]) as file:
            return np.lib.format.read_array(file, allow_pickle=False)


@contextmanager
def opened(path: Path) -> Iterator[Archive]:
    try:
        with zipfile.ZipFile(path) as file:
            yield Archive(file)
    except InputError:
        raise
    except (zipfile.BadZipFile, zlib.error, ValueError, EOFError, MemoryError, OSError) as error:
        raise InputError(
            f"Cannot read {path}: {error}. Save plain arrays (no Python objects) with numpy.savez."
        ) from None


def read_npz(path: Path, options: DataOptions = _PLAIN) -> Dataset:
    with opened(path) as archive:
        keys = array_keys.understand(archive.members, str(path))
        archive.require_ram(keys.used)
        arrays: dict[str, Any] = dict.fromkeys(archive.members)
        for key in keys.used:
            try:
                arrays[key] = archive.read(key)
            except ValueError:
                if key not in keys.guessed:
                    raise
    return from_arrays(arrays, str(path), options)


def from_arrays(arrays: Mapping[str, Any], origin: str, options: DataOptions = _PLAIN) -> Dataset:
    keys, parts = array_keys.understand(arrays, origin), {}
    for role, (x_key, y_key) in sorted(keys.pairs.items()):
        x, y = _array(arrays, x_key, origin), _array(arrays, y_key, origin)
        has_masks = x.ndim == 4 and x.shape == y.shape and min(x.shape[1:]) > 1
        x = as_images(
            x,
            f"{x_key} of {origin}",
            options.axes or ("dhw" if has_masks and x.shape[3] > 4 else None),
        )
        parts[role] = x, _labels(y, x, f"{y_key} of {origin}")
    kinds = {(x.shape[1:], x.dtype.name, y.shape[1:]) for x, y in parts.values()}
    if len(kinds) > 1:
        raise InputError(f"The splits of {origin} differ in shape or type: {kinds}. Match them.")
    _check_scales({keys.pairs[role][0]: x for role, (x, _) in parts.items()}, origin)
    x, y = (np.concatenate(column) for column in zip(*parts.values(), strict=True))
    roles = np.concatenate([np.full(len(part[0]), role, np.int8) for role, part in parts.items()])
    if y.ndim > 2:
        each = [masks.Mask.of(f"row {row}", mask) for row, mask in enumerate(y)]
        y, classes = masks.encode(each, options, origin)
    else:
        y, classes = targets.of_array(y, options, origin)
    training = len(parts[Role.TRAIN][0])
    facts = _facts(arrays, keys, training, origin)
    if "split" in facts:
        roles[:training] = [ROLE_NAMES[name.lower()] for name in facts["split"]]
    (site, sites), (patient, _) = (_codes(facts.get(k), len(x)) for k in ("site", "patient"))
    return Dataset(x, y, roles, classes, site, sites, patient)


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


def _array(arrays: Mapping[str, Any], key: str, origin: str) -> Rows:
    try:
        return np.asarray(arrays[key])
    except ValueError:
        raise InputError(f"The rows of {key} of {origin} differ in shape. Give them one.") from None


def _axes(shape: tuple[int, ...], origin: str) -> str:
    _, first, middle, last = shape
    if last <= 4 or middle <= 4:
        return "hwc"
    if first <= 4:
        if middle != last and first in (2, 4):
            warn(f"{origin}, {shape}, is read as channels first. If not, set data.axes = hwc.")
        return "chw"
    if middle == last or last > 16:
        if not first == middle == last:
            warn(
                f"{origin}, {shape}, is read as volumes. Set data.axes to dhw if they are; for "
                "images of many channels, to hwc (channels last) or chw (channels first)."
            )
        return "dhw"
    return "hwc"


def _check_scales(splits: Mapping[str, Rows], origin: str) -> None:
    peaks = {key: float(x.max()) for key, x in splits.items() if x.dtype.kind == "f"}
    if peaks and 0 < min(peaks.values()) <= 1 and max(peaks.values()) > 127:
        reach = ", ".join(f"{key} reaches {peak:g}" for key, peak in peaks.items())
        raise InputError(f"The splits of {origin} differ in scale: {reach}. Put them on one.")


def _labels(y: Rows, x: Rows, origin: str) -> Rows:
    y = y[..., 0] if y.ndim in (2, x.ndim) and y.shape[-1] == 1 else y
    y = y[:, 0] if y.ndim == x.ndim and y.shape[1] == 1 else y
    if y.shape != x.shape[:-1] and not (y.ndim < 3 and y.shape[:1] == x.shape[:1] and y.size):
        raise InputError(
            f"{origin} has shape {y.shape}. Give one label an image, {x.shape[:1]}, or one mask "
            f"an image, {x.shape[:-1]}.{_advice(y)}"
        )
    if y.dtype.kind in "buif":
        absent = ~np.isfinite(y).reshape(len(y), -1).all(axis=1)
    else:
        absent = np.isin(y := _text(y), _ABSENT).reshape(len(y), -1).any(axis=1)
    if absent.any():
        raise InputError(f"Row {absent.argmax()} of {origin} has no label. Mend or remove it.")
    if y.ndim > 2 and y.dtype.kind == "U":
        raise InputError(f"{origin} holds text. Give masks of numbers.")
    return y.astype(np.uint8) if y.dtype == bool else y


def _advice(y: Rows) -> str:
    is_one_hot = y.ndim > 2 and y.dtype.kind in "buif" and np.all(y.sum(-1) == 1)
    return " For one-hot masks, take their argmax." if is_one_hot else ""


def _text(values: Rows) -> Rows:
    if values.dtype.kind in "SO":
        decode = functools.cache(files.decode)  # a few names fill all rows
        each = [decode(v) if isinstance(v, bytes) else str(v) for v in values.ravel()]
        values = np.reshape(each, values.shape)
    return np.char.strip(values.astype(str))


def _facts(
    arrays: Mapping[str, Any], keys: array_keys.Keys, rows: int, origin: str
) -> dict[str, Rows]:
    """The text of the site, patient and split of each of the training `rows`, where it is given."""
    facts, unread = {}, list(keys.unread)
    for fact, key in keys.facts.items():
        values = _text(np.ravel(arrays[key]))
        absent = np.isin(values, _ABSENT)
        if key in keys.guessed and (
            len(values) != rows
            or absent.any()
            or (fact == "split" and not columns.are_splits(values))
        ):
            unread.append(key)
        elif len(values) != rows:
            raise InputError(
                f"{key} of {origin} has {len(values)} entries. Give one for each of {rows} images."
            )
        elif absent.any():
            raise InputError(
                f"Row {absent.argmax()} of {origin} has no {key}. Give it one, or remove it."
            )
        else:
            facts[fact] = values
    if unread:
        warn(
            f"Not used from {origin}: {', '.join(unread)}. The keys are x and y, x_val and y_val, "
            "x_test and y_test; and site, patient and split, with a name for each row of x."
        )
    return facts


def _codes(values: Rows | None, rows: int) -> tuple[Rows | None, tuple[str, ...]]:
    """Codes for the leading rows, and -1 for the rest."""
    if values is None:
        return None, ()
    codes, names = encode(values)
    return np.pad(codes, (0, rows - len(codes)), constant_values=-1), names
