"""A table with a row of features a sample, as a CSV file or the columns of Parquet files."""

import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lightyear_jax.core.errors import InputError, warn
from lightyear_jax.data.dataset import SHRINK, Dataset, Role, Rows, encode
from lightyear_jax.data.options import DataOptions
from lightyear_jax.data.readers import cache, columns, media, sheets, targets
from lightyear_jax.data.readers.sheets import Sheet
from lightyear_jax.host import machine, tables

LABELS = ("label", "labels", "class", "target", "y", "outcome", "diagnosis")
Coding = Mapping[str, Sequence[str] | None]
"""Each feature's header, with its categories unless it holds numbers."""

_MOST_CATEGORIES = 20
_IDENTIFIER = re.compile(r"(?i:|index|row|unnamed.*|(.*[ _.-])?id|__.*__)|.*[a-z]I[Dd]")


class Facts(NamedTuple):
    """What a table says of its rows beside their labels, in the fields of a `Dataset`."""

    role: Rows
    site: Rows | None
    sites: tuple[str, ...]
    patient: Rows | None


def read_csv(path: Path, options: DataOptions) -> Dataset:
    def decode() -> Dataset:
        machine.require_ram(30 * path.stat().st_size, f"Parsing {path}", SHRINK)
        wanted = set(map(columns.bare, options.columns.get("label", LABELS)))
        table = tables.under_header(
            path, lambda cells: len(cells) > 1 and not wanted.isdisjoint(map(columns.bare, cells))
        )
        if table is None:
            raise InputError(
                f"{path} has no header row with a path column and a label or mask column, or with "
                f"features and a {options.columns.get('label', LABELS)[0]} column. Name them so, "
                "or set data.label_column; site, patient and split are optional."
            )
        sheet = Sheet.of(path, table)
        labels = label_columns(sheet.columns, options, path)
        y, classes = targets.of_sheet(labels_in(sheet, labels, options), options, np.inf)
        used = fact_columns(sheet, options, labels)
        x, coding, compromises = of_sheet(
            sheet.only(n for n in sheet.columns if n not in [*labels, *used.values()])
        )
        known = facts(sheet, used, len(y))._asdict()
        return Dataset(x, y, classes=classes, coding=coding, compromises=compromises, **known)

    return cache.cached([path], options.reading, decode)


def label_columns(headers: Collection[str], options: DataOptions, origin: object) -> list[str]:
    if given := options.columns.get("label"):
        return [sheets.named(name, headers, origin, "data.label_column") for name in given]
    found = [header for header in headers if columns.bare(header) in LABELS]
    found = [header for header in found if columns.bare(header) != "y"] or found  # x, y, z, label
    if len(found) != 1:
        raise InputError(
            f"Cannot tell the label of {origin} among {', '.join((found or list(headers))[:20])}. "
            "Set data.label_column."
        )
    return found


def labels_in(sheet: Sheet, names: Sequence[str], options: DataOptions) -> Sheet:
    """An empty cell is a fault, unless it lists no labels."""
    if options.task != "multilabel" and not targets.lists_labels(sheet.columns[names[0]]):
        sheet.filled(names[0])
    return sheet.only(names)


def fact_columns(sheet: Sheet, options: DataOptions, labels: Collection[str]) -> dict[str, str]:
    """The headers of the site, the patient and the split, where there are such."""
    found = {
        fact: sheets.named(names[0], sheet.columns, sheet.origin, f"data.{fact}_column")
        for fact, names in options.columns.items()
        if fact != "label"
    }
    for header, cells in sheet.columns.items():
        fact = columns.fact_of(header)
        is_fold = columns.bare(header) != "split" and not columns.are_splits(cells)
        if fact and header not in (*labels, *found.values()) and not (fact == "split" and is_fold):
            found.setdefault(fact, header)
    return found


def facts(sheet: Sheet, used: Mapping[str, str], rows: int, role: Rows | None = None) -> Facts:
    """`role` holds, unless the table has a column of splits."""
    if "split" in used:
        cells = enumerate(sheet.filled(used["split"]))
        role = np.array([columns.role_of(cell, sheet.place(row)) for row, cell in cells], np.int8)
    role = np.full(rows, Role.TRAIN, np.int8) if role is None else role
    site, sites = encode(sheet.filled(used["site"])) if "site" in used else (None, ())
    patient = encode(sheet.filled(used["patient"]))[0] if "patient" in used else None
    if patient is not None:
        _, first = np.unique(patient, return_index=True)
        if (moved := role != role[first][patient]).any():
            raise InputError(
                f"{sheet.place(int(moved.argmax()))}: the patient has another split at "
                f"{sheet.place(first[patient[moved.argmax()]])}. Keep each patient in one split."
            )
    return Facts(role, site, sites, patient)


def of_sheet(sheet: Sheet) -> tuple[Rows, dict[str, Coding], dict[str, str]]:
    """[rows, 1, 1, features], their coding, and the compromises. A category becomes flags."""
    compromises = {}
    coding: dict[str, Sequence[str] | None] = {}
    for header, cells in sheet.columns.items():
        if media.suffix_of(Path(cells[0])) in media.SUFFIXES:
            raise InputError(f"{header} of {sheet.origin} lists images. Call that column path.")
        if _IDENTIFIER.fullmatch(header) or columns.fact_of(header) or not any(cells):
            continue
        if sheets.are_mostly_numbers(cells):
            coding[header] = None
        elif len({cell.casefold() for cell in cells}) <= _MOST_CATEGORIES:
            coding[header] = sorted({cell.casefold() for cell in sheet.filled(header)})
        else:
            compromises[f"The column {header} is left out for its many kinds of text"] = (
                "Remove it."
            )
    if not coding:
        raise InputError(f"{sheet.origin} has no column of numbers or categories. Add features.")
    if unused := [header or "a nameless one" for header in sheet.columns if header not in coding]:
        warn(
            f"Columns of {sheet.origin} that are no features, being identifiers, empty, or text of "
            f"over {_MOST_CATEGORIES} kinds: {', '.join(unused)}."
        )
    return coded(sheet, coding), {"columns": coding}, compromises


def coded(sheet: Sheet, coding: Coding) -> Rows:
    def block(header: str, categories: Sequence[str] | None) -> Rows:
        if categories is None:
            return sheet.numbers(header)[:, None]
        cells = np.array([cell.casefold() for cell in sheet.filled(header)])
        flags = cells[:, None] == np.array(categories)
        if not (known := flags.any(1)).all():
            row = int(known.argmin())
            raise InputError(
                f"{sheet.place(row)}: {header} is {sheet.columns[header][row]!r}, which the "
                f"training data lacks. Write one of: {', '.join(categories)}."
            )
        return np.asarray(flags)

    blocks = [block(header, categories) for header, categories in coding.items()]
    return np.concatenate(blocks, axis=1, dtype=np.float32)[:, None, None]
