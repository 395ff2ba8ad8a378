"""What `lightyear predict` is given: image files, and tables or arrays of samples."""

import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from lightyear_jax.core.errors import InputError, warn
from lightyear_jax.data.dataset import SHRINK, Rows
from lightyear_jax.data.readers import (
    array_keys,
    columns,
    features,
    folders,
    manifest,
    mask_layouts,
    media,
    sheets,
)
from lightyear_jax.data.readers.sheets import Sheet
from lightyear_jax.host import machine, tables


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
    try:
        with zipfile.ZipFile(path) as archive:
            members = {Path(member.filename).stem: member for member in archive.infolist()}
            names = array_keys.inputs_among(members) or list(members)
            if len(names) != 1:
                raise InputError(f"{path} holds {', '.join(members)}. Call the inputs x.")
            if len(members) > 1 and names != ["x"]:
                warn(f"Of the arrays in {path}, {names[0]} is labelled.")
            machine.require_ram(2 * members[names[0]].file_size, f"Loading {path}", SHRINK)
            with archive.open(members[names[0]]) as file:
                return np.lib.format.read_array(file, allow_pickle=False)
    except InputError:
        raise
    except (zipfile.BadZipFile, zlib.error, ValueError, EOFError, OSError) as error:
        raise InputError(
            f"Cannot read {path}: {error}. Save plain arrays with numpy.savez."
        ) from None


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
