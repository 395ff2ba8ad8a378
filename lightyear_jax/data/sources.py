"""From `data.source` to a dataset: which reader a name, a file or a folder needs."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightyear_jax.core.errors import InputError, suggest, warn
from lightyear_jax.data import labels
from lightyear_jax.data.dataset import Dataset
from lightyear_jax.data.options import DataOptions
from lightyear_jax.data.pixels import conform_dataset
from lightyear_jax.data.readers import (
    arrays,
    fashion_mnist,
    folders,
    idx,
    image_files,
    leaf,
    manifest,
    pictures,
    tfds,
)

NAMED = {"fashion_mnist_mini": fashion_mnist.mini, "fashion_mnist": fashion_mnist.full}
_PICKLES = (".pkl", ".pickle", ".pt", ".pth", ".npy")


def load(source: str | Mapping[str, Any] | tuple[Any, Any], options: DataOptions) -> Dataset:
    """The images of `source`, at the size and with the channels that `options` ask for."""
    if isinstance(source, tuple) and len(source) == 2:
        source = {"x": source[0], "y": source[1]}
    if isinstance(source, Mapping):
        dataset = arrays.from_arrays(source, "the data passed in", options)
    elif not isinstance(source, str):
        raise InputError("Pass data as a mapping with x and y, or as a pair (x, y).")
    elif source in NAMED:
        dataset = NAMED[source]()
    elif source.startswith("tfds:"):
        dataset = tfds.read(source.removeprefix("tfds:"), options)
    else:
        dataset = _read_path(Path(source), options)
    if not dataset.segmentation:
        dataset = _with_classes(dataset, options)
    if len(dataset.classes) < 2:
        raise InputError(f"The data has one class, {dataset.classes[0]}. Give at least two.")
    return conform_dataset(dataset, options.image_size, options.channels)


def _with_classes(dataset: Dataset, options: DataOptions) -> Dataset:
    for key in ("mask_threshold", "ignore"):
        if getattr(options, key) is not None:
            warn(f"Ignored, as the data is read with class labels and no masks: data.{key}.")
    if len(dataset.classes) > max(20, len(dataset.y) / 2):
        warn(
            f"The {len(dataset.y):,} images have {len(dataset.classes):,} classes, such as "
            f"{dataset.classes[0]}. Each distinct label is a class, never a quantity."
        )
    return labels.in_order(dataset, options.classes) if options.classes else dataset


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
        return arrays.read_npz(path, options)
    if suffix == ".json":
        return leaf.read(path, options)
    if suffix in _PICKLES:
        raise InputError(f"{path} may be a pickle, which is never opened. Convert it to .npz.")
    if suffix in (".xlsx", ".xls", ".ods"):
        raise InputError(f"{path} is a spreadsheet. Save it as CSV.")
    return image_files.load(manifest.entries(path), options, str(path))


def _read_folder(folder: Path, options: DataOptions) -> Dataset:
    if idx.files_in(folder):
        return idx.read_folder(folder, options)
    if table := manifest.find(folder):
        return _read_path(table, options)
    if place := leaf.find(folder):
        return leaf.read(place, options)
    if leaf.files_in(folder) and not any(
        f.suffix.lower() in pictures.SUFFIXES for f in folder.rglob("*")
    ):
        return leaf.read(folder, options)
    return image_files.load(folders.entries(folder), options, str(folder))
