"""From `data.source` to a dataset: which reader a name, a file or a folder needs."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightyear_jax.core.errors import InputError, suggest, warn
from lightyear_jax.core.tasks import Task
from lightyear_jax.data import labels, tokens
from lightyear_jax.data.dataset import Dataset
from lightyear_jax.data.options import DataOptions
from lightyear_jax.data.pixels import conform_dataset
from lightyear_jax.data.readers import (
    arrays,
    fashion_mnist,
    features,
    folders,
    idx,
    image_files,
    leaf,
    manifest,
    media,
    parquet,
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
    if options.task not in (None, dataset.task):
        raise InputError(
            f"data.task = {options.task}, but the data has {dataset.task.labels}. Unset it."
        )
    if options.window and "window" not in dataset.coding:
        warn("Ignored, as the data has no DICOM or NIfTI files: data.window.")
    if not dataset.segmentation:
        dataset = _with_classes(dataset, options)
    if len(dataset.classes) < 2 and dataset.task is not Task.REGRESSION:
        raise InputError(f"The data has one class, {dataset.classes[0]}. Give at least two.")
    if options.tokens and dataset.inputs != "tokens":
        dataset = tokens.of_features(dataset)
    if dataset.inputs == "tokens" or "columns" in dataset.coding:
        if (
            options.size
            or options.channels
            or (dataset.inputs, options.tokens) == ("tokens", False)
        ):
            raise InputError(
                f"The data is {dataset.inputs}. Unset data.size, data.channels and data.tokens."
            )
        return dataset
    return conform_dataset(dataset, options.sides(dataset.x.ndim - 2), options.channels)


def _with_classes(dataset: Dataset, options: DataOptions) -> Dataset:
    for key in ("mask_threshold", "ignore"):
        if getattr(options, key) is not None:
            warn(f"Ignored, as the data is read with class labels and no masks: data.{key}.")
    if dataset.task is Task.CLASSIFICATION and len(dataset.classes) > max(20, len(dataset.y) / 2):
        warn(
            f"The {len(dataset.y):,} images have {len(dataset.classes):,} classes, such as "
            f"{dataset.classes[0]}. Each distinct label is a class. For quantities, set "
            "data.task = regression."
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
    if suffix == ".parquet":
        return parquet.read(path, options)
    if media.is_scan(path):
        raise InputError(f"{path} is one scan. Give the folder of all, or a manifest of them.")
    if suffix in _PICKLES:
        raise InputError(f"{path} may be a pickle, which is never opened. Convert it to .npz.")
    if suffix in (".xlsx", ".xls", ".ods"):
        raise InputError(f"{path} is a spreadsheet. Save it as CSV.")
    if table := manifest.table_of(path, options):
        return image_files.load(manifest.entries(path, table, options), options, str(path))
    return features.read_csv(path, options)


def _read_folder(folder: Path, options: DataOptions) -> Dataset:
    if idx.files_in(folder):
        return idx.read_folder(folder, options)
    if table := manifest.find(folder, options):
        return _read_path(table, options)
    if place := leaf.find(folder):
        return leaf.read(place, options)
    if parquet.files_in(folder) and not any(map(_is_image, folder.glob("*/**/*"))):
        return parquet.read(folder, options)
    if leaf.files_in(folder) and not any(map(_is_image, folder.rglob("*"))):
        return leaf.read(folder, options)
    return image_files.load(folders.entries(folder), options, str(folder))


def _is_image(file: Path) -> bool:
    return file.suffix.lower() in pictures.SUFFIXES or media.is_scan(file)
