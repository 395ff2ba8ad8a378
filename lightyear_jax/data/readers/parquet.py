"""Parquet files as Hugging Face keeps them: images, tokens or features, with their labels."""

import dataclasses
import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from lightyear_jax.core.errors import InputError, warn
from lightyear_jax.data import tokens
from lightyear_jax.data.dataset import ROLE_NAMES, SHRINK, Dataset, Role, Rows, natural_order
from lightyear_jax.data.options import DataOptions
from lightyear_jax.data.readers import cache, features, image_files, targets
from lightyear_jax.data.readers.image_files import Entry
from lightyear_jax.data.readers.pictures import Embedded
from lightyear_jax.data.readers.sheets import Sheet
from lightyear_jax.host import extras, machine

_MASKS = re.compile("mask|label|annotation|seg|^gt$", re.IGNORECASE)
_TOKENS = ("input_ids", "tokens")


def files_in(source: Path) -> list[Path]:
    """Down to `subset/split/0000.parquet`."""
    if source.is_file():
        return [source]
    found = (file for depth in range(3) for file in source.glob("*/" * depth + "*.parquet"))
    visible = (f for f in found if not any(p[0] == "." for p in f.relative_to(source).parts))
    return sorted(visible, key=lambda file: natural_order(file.as_posix()))


def read(source: Path, options: DataOptions) -> Dataset:
    roles = _roles(source)
    return cache.cached(roles, options.reading, lambda: _decode(roles, options, source))


def _roles(source: Path) -> dict[Path, Role]:
    """By a word in the name of each file, or of its folder. The training files come first."""
    files, roles = files_in(source), {}
    for file in files if source.is_dir() else ():
        words = re.split("[^a-z]+", f"{file.stem} {file.parent.relative_to(source).name}".lower())
        if word := next((word for word in words if word in ROLE_NAMES), None):
            roles[file] = ROLE_NAMES[word]
    roles = roles or dict.fromkeys(files, Role.TRAIN)
    subsets = sorted({str(file.parent) for file, role in roles.items() if role == Role.TRAIN})
    if len(subsets) != 1:
        raise InputError(
            f"{source} has training files in {' and '.join(subsets[:3]) or 'no folder'}. "
            "Give one subset, or one file, as data.source."
        )
    if unused := [file for file in files if file not in roles]:
        warn(f"{len(unused)} files, such as {unused[0]}, name no split, and are not used.")
    return dict(sorted(roles.items(), key=lambda item: item[1]))


def _decode(roles: dict[Path, Role], options: DataOptions, source: Path) -> Dataset:
    values, kinds, places, role = _columns(roles, source)
    pictures = [name for name, cells in values.items() if _is_picture(cells)]
    masks = [name for name in pictures if _MASKS.search(name)] if len(pictures) > 1 else []
    given = options.columns.get("label", masks)
    with_names = [name for name in values if _class_names(kinds.get(name))]
    is_named = any(name.lower() in features.LABELS for name in values)
    given = given or (with_names if len(with_names) == 1 and not is_named else ())
    labels = features.label_columns(values, options.replace(label_column=tuple(given)), source)
    if hidden := _hidden_splits(values[labels[0]], role):
        warn(f"The {hidden[0].name.lower()} split of {source} has no labels, and is not used.")
        kept = np.flatnonzero(~np.isin(role, hidden))
        values = {name: [cells[row] for row in kept] for name, cells in values.items()}
        places, role = [places[row] for row in kept], role[kept]
    sheet = Sheet(str(source), _as_text(values, kinds), places.__getitem__)
    used = features.fact_columns(sheet, options, labels)
    facts = features.facts(sheet, used, len(role), role)._asdict()
    images = [name for name in pictures if name not in (*labels, *masks)]
    if len(images) > 1:
        raise InputError(f"{source} has images in {' and '.join(images)}. Keep one such column.")
    is_masked = bool(images) and labels[0] in pictures
    found = None if is_masked else _targets(values, kinds, labels, sheet, options)
    if images:
        masks_of = values[labels[0]] if is_masked else [False] * len(role)
        entries = [
            Entry(
                _embedded(image, place), place, mask=_embedded(mask, place) if is_masked else None
            )
            for image, mask, place in zip(values[images[0]], masks_of, places, strict=True)
        ]
        return dataclasses.replace(
            image_files.decode(entries, options, str(source), found), **facts
        )
    assert found is not None
    coding: dict[str, Any]
    if name := next((name for name in _TOKENS if name in values), None):
        x = _tokens(values[name], name, source)
        coding, compromises = tokens.vocabulary_of(x), dict[str, str]()
    else:
        taken = (*labels, *used.values())
        rest = (name for name in sheet.columns if name.partition("[")[0] not in taken)
        x, coding, compromises = features.of_sheet(sheet.only(rest))
    return Dataset(x, found[0], classes=found[1], coding=coding, compromises=compromises, **facts)


def _columns(
    roles: dict[Path, Role], source: Path
) -> tuple[dict[str, list[Any]], dict[str, Any], list[str], Rows]:
    """Each column's values and Hugging Face's description of it, and each row's place and role."""
    arrow = extras.library("pyarrow", "parquet", source)
    reader = extras.library("pyarrow.parquet", "parquet", source)
    machine.require_ram(4 * sum(file.stat().st_size for file in roles), f"Reading {source}", SHRINK)
    values: dict[str, list[Any]] = {}
    kinds: dict[str, Any] = {}
    places: list[str] = []
    role: list[Role] = []
    for file in roles:
        try:
            table = reader.ParquetFile(file).read()
            about = json.loads((table.schema.metadata or {}).get(b"huggingface", "{}"))
        except (arrow.ArrowException, OSError, ValueError) as error:
            raise InputError(
                f"Cannot read {file} ({error}). Download it again; a clone needs Git LFS."
            ) from None
        own = about.get("info", {}).get("features") or {}
        if values and (set(table.column_names) != values.keys() or (own or kinds) != kinds):
            raise InputError(f"{file} has other columns or classes than {places[0]}. Match them.")
        kinds = own or kinds
        for name, cells in table.to_pydict().items():
            values.setdefault(name, []).extend(cells)
        places += [f"{file}, row {row}" for row in range(table.num_rows)]
        role += [roles[file]] * table.num_rows
    if not places:
        raise InputError(f"{source} has no rows. Add some.")
    return values, kinds, places, np.array(role, np.int8)


def _is_picture(cells: list[Any]) -> bool:
    first = next((cell for cell in cells if cell is not None), None)
    return isinstance(first, bytes) or (isinstance(first, dict) and "bytes" in first)


def _embedded(cell: Any, place: str) -> Embedded:
    content = cell["bytes"] if isinstance(cell, dict) else cell
    if not content:
        raise InputError(f"{place} holds no image's bytes. Embed them, or use a CSV manifest.")
    return Embedded(content, f"the image of {place}")


def _class_names(kind: Any) -> list[str]:
    """Those of a ClassLabel, or of a list of them."""
    kind = kind[0] if isinstance(kind, list) else kind or {}
    return list(_class_names(kind["feature"]) if "feature" in kind else kind.get("names", []))


def _hidden_splits(labels: list[Any], role: Rows) -> list[Role]:
    """Test sets of competitions hold -1, or nothing, for each label."""
    is_hidden = np.array([label is None or label == -1 for label in labels])
    return [r for r in (Role.VALIDATION, Role.TEST) if r in role and is_hidden[role == r].all()]


def _as_text(values: dict[str, list[Any]], kinds: dict[str, Any]) -> dict[str, Any]:
    """Scalars, classes by their names, and a column for each place of a vector."""
    columns = {}
    for name, cells in values.items():
        names = dict(enumerate(_class_names(kinds.get(name))))
        if not any(isinstance(cell, list | dict | bytes) for cell in cells):
            written = (names.get(cell, "") if names else cell for cell in cells)
            columns[name] = ["" if cell is None else str(cell).strip() for cell in written]
        elif name not in _TOKENS and _are_vectors(cells):
            for place, column in enumerate(zip(*cells, strict=True)):
                columns[f"{name}[{place}]"] = list(map(str, column))
    return columns


def _are_vectors(cells: list[Any]) -> bool:
    lengths = {len(cell) if isinstance(cell, list) else 0 for cell in cells}
    return len(lengths) == 1 and 0 not in lengths and isinstance(cells[0][0], int | float)


def _targets(
    values: dict[str, list[Any]],
    kinds: dict[str, Any],
    labels: list[str],
    sheet: Sheet,
    options: DataOptions,
) -> targets.Targets:
    cells, names = values[labels[0]], _class_names(kinds.get(labels[0]))
    if all(name in sheet.columns for name in labels):
        if names and len(labels) == 1 and options.task in (None, "classification"):
            _check_classes([[cell] for cell in cells], names, sheet)
            return np.array(cells, np.int32), tuple(names)
        return targets.of_sheet(features.labels_in(sheet, labels, options), options, np.inf)
    for row, cell in enumerate(cells):
        if len(labels) > 1 or not isinstance(cell, list) or None in cell:
            raise InputError(
                f"{sheet.place(row)}: {labels[0]} is no label or list of labels. "
                "Mend it, or set data.label_column."
            )
    if names:
        _check_classes(cells, names, sheet)
        return np.array([np.isin(range(len(names)), cell) for cell in cells]), tuple(names)
    if _are_vectors(cells):
        y = np.array(cells)
        return targets.of_array(y[:, 0] if y.shape[1] == 1 else y, options, sheet.origin)
    return targets.of_lists([list(map(str, cell)) for cell in cells])


def _check_classes(lists: list[list[Any]], names: list[str], sheet: Sheet) -> None:
    for row, codes in enumerate(lists):
        if not all(code in range(len(names)) for code in codes):
            raise InputError(f"{sheet.place(row)} has no known label. Give it one, or remove it.")


def _tokens(rows: list[Any], name: str, source: Path) -> Rows:
    """Shorter rows get zeros in front, so that every row ends with its own last token."""
    rows = [row if isinstance(row, list) else [None] for row in rows]
    length = max(map(len, rows))
    machine.require_ram(20 * len(rows) * length, f"Padding {name} of {source}", "Cut long rows.")
    x = np.array([[0] * (length - len(row)) + row for row in rows])
    if not (length and tokens.are_valid(x, tokens.MOST)):
        raise InputError(f"{name} of {source} must hold lists of whole numbers from 0. Mend it.")
    return x.astype(np.int32)
