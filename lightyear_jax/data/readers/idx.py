"""The IDX format of MNIST and its relatives."""

import gzip
import math
import re
import zlib
from pathlib import Path

import numpy as np

from lightyear_jax.core.errors import InputError
from lightyear_jax.data.dataset import SHRINK, Dataset, Rows
from lightyear_jax.data.options import DataOptions
from lightyear_jax.data.readers.arrays import from_arrays
from lightyear_jax.host import machine

_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
_NAME = re.compile(r"(train|t10k|test)-(images|labels)[-.]idx\d-\w+(\.gz)?$")


def files_in(folder: Path) -> dict[str, Path]:
    """The IDX files of `folder`, under the keys `x`, `y`, `x_test` and `y_test`."""
    found: dict[str, Path] = {}
    for path in sorted(folder.iterdir()):
        if (match := _NAME.search(path.name)) and path.is_file():
            key = ("x" if match[2] == "images" else "y") + ("" if match[1] == "train" else "_test")
            if key in found and path.name.removesuffix(".gz") != found[key].name:
                raise InputError(
                    f"{folder} holds both {found[key].name} and {path.name}. Keep one set a folder."
                )
            found.setdefault(key, path)
    return found


def read_folder(folder: Path, options: DataOptions) -> Dataset:
    arrays = {key: read(path) for key, path in files_in(folder).items()}
    return from_arrays(arrays, str(folder), options)


def read(path: Path) -> Rows:
    try:
        with path.open("rb") as raw:
            packed = raw.read(2) == b"\x1f\x8b"
        with gzip.open(path) if packed else path.open("rb") as file:
            zeros, kind, rank = np.frombuffer(file.read(4), ">u2,u1,u1")[0].tolist()
            if zeros or kind not in _TYPES:
                raise ValueError("it has no IDX header")
            shape = np.frombuffer(file.read(4 * rank), ">u4").tolist()
            size = math.prod(shape) * np.dtype(_TYPES[kind]).itemsize
            machine.require_ram(2 * size, f"Loading {path}", SHRINK)
            # One byte more makes gzip check its CRC, and exposes a file that is too long.
            return np.frombuffer(file.read(size + 1), _TYPES[kind]).reshape(shape)
    except InputError:
        raise
    except (OSError, EOFError, ValueError, IndexError, zlib.error) as error:
        raise InputError(f"{path} is damaged ({error}). Replace it.") from None
