"""Decoded datasets on disk, found again by what they were decoded from."""

import dataclasses
import hashlib
import json
import shutil
import time
import uuid
import warnings
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lightyear_jax.core.errors import warn
from lightyear_jax.data.dataset import Dataset
from lightyear_jax.host import machine

_LAYOUT = 6  # raise it whenever decoding changes
Decode = Callable[[list[Path]], Dataset]
"""It adds to the list each further file that it reads, such as a manifest's images."""


def cached(files: Iterable[Path], settings: Any, decode: Decode) -> Dataset:
    """`decode`'s result, and its warnings: the stored ones, if nothing that it read has changed."""
    try:
        folder = machine.private_cache("decoded") / _stamp(files, (_LAYOUT, settings))
    except OSError as error:
        _warn_of(error)
        return decode([])
    try:
        return _read(folder)
    except (OSError, ValueError, KeyError, EOFError):
        shutil.rmtree(folder, ignore_errors=True)
    further, started = list[Path](), time.time_ns()
    with warnings.catch_warnings(record=True, action="always", category=UserWarning) as given:
        dataset = decode(further)
    notes = list(dict.fromkeys(str(one.message) for one in given if one.category is UserWarning))
    try:
        # A file that was edited meanwhile may have been read as it was before.
        if all(file.stat().st_ctime_ns < started for file in further):
            _write(folder, dataset, notes, further)
            return _read(folder)
    except OSError as error:
        _warn_of(error)
    for note in notes:
        warn(note)
    return dataset


def _stamp(files: Iterable[Path], settings: Any = None) -> str:
    digest = hashlib.sha256(repr(settings).encode())
    for file in files:
        status = file.stat()
        digest.update(repr((file, status.st_size, status.st_mtime_ns, status.st_ctime_ns)).encode())
    return digest.hexdigest()[:32]


def _warn_of(error: OSError) -> None:
    warn(f"Cannot cache the decoded images ({error}). Set LIGHTYEAR_CACHE to another folder.")


def _read(folder: Path) -> Dataset:
    index = json.loads((folder / "index.json").read_text())
    if index["stamp"] != _stamp(map(Path, index["further"])):
        raise FileNotFoundError("a file has changed")
    arrays = {name: np.load(folder / f"{name}.npy", mmap_mode="r") for name in index["arrays"]}
    plain: dict[str, Any] = {
        k: tuple(v) if isinstance(v, list) else v for k, v in index["plain"].items()
    }
    # Finding these again would read every pixel.
    known = {"digest": index["digest"], "strata": np.array(arrays.pop("strata"))}
    dataset = Dataset(**plain, **arrays)
    vars(dataset).update(known)
    for note in index["warnings"]:
        warn(note)
    return dataset


def _write(folder: Path, dataset: Dataset, notes: list[str], further: Sequence[Path]) -> None:
    plain = {field.name: getattr(dataset, field.name) for field in dataclasses.fields(dataset)}
    arrays = {k: plain.pop(k) for k, value in list(plain.items()) if isinstance(value, np.ndarray)}
    arrays["strata"] = dataset.strata
    index = {"plain": plain, "arrays": list(arrays), "digest": dataset.digest, "warnings": notes}
    index |= {"further": list(map(str, further)), "stamp": _stamp(further)}
    partial = folder.with_suffix(f".{uuid.uuid4().hex}.partial")
    partial.mkdir(parents=True)
    try:
        for name, array in arrays.items():
            np.save(partial / f"{name}.npy", array)
        (partial / "index.json").write_text(json.dumps(index))
        if not folder.exists():  # another process may have finished first
            partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
