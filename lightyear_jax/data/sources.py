"""From `data.source` to a dataset: which reader a name, a file or a folder needs."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightyear_jax.core.errors import InputError, suggest
from lightyear_jax.data import (
    arrays,
    fashion_mnist,
    folders,
    idx,
    image_files,
    leaf,
    manifest,
    tfds,
)
from lightyear_jax.data.dataset import Dataset
from lightyear_jax.data.options import DataOptions
from lightyear_jax.data.pixels import conform_dataset

NAMED = {"fashion_mnist_mini": fashion_mnist.mini, "fashion_mnist": fashion_mnist.full}
_PICKLES = (".pkl", ".pickle", ".pt", ".pth", ".npy")


def load(source: str | Mapping[str, Any] | tuple[Any, Any], options: DataOptions) -> Dataset:
    """The images of `source`, at the size and with the channels that `options` ask for."""
    if isinstance(source, tuple) and len(source) == 2:
        source = {"x": source[0], "y": source[1]}
    if isinstance(source, Mapping):
        dataset = arrays.from_arrays(source, "the data passed in", options.mask_threshold)
    elif not isinstance(source, str):
        raise InputError("Pass data as a mapping with x and y, or as a pair (x, y).")
    elif source in NAMED:
        dataset = NAMED[source]()
    elif source.startswith("tfds:"):
        dataset = tfds.read(source.removeprefix("tfds:"), options)
    else:
        dataset = _read_path(Path(source), options)
    if len(dataset.classes) < 2:
        raise InputError(f"The data has one class, {dataset.classes[0]}. Give at least two.")
    return conform_dataset(dataset, options.image_size, options.channels)


def _read_path(path: Path, options: DataOptions) -> Dataset:
    if path.is_dir():
        return _read_folder(path, options)
    if not path.exists():
        raise InputError(
            f"data.source: there is no file or folder {path}. Correct the path, or give "
            f"tfds:NAME or a built-in source. {suggest(path.name, NAMED)}"
        )
    suffix = path.suffix.lower()
    if suffix == ".npz":
        return arrays.read_npz(path, options.mask_threshold)
    if suffix == ".json":
        return leaf.read(path, options.leaf_client)
    if suffix in _PICKLES:
        raise InputError(f"{path} may be a pickle, which is never opened. Convert it to .npz.")
    if suffix in (".xlsx", ".xls", ".ods"):
        raise InputError(f"{path} is a spreadsheet. Save it as CSV.")
    return image_files.load(manifest.entries(path), options, str(path))


def _read_folder(folder: Path, options: DataOptions) -> Dataset:
    if idx.files_in(folder):
        return idx.read_folder(folder)
    tables = [*sorted(folder.glob("*.csv")), *folder.glob("train_test_split")]
    manifests = [table for table in tables if manifest.is_manifest(table)]
    if len(manifests) > 1:
        raise InputError(f"{folder} holds {len(manifests)} manifests. Name one as data.source.")
    if manifests:
        return _read_path(manifests[0], options)
    has_images = any(file.suffix.lower() in image_files.SUFFIXES for file in folder.rglob("*"))
    if leaf.files_in(folder) and not has_images:
        return leaf.read(folder, options.leaf_client)
    return image_files.load(folders.entries(folder), options, str(folder))
