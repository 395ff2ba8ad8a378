"""From `data.source` to a dataset: the reader that it needs, the cache, and the last checks."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from lightyear_jax.core.errors import InputError, suggest, warn
from lightyear_jax.core.tasks import Task
from lightyear_jax.data import assembly, cache, labels, leaks, tokens
from lightyear_jax.data.dataset import Dataset
from lightyear_jax.data.formats import media
from lightyear_jax.data.options import DataOptions
from lightyear_jax.data.pixels import conform_dataset
from lightyear_jax.data.readers import arrays, folders, leaf, manifests, parquet, ready_made, tfds
from lightyear_jax.data.table import Table

NAMED = ready_made.FILES.keys()
LISTED = [name for name in NAMED if not name[-1].isdigit()]  # without their larger sizes
_PICKLES = (".pkl", ".pickle", ".pt", ".pth", ".npy")


class Reader(NamedTuple):
    """`files` are what the table is read from; none if it is read faster than a cache is."""

    table: Callable[[], Table]
    files: Sequence[Path] = ()


@media.quietly()
def load(source: str | Mapping[str, Any] | tuple[Any, Any], options: DataOptions) -> Dataset:
    """The samples of `source`, at the size and with the channels that `options` ask for."""
    reader = reader_of(source, options)

    def decode(further: list[Path]) -> Dataset:
        table = reader.table()
        further += set(media.paths_in(table)) - set(reader.files)
        return assembly.dataset_of(table, options)

    settings = options.replace(hold_out_sites=None).reading
    dataset = cache.cached(reader.files, settings, decode) if reader.files else decode([])
    if options.task not in (None, dataset.task):
        raise InputError(
            f"data.task = {options.task}, but the data has {dataset.task.labels}. Unset it."
        )
    _warn_of_ignored(dataset, options)
    if options.classes and dataset.task is Task.NEXT_TOKEN:
        raise InputError(
            "Tokens are their own classes. Unset data.classes, or set model.vocab_size."
        )
    if options.classes and not dataset.segmentation:
        dataset = labels.in_order(dataset, options.classes)
    if len(dataset.classes) < 2 and dataset.task is not Task.REGRESSION:
        raise InputError(f"The data has one class, {dataset.classes[0]}. Give at least two.")
    if held := options.listed("hold_out_sites"):
        dataset = leaks.holding_out(dataset, held)
    if options.tokens and dataset.inputs != "tokens":
        dataset = tokens.of_features(dataset)
    if dataset.inputs != "tokens" and "columns" not in dataset.coding:
        sides = options.sides(dataset.x.ndim - 2)
        return conform_dataset(dataset, sides, options.channels, options.copies)
    if options.size or options.channels or (dataset.inputs, options.tokens) == ("tokens", False):
        raise InputError(
            f"The data is {dataset.inputs}. Unset data.size, data.channels and data.tokens."
        )
    return dataset


def reader_of(source: Any, options: DataOptions, to_label: bool = False) -> Reader:
    """Samples that are read `to_label` them need no labels."""

    def of_arrays(found: Callable[[], Mapping[str, Any]], origin: object) -> Reader:
        return Reader(lambda: arrays.table_of(found(), str(origin), options, to_label))

    if isinstance(source, tuple) and len(source) == 2:
        source = {"x": source[0], "y": source[1]}
    if isinstance(source, Mapping):
        return of_arrays(lambda: source, "the data passed in")
    if not isinstance(source, str):
        raise InputError("Pass data as a mapping with x and y, or as a pair (x, y).")
    if source in NAMED:
        files = ready_made.files_of(source)
        slow = files if source == "femnist" else ()
        return Reader(lambda: ready_made.read(source, files, options, to_label), slow)
    if source.startswith("tfds:"):
        builder = tfds.prepared(source.removeprefix("tfds:"))
        return Reader(lambda: tfds.read(builder, options), tfds.files_of(builder))
    path = Path(source)
    suffix = _suffix_of(path)
    if suffix == ".npz":
        return of_arrays(lambda: arrays.read_npz(path, options), path)
    if not suffix and (idx := arrays.idx_files(path)):
        return of_arrays(lambda: {key: arrays.read_idx(file) for key, file in idx.items()}, path)
    if place := path if suffix == ".json" else not suffix and leaf.find(path):
        return Reader(lambda: leaf.read(place, options, to_label), list(dict(leaf.files_in(place))))
    paths = [path] if suffix else folders.walk(path)
    has_images = any(media.format_of(one) for one in paths if one.parent != path)
    if suffix in (".parquet", "") and not has_images and parquet.files_in(path):
        return Reader(lambda: parquet.read(path, options, to_label), parquet.files_in(path))
    if suffix:
        return Reader(lambda: manifests.read(path, options), paths)

    def of_folder() -> Table:
        listed = None if to_label else manifests.beside(path, paths, options)
        return listed or folders.read(path, paths, options, to_label)

    return Reader(of_folder, paths)


def _suffix_of(path: Path) -> str:
    """Empty for a folder."""
    if path.is_dir():
        return ""
    if not path.exists():
        raise InputError(
            f"data.source: there is no file or folder {path}. Correct the path, or give tfds:NAME "
            f"or a ready-made set. {suggest(path.name, LISTED)}"
        )
    if media.format_of(path):
        raise InputError(f"{path} is one image. Give the folder of all, or a manifest of them.")
    if path.suffix.lower() in _PICKLES:
        raise InputError(f"{path} may be a pickle, which is never opened. Convert it to .npz.")
    return path.suffix.lower() or ".csv"


def _warn_of_ignored(dataset: Dataset, options: DataOptions) -> None:
    needs = {
        "window": ("DICOM or NIfTI files", "window" in dataset.coding),
        "spacing": ("volumes with a spacing", "spacing" in dataset.coding),
        "levels": ("folders of images", dataset.files is not None),
        "mask_threshold": ("masks", dataset.segmentation),
        "ignore": ("masks or next tokens", dataset.segmentation or "padding" in dataset.coding),
    }
    for key, (need, is_met) in needs.items():
        if getattr(options, key) not in (None, "none") and not is_met:
            warn(f"Ignored, as the data has no {need}: data.{key}.")
