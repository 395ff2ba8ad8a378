"""Parquet files as Hugging Face keeps them: images, tokens or features, with their labels."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from lightyear_jax.core.errors import InputError, warn
from lightyear_jax.data import tokens, vocabulary
from lightyear_jax.data.dataset import SHRINK, SUBSET_NAMES, Rows, Subset, natural_order
from lightyear_jax.data.formats.media import Media
from lightyear_jax.data.formats.pictures import Embedded
from lightyear_jax.data.options import DataOptions
from lightyear_jax.data.table import Table, bare
from lightyear_jax.host import extras, machine

_TOKENS = ("input_ids", "tokens")


def files_in(source: Path) -> list[Path]:
    """Down to `subset/split/0000.parquet`."""
    if source.is_file():
        return [source]
    found = (file for depth in range(3) for file in source.glob("*/" * depth + "*.parquet"))
    visible = (f for f in found if not any(p[0] == "." for p in f.relative_to(source).parts))
    return sorted(visible, key=lambda file: natural_order(file.as_posix()))


def read(source: Path, options: DataOptions, to_label: bool = False) -> Table:
    files = dict.fromkeys(files_in(source)) if to_label else _subsets(source)
    machine.require_ram(4 * sum(file.stat().st_size for file in files), f"Reading {source}", SHRINK)
    given = set(map(bare, options.listed("label_column")))
    values: dict[str, list[Any]] = {}
    names: dict[str, list[str]] = {}
    places, splits = list[str](), list[str]()
    for file, subset in files.items():
        own, classes = _load(file)
        labels = [h for h in own if (bare(h) in given if given else vocabulary.named(h) == "label")]
        if subset and any(all(cell in (None, -1) for cell in own[h]) for h in labels or classes):
            warn(f"The {subset.name.lower()} split in {file} has no labels, and is not used.")
            continue
        if values and (own.keys() != values.keys() or (classes or names) != names):
            raise InputError(f"{file} has other columns or classes than {places[0]}. Match them.")
        names, count = classes or names, len(next(iter(own.values()), ()))
        for header, cells in own.items():
            values.setdefault(header, []).extend(cells)
        places += [f"{file}, row {row}" for row in range(count)]
        splits += [(subset or Subset.TRAIN).name.lower()] * count
    if not places:
        raise InputError(f"{source} has no rows. Add some.")
    if len(names) == 1 and not given and "label" not in map(vocabulary.named, values):
        values["label"], names = values.pop(min(names)), {"label": names[min(names)]}
    columns: dict[str, Any] = {}
    text = next((values[header] for header in _TOKENS if header in values), None)
    for header, cells in values.items():
        is_label = bare(header) in given if given else vocabulary.named(header) == "label"
        if is_label and text and header not in names and _are_as_long(cells, text):
            columns[header] = _in_front(cells, -1)
        else:
            columns |= _typed(header, cells, header in names, is_label, places)
    if len(set(splits)) > 1 and "split" not in columns:
        columns["split"] = splits
    coding = next((tokens.vocabulary_of(columns[h]) for h in _TOKENS if h in columns), {})
    return Table(str(source), columns, places.__getitem__, names, coding=coding)


def _subsets(source: Path) -> dict[Path, Subset | None]:
    """By a word in the name of each file, or of its folder. The training files come first."""
    files, found = files_in(source), dict[Path, Subset | None]()
    for file in files if source.is_dir() else ():
        words = re.split("[^a-z]+", f"{file.stem} {file.parent.relative_to(source).name}".lower())
        if word := next((word for word in words if word in SUBSET_NAMES), None):
            found[file] = SUBSET_NAMES[word]
    found = found or dict.fromkeys(files, Subset.TRAIN)
    folders = sorted({str(file.parent) for file, one in found.items() if one == Subset.TRAIN})
    if len(folders) != 1:
        raise InputError(
            f"{source} has training files in {' and '.join(folders[:3]) or 'no folder'}. "
            "Give one subset, or one file, as data.source."
        )
    for file in sorted(set(files) - found.keys()):
        if not re.search("unsupervised|unlabell?ed", str(file.relative_to(source))):
            raise InputError(
                f"{file} names no split. Put train, val or test in its name, or move it."
            )
    return dict(sorted(found.items(), key=lambda item: item[1] or 0))


def _load(file: Path) -> tuple[dict[str, list[Any]], dict[str, list[str]]]:
    """Each column's cells, and the names of its classes where Hugging Face stored them."""
    arrow = extras.library("pyarrow", "parquet", file)
    try:
        table = extras.library("pyarrow.parquet", "parquet", file).ParquetFile(file).read()
        about = json.loads((table.schema.metadata or {}).get(b"huggingface", "{}"))
    except (arrow.ArrowException, OSError, ValueError) as error:
        raise InputError(
            f"Cannot read {file} ({error}). Download it again; a clone needs Git LFS."
        ) from None
    kinds = about.get("info", {}).get("features") or {}
    names = {header: _class_names(kinds.get(header)) for header in table.column_names}
    return table.to_pydict(), {header: own for header, own in names.items() if own}


def _class_names(kind: Any) -> list[str]:
    """Those of a ClassLabel, or of a list of them."""
    kind = kind[0] if isinstance(kind, list) else kind or {}
    return list(_class_names(kind["feature"]) if "feature" in kind else kind.get("names", []))


def _typed(
    header: str, cells: list[Any], has_names: bool, is_label: bool, places: list[str]
) -> dict[str, Any]:
    """Images, tokens, codes, lists of labels or text; and a column for each place of a vector."""
    first = next((cell for cell in cells if cell is not None), None)
    if isinstance(first, bytes) or (isinstance(first, dict) and "bytes" in first):
        contents = (cell["bytes"] if isinstance(cell, dict) else cell for cell in cells)
        pairs = zip(contents, places, strict=True)
        return {
            header: [
                Media.of(Embedded(raw, f"{at}, {header}")) if raw else None for raw, at in pairs
            ]
        }
    if header in _TOKENS:
        return {header: _tokens(cells, f"{header} of {places[0]}")}
    if not isinstance(first, list):
        if has_names:
            return {header: np.array([-1 if cell is None else cell for cell in cells])}
        return {header: ["" if cell is None else str(cell).strip() for cell in cells]}
    lengths = {len(cell) if isinstance(cell, list) else 0 for cell in cells}
    is_vector = not has_names and len(lengths) == 1 and first and isinstance(first[0], int | float)
    if is_label:
        vectors = np.array(cells, float) if is_vector else None
        return {header: cells if vectors is None else vectors[:, 0] if lengths == {1} else vectors}
    if not is_vector:
        return {header: list(map(str, cells))}
    each = enumerate(zip(*cells, strict=True))
    return {f"{header}[{at}]": list(map(str, column)) for at, column in each}


def _tokens(rows: list[Any], origin: str) -> Rows:
    """Shorter rows get zeros in front, so that every row ends with its own last token."""
    rows = [row if isinstance(row, list) else [None] for row in rows]
    length = max(map(len, rows))
    machine.require_ram(20 * len(rows) * length, f"Padding {origin}", "Cut long rows.")
    x = _in_front(rows, 0)
    if not (length and tokens.are_valid(x, tokens.MOST)):
        raise InputError(f"{origin} must hold lists of whole numbers from 0. Mend it.")
    return x.astype(np.int32)


def _are_as_long(cells: list[Any], rows: list[Any]) -> bool:
    """Whether there is a label for each token."""
    pairs = zip(cells, rows, strict=True)
    return all(isinstance(a, list) and isinstance(b, list) and len(a) == len(b) for a, b in pairs)


def _in_front(rows: list[list[Any]], filler: int) -> Rows:
    length = max(map(len, rows))
    return np.array([[filler] * (length - len(row)) + row for row in rows])
