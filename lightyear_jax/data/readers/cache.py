"""Decoded datasets on disk, found again by what they were decoded from."""

import hashlib
import json
import shutil
import uuid
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from lightyear_jax.core.errors import warn
from lightyear_jax.data.dataset import Dataset
from lightyear_jax.host import machine

_ARRAYS = ("x", "y", "role", "site", "patient", "files")
_TABLES = ("coding", "compromises")
_LAYOUT = 5  # raise it whenever decoding changes


def cached(files: Iterable[Path], settings: Any, decode: Callable[[], Dataset]) -> Dataset:
    """`decode()`, or its stored result if `files` and `settings` are as they were.

    Its warnings are stored too, and given each time.
    """
    digest = hashlib.sha256(repr((_LAYOUT, settings)).encode())
    for file in files:
        status = file.stat()
        digest.update(repr((file, status.st_size, status.st_mtime_ns, status.st_ctime_ns)).encode())
    try:
        folder = machine.private_cache("decoded") / digest.hexdigest()[:32]
    except OSError as error:
        _warn_of(error)
        return decode()
    try:
        return _read(folder)
    except (OSError, ValueError, KeyError, EOFError):
        shutil.rmtree(folder, ignore_errors=True)
    with warnings.catch_warnings(record=True, action="always", category=UserWarning) as given:
        dataset = decode()
    notes = list(dict.fromkeys(str(one.message) for one in given if one.category is UserWarning))
    try:
        _write(folder, dataset, notes)
        return _read(folder)
    except OSError as error:
        _warn_of(error)
        for note in notes:
            warn(note)
        return dataset


def _warn_of(error: OSError) -> None:
    warn(f"Cannot cache the decoded images ({error}). Set LIGHTYEAR_CACHE to another folder.")


def _read(folder: Path) -> Dataset:
    index = json.loads((folder / "index.json").read_text())
    arrays = {name: np.load(folder / f"{name}.npy", mmap_mode="r") for name in index["arrays"]}
    classes, sites = tuple(index["classes"]), tuple(index["sites"])
    tables = {name: index[name] for name in _TABLES}
    dataset = Dataset(classes=classes, sites=sites, **tables, **arrays)
    vars(dataset)["digest"] = index["digest"]  # hashing again would read every pixel
    if (folder / "strata.npy").exists():  # and finding these again would read every mask
        vars(dataset)["strata"] = np.load(folder / "strata.npy")
    for note in index["warnings"]:
        warn(note)
    return dataset


def _write(folder: Path, dataset: Dataset, notes: list[str]) -> None:
    partial = folder.with_suffix(f".{uuid.uuid4().hex}.partial")
    partial.mkdir(parents=True)
    try:
        names = [name for name in _ARRAYS if getattr(dataset, name) is not None]
        for name in [*names, "strata"]:
            np.save(partial / f"{name}.npy", getattr(dataset, name))
        index = {key: getattr(dataset, key) for key in ("classes", "sites", "digest", *_TABLES)}
        (partial / "index.json").write_text(
            json.dumps({**index, "arrays": names, "warnings": notes})
        )
        if not folder.exists():  # another process may have finished first
            partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
