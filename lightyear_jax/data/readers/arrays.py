"""Sources of arrays: `.npz` and IDX files, and mappings passed from Python."""

import functools
import gzip
import math
import re
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from lightyear_jax.core.errors import InputError
from lightyear_jax.data import vocabulary
from lightyear_jax.data.dataset import SHRINK, SUBSET_NAMES, Rows, Subset
from lightyear_jax.data.options import DataOptions
from lightyear_jax.data.table import Table, bare
from lightyear_jax.host import files, machine

_SUBSETS = "|".join(sorted(SUBSET_NAMES, key=len, reverse=True))
_OF_SUBSET = re.compile(rf"(?i:({_SUBSETS}))(?:[ _-]|(?=[A-Zxy]))(.+)|(.+?)[ _-]?(?i:({_SUBSETS}))")
_ROWS = re.compile("ind(ex|ices)|idxs?|ids|rows")
_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
_IDX_NAME = re.compile(r"(train|t10k|test)-(images|labels)[-.]idx\d-\w+(\.gz)?$")


def read_npz(path: Path, options: DataOptions) -> dict[str, Any]:
    """Nothing is unpickled: an array of objects that the data does not need is None."""
    ignored = set(map(bare, options.listed("ignore_columns")))
    try:
        with zipfile.ZipFile(path) as archive:
            members = {Path(member.filename).stem: member for member in archive.infolist()}
            arrays: dict[str, Any] = dict.fromkeys(members)
            members = {key: member for key, member in members.items() if bare(key) not in ignored}
            size = sum(member.file_size for member in members.values())
            machine.require_ram(2 * size, f"Loading {path}", SHRINK)
            for key, member in members.items():
                try:
                    with archive.open(member) as file:
                        arrays[key] = np.lib.format.read_array(file, allow_pickle=False)
                except ValueError:
                    if _role(key) or vocabulary.is_identifier(key):
                        raise
    except InputError:
        raise
    except (zipfile.BadZipFile, zlib.error, ValueError, EOFError, MemoryError, OSError) as error:
        raise InputError(
            f"Cannot read {path}: {error}. Save plain arrays (no Python objects) with numpy.savez."
        ) from None
    return arrays


def idx_files(folder: Path) -> dict[str, Path]:
    """Under the keys `x`, `y`, `x_test` and `y_test`."""
    found: dict[str, Path] = {}
    for path in sorted(folder.iterdir()):
        if (match := _IDX_NAME.search(path.name)) and path.is_file():
            key = ("x" if match[2] == "images" else "y") + ("" if match[1] == "train" else "_test")
            if key in found and path.name.removesuffix(".gz") != found[key].name:
                raise InputError(
                    f"{folder} holds both {found[key].name} and {path.name}. Keep one set a folder."
                )
            found.setdefault(key, path)
    return found


def read_idx(path: Path) -> Rows:
    try:
        with path.open("rb") as raw:
            packed = raw.read(2) == b"\x1f\x8b"
        with gzip.open(path) if packed else path.open("rb") as file:
            zeros, kind, rank = np.frombuffer(file.read(4), ">u2,u1,u1")[0].tolist()
            if zeros or kind not in _IDX_TYPES:
                raise ValueError("it has no IDX header")
            shape = np.frombuffer(file.read(4 * rank), ">u4").tolist()
            size = math.prod(shape) * np.dtype(_IDX_TYPES[kind]).itemsize
            machine.require_ram(2 * size, f"Loading {path}", SHRINK)
            # One byte more makes gzip check its CRC, and exposes a file that is too long.
            return np.frombuffer(file.read(size + 1), _IDX_TYPES[kind]).reshape(shape)
    except InputError:
        raise
    except (OSError, EOFError, ValueError, IndexError, zlib.error) as error:
        raise InputError(f"{path} is damaged ({error}). Replace it.") from None


def table_of(
    arrays: Mapping[str, Any], origin: str, options: DataOptions, to_label: bool = False
) -> Table:
    """Keys such as `x`, `x_val` and `test_images` are one column. To label, the last split's."""
    ignored = [
        key for key in map(str, arrays) if bare(key) in map(bare, options.listed("ignore_columns"))
    ]
    parts: dict[Subset, dict[str, Rows]] = defaultdict(dict)
    for key, value in arrays.items():
        if value is not None and key not in ignored:
            parts[_parsed(str(key))[0]][str(key)] = _array(value, f"{key} of {origin}")
    if to_label:
        found = [
            own[name] for _, own in sorted(parts.items()) for name in _inputs(own, options)[:1]
        ]
        found = found[-1:] or [one for own in parts.values() for one in own.values()]
        if len(found) != 1:
            raise InputError(f"{origin} holds {', '.join(arrays)}. Call the inputs x.")
        return Table(origin, {"x": np.atleast_2d(found[0])}, str)
    if not _inputs(parts[Subset.TRAIN], options):
        raise InputError(
            f"{origin} holds {', '.join(map(str, arrays)) or 'nothing'}. "
            "Give x, of [samples, ...], and y; or MedMNIST's train_images and train_labels."
        )
    sizes, pieces = {}, defaultdict[str, dict[Subset, Rows]](dict)
    for subset, own in sorted(parts.items()):
        for key, values in _rows(own, subset, origin, options).items():
            if subset in pieces.get(name := _parsed(key)[1], ()):
                raise InputError(
                    f"{origin} has {key}, and another {name} for that split. Keep one."
                )
            twins = [one for one in pieces if _role(name) and _role(one) == _role(name)]
            twins = [one for one in twins if subset not in pieces[one] and name not in pieces]
            pieces[min(twins, key=len, default=name)][subset] = values
            sizes[subset] = len(values)
    columns = {name: _joined(name, own, sizes, origin) for name, own in pieces.items()}
    if len(sizes) > 1:
        given = [subset.name.lower() for subset, size in sizes.items() for _ in range(size)]
        key = next((name for name in columns if _role(name) == "split"), "split")
        columns[key] = [own or one for own, one in zip(columns.get(key, given), given, strict=True)]
    columns |= dict.fromkeys(ignored, [None] * sum(sizes.values()))
    return Table(origin, columns, lambda row: f"Row {row} of {origin}")


def _parsed(key: str) -> tuple[Subset, str]:
    """The split that a key names, and the rest of it."""
    match = _OF_SUBSET.fullmatch(key)
    if not (match and (vocabulary.named(match[2] or match[3]) or "_" in key)):
        return Subset.TRAIN, key
    return SUBSET_NAMES[(match[1] or match[4]).lower()], match[2] or match[3]


def _role(key: str) -> str | None:
    role = vocabulary.named(_parsed(key)[1])
    return "label" if role == "mask" else role


def _array(value: Any, origin: str) -> Rows:
    try:
        values = np.asarray(value)
    except ValueError:
        raise InputError(f"The rows of {origin} differ in shape. Give them one.") from None
    if values.dtype.kind in "SO":
        decode = functools.cache(files.decode)  # a few names fill all rows
        each = [decode(one) if isinstance(one, bytes) else str(one) for one in values.ravel()]
        values = np.reshape(each, values.shape)
    return (
        np.where(values == "None", "", np.char.strip(values))
        if values.dtype.kind == "U"
        else values
    )


def _inputs(arrays: dict[str, Rows], options: DataOptions) -> list[str]:
    given = [key for key in arrays if _parsed(key)[1] in (options.listed("features"))]
    named = [name for name, one in arrays.items() if _role(name) == "input" and one.ndim > 1]
    return given or sorted(named, key=lambda name: vocabulary.rank(_parsed(name)[1], "input") or 0)


def _rows(
    arrays: dict[str, Rows], subset: Subset, origin: str, options: DataOptions
) -> dict[str, Rows]:
    """The arrays of one split that have a row a sample. Others must not be meant to."""
    inputs = _inputs(arrays, options)
    count = len(arrays[inputs[0]]) if inputs else 0
    found = {name: one for name, one in arrays.items() if count and one.shape[:1] == (count,)}
    for name in sorted(arrays.keys() - found.keys()):
        if (_role(name) and _role(name) not in map(_role, found)) or _ROWS.fullmatch(
            _parsed(name)[1]
        ):
            raise InputError(
                f"{name} of {origin} has {len(np.atleast_1d(arrays[name])):,} entries, for "
                f"{count:,} {subset.name.lower()} samples. Give one for each, with the splits "
                "as x, x_val and x_test; or list that key in data.ignore_columns."
            )
    return {
        name: one[:, 0] if one.shape[1:] == (1,) and name not in inputs else one
        for name, one in found.items()
    }


def _joined(name: str, pieces: dict[Subset, Rows], sizes: dict[Subset, int], origin: str) -> Any:
    if len(pieces) < len(sizes):
        if bare(name) in ("x", "y", "labels", "images"):
            raise InputError(f"{origin} has {name} for only some splits. Give it for each.")
        texts = {key: one.astype(str).tolist() for key, one in pieces.items() if one.ndim == 1}
        return [cell for subset, size in sizes.items() for cell in texts.get(subset, [None] * size)]
    kinds = {(one.dtype.kind == "f", one.dtype == np.uint16) for one in pieces.values()}
    shapes = {one.shape[1:] for one in pieces.values()}
    if len(shapes) > 1 or (len(kinds) > 1 and _role(name) == "input"):
        raise InputError(f"The splits of {name} of {origin} differ in shape or type. Match them.")
    return np.concatenate(list(pieces.values()))
