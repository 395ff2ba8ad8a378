"""What `lightyear predict` is given: image files, and tables or arrays of samples."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from lightyear_jax.core.errors import InputError, warn
from lightyear_jax.data.dataset import Rows
from lightyear_jax.data.readers import (
    array_keys,
    arrays,
    columns,
    features,
    folders,
    manifest,
    mask_layouts,
    media,
    sheets,
)
from lightyear_jax.data.readers.sheets import Sheet
from lightyear_jax.host import tables


def image_files(given: Iterable[Path], out: Path | None) -> list[Path]:
    """The files, those under the folders, and those that manifests list; but no masks."""
    found = (file for path in given for file in _files_of(path, out))
    return list(dict.fromkeys(found))


def feature_rows(path: Path, coding: features.Coding) -> tuple[Rows, list[int]]:
    """A CSV file's features, coded as the training data's were, and each one's line."""
    wanted = set(map(columns.bare, coding))
    table = tables.under_header(path, lambda cells: not wanted.isdisjoint(map(columns.bare, cells)))
    if table is None:
        raise InputError(f"{path} has no header row with {', '.join(coding)}. Give those columns.")
    sheet = Sheet.of(path, table)
    own = {sheets.named(name, sheet.columns, path, "predict"): one for name, one in coding.items()}
    return features.coded(sheet, own), [line for line, _ in table[1:]]


def array_rows(path: Path) -> Rows:
    """The only array of an `.npz`, or its only inputs; of several splits, the test set's."""
    with arrays.opened(path) as archive:
        names = array_keys.inputs_among(archive.members) or list(archive.members)
        if len(names) != 1:
            raise InputError(f"{path} holds {', '.join(archive.members)}. Call the inputs x.")
        if len(archive.members) > 1 and names != ["x"]:
            warn(f"Of the arrays in {path}, {names[0]} is labelled.")
        archive.require_ram(names)
        return archive.read(names[0])


def _files_of(path: Path, out: Path | None) -> Iterator[Path]:
    if path.is_dir():
        files = folders.images_under(path)
        if out and out.resolve() != path.resolve():
            files = [file for file in files if not file.resolve().is_relative_to(out.resolve())]
        yield from _without_masks(path, files)
    elif path.suffix.lower() in (".csv", ".tsv", ".txt"):
        yield from manifest.listed_files(path)
    elif media.suffix_of(path) in media.SUFFIXES or media.is_scan(path):
        yield path
    else:
        raise InputError(
            f"{path} is no image ({', '.join(media.SUFFIXES)}). Give images, folders of them, "
            "or a CSV file with a path column. An .npz serves all tasks but segmentation."
        )


def _without_masks(root: Path, files: Sequence[Path]) -> list[Path]:
    if masks := mask_layouts.masks_among(root, files):
        warn(f"{len(masks)} files, such as {min(masks)}, are taken for masks, and left out.")
    return [file for file in files if file not in masks]
