"""Sources that are arrays already: `.npz` files, and mappings passed from Python."""

import math
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from lightyear_jax.core import host
from lightyear_jax.core.errors import InputError
from lightyear_jax.data.dataset import (
    MAX_CLASSES,
    SHRINK,
    Dataset,
    Role,
    Rows,
    encode,
    encode_masks,
)

# The keys of each role's images and labels: ours, Keras's and MedMNIST's.
_KEYS = {
    Role.TRAIN: [("x", "y"), ("x_train", "y_train"), ("train_images", "train_labels")],
    Role.VALIDATION: [("x_val", "y_val"), ("val_images", "val_labels")],
    Role.TEST: [("x_test", "y_test"), ("test_images", "test_labels")],
}
_KNOWN = {key for pairs in _KEYS.values() for pair in pairs for key in pair} | {"site", "patient"}


def read_npz(path: Path, mask_threshold: float | None = None) -> Dataset:
    try:
        with zipfile.ZipFile(path) as archive:
            members = {Path(member.filename).stem: member for member in archive.infolist()}
            used = {key: member for key, member in members.items() if key in _KNOWN}
            size = sum(member.file_size for member in used.values())
            host.require_memory(2 * size, f"Loading {path}", SHRINK)
            arrays: dict[str, Any] = dict.fromkeys(members)
            for key, member in used.items():
                with archive.open(member) as file:
                    arrays[key] = np.lib.format.read_array(file, allow_pickle=False)
    except InputError:
        raise
    except (zipfile.BadZipFile, zlib.error, ValueError, EOFError, MemoryError, OSError) as error:
        raise InputError(
            f"Cannot read {path}: {error}. Save plain arrays (no Python objects) with numpy.savez."
        ) from None
    return from_arrays(arrays, str(path), mask_threshold)


def from_arrays(
    arrays: Mapping[str, Any], origin: str, mask_threshold: float | None = None
) -> Dataset:
    parts = {}
    for role, pairs in _KEYS.items():
        for x_key, y_key in pairs:
            if (x_key in arrays) != (y_key in arrays):
                raise InputError(f"{origin} has only one of {x_key} and {y_key}. Give both.")
            if x_key in arrays and role not in parts:
                x = as_images(np.asarray(arrays[x_key]), f"{x_key} of {origin}")
                parts[role] = x, _labels(np.asarray(arrays[y_key]), x, f"{y_key} of {origin}")
    if Role.TRAIN not in parts:
        raise InputError(
            f"{origin} holds {', '.join(arrays) or 'nothing'}. "
            "Give x and y, or MedMNIST's train_images and train_labels."
        )
    kinds = {(x.shape[1:], x.dtype.name, y.ndim) for x, y in parts.values()}
    if len(kinds) > 1:
        raise InputError(f"The splits of {origin} differ in shape or type: {kinds}. Match them.")
    x, y = (np.concatenate(column) for column in zip(*parts.values(), strict=True))
    roles = np.concatenate([np.full(len(part[0]), role, np.int8) for role, part in parts.items()])
    y, classes = encode_masks(y, mask_threshold, origin) if y.ndim == 3 else _classes(y, origin)
    site, sites = _groups(arrays, "site", roles, origin)
    return Dataset(x, y, roles, classes, site, sites, _groups(arrays, "patient", roles, origin)[0])


def as_images(x: Rows, origin: str) -> Rows:
    if x.dtype.kind not in "buif" or x.ndim not in (2, 3, 4) or not x.size:
        raise InputError(
            f"{origin} has shape {x.shape} and type {x.dtype}. "
            "Give numbers of shape [images, height, width] or [images, height, width, channels]."
        )
    x = x[:, None, None] if x.ndim == 2 else x[..., None] if x.ndim == 3 else x
    if x.shape[1] in (1, 3) and min(x.shape[2:]) > 4:
        raise InputError(
            f"{origin} has shape {x.shape}, which looks channels-first. "
            "Put the channels last, with x.transpose(0, 2, 3, 1)."
        )
    if x.dtype.kind != "f" and x.min() >= 0 and x.max() < 2**16:
        wide = x.dtype == np.uint16 or x.max() > 255
        return x.astype(np.uint16 if wide else np.uint8, copy=False)
    with np.errstate(over="ignore"):
        x = x.astype(np.float32, copy=False)
    if not (finite := np.isfinite(x).all(axis=(1, 2, 3))).all():
        raise InputError(
            f"Row {finite.argmin()} of {origin} has a NaN or infinite pixel. Mend or remove it."
        )
    return x


def _labels(y: Rows, x: Rows, origin: str) -> Rows:
    y = y[..., 0] if y.ndim in (2, 4) and y.shape[-1] == 1 else y
    if y.shape not in (x.shape[:1], x.shape[:3]):
        raise InputError(
            f"{origin} has shape {y.shape}. Give one label an image, {x.shape[:1]}, or one mask "
            f"an image, {x.shape[:3]}. For one-hot labels, take their argmax."
        )
    if y.dtype.kind in "buif":
        absent = ~np.isfinite(y).reshape(len(y), -1).all(axis=1)
    else:
        absent = np.isin(np.char.strip(y.astype(str)), ["", "None", "nan"])
    if absent.any():
        raise InputError(f"Row {absent.argmax()} of {origin} has no label. Mend or remove it.")
    return y.astype(np.uint8) if y.dtype == bool else y


def _classes(y: Rows, origin: str) -> tuple[Rows, tuple[str, ...]]:
    if y.dtype.kind not in "uif":
        return encode(y)
    if (wrong := (y < 0) | (y >= MAX_CLASSES) | (y != np.floor(y))).any():
        raise InputError(
            f"Row {wrong.argmax()} of {origin} has the label {y[wrong.argmax()]}. "
            f"Give whole numbers from 0 to {MAX_CLASSES - 1:,}, or text."
        )
    return y.astype(np.int32), tuple(map(str, range(math.floor(y.max()) + 1)))


def _groups(
    arrays: Mapping[str, Any], key: str, roles: Rows, origin: str
) -> tuple[Rows | None, tuple[str, ...]]:
    """Codes of `arrays[key]`, which covers the training rows. The other rows get -1."""
    if key not in arrays:
        return None, ()
    values, training = np.ravel(arrays[key]), int(np.sum(roles == Role.TRAIN))
    if len(values) != training:
        raise InputError(
            f"{key} of {origin} has {len(values)} entries. Give one for each of {training} images."
        )
    codes, names = encode(values)
    if absent := {"", "nan", "None"}.intersection(names):
        row = np.argmax(codes == names.index(absent.pop()))
        raise InputError(f"Row {row} of {origin} has no {key}. Give it one, or remove it.")
    return np.pad(codes, (0, len(roles) - training), constant_values=-1), names
