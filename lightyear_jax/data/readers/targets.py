"""What a source's labels mean: one class, several labels, or quantities to predict."""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from lightyear_jax.core.errors import InputError, warn
from lightyear_jax.data.dataset import MAX_CLASSES, Rows, encode
from lightyear_jax.data.options import DataOptions
from lightyear_jax.data.readers import sheets
from lightyear_jax.data.readers.sheets import Sheet

Targets = tuple[Rows, tuple[str, ...]]
"""The labels, and the names of their classes or columns."""

_MOST_GRADES = 20  # a column of more numbers than this is hardly one of classes
_FLAGS = {
    **dict.fromkeys(["0", "0.0", "0,0", "false", "no", "n"], False),
    **dict.fromkeys(["1", "1.0", "1,0", "true", "yes", "y"], True),
}


def of_array(y: Rows, options: DataOptions, origin: str) -> Targets:
    """From [n] labels or [n, k] columns, of numbers or of text."""
    if y.dtype.kind == "U":
        table = y.reshape(len(y), -1).T.tolist()
        columns = dict(zip(_numbered(y), table, strict=True))
        return of_sheet(Sheet(origin, columns, lambda row: f"Row {row} of {origin}"), options)
    if options.task == "regression" or (options.task is None and _are_quantities(y, options)):
        with np.errstate(over="ignore"):
            return _finite(y.reshape(len(y), -1).astype(np.float32), origin), _numbered(y)
    if y.ndim == 1:
        return _classes(y, origin, options)
    if not np.isin(y, (0, 1)).all():
        raise InputError(
            f"{origin} has labels of shape {y.shape} that are not all 0 or 1. Give one class a "
            "row, or flags; or, for quantities, set data.task = regression."
        )
    return _flags(y.astype(bool), _numbered(y), options, origin)


def of_sheet(sheet: Sheet, options: DataOptions, rows_a_class: float = 2) -> Targets:
    """From a table's label columns.

    Fractions are quantities if they take over 20 values, with under `rows_a_class` rows each.
    """
    names = tuple(sheet.columns)
    cells, *others = sheet.columns.values()
    if options.task == "regression" or (
        options.task is None and _holds_quantities(sheet, options, rows_a_class)
    ):
        return np.stack(list(map(sheet.numbers, names)), 1), names
    if others:
        flags = np.stack([_flag_column(sheet, name) for name in names], 1)
        return _flags(flags, names, options, sheet.origin)
    if options.task == "multilabel" or (options.task is None and lists_labels(cells)):
        return of_lists(_parts(cells, "[|;,]" if "|" not in "".join(cells) else "[|]"))
    y, classes = encode(cells)
    values = sheets.as_numbers(classes)
    is_count = np.isfinite(values).all() and not (np.all(np.diff(values) == 1) and values[0] <= 1)
    if is_count and options.task is None and _MOST_GRADES < len(classes) <= len(y) / 2:
        warn(
            f"Each of the {len(classes):,} numbers in {names[0]} of {sheet.origin} is a class. "
            "Set data.task to regression if they are quantities, or else to classification."
        )
    return y, classes


def of_lists(lists: Sequence[Sequence[str]]) -> Targets:
    """From the names of each row's labels."""
    codes, names = encode([name for row in lists for name in row] or [""])
    y = np.zeros((len(lists), len(names)), bool)
    rows = np.repeat(np.arange(len(lists)), list(map(len, lists)))
    y[rows, codes[: len(rows)]] = True
    return y, names


def lists_labels(cells: Sequence[str]) -> bool:
    """Whether cells such as `Edema|Mass` combine names that also occur in other ways."""
    kinds = _parts(list(set(cells)), "[|]")
    uses = Counter(name for names in kinds for name in set(names))
    return any(len(names) > 1 and max(map(uses.__getitem__, names)) > 1 for names in kinds)


def _parts(cells: Sequence[str], separator: str) -> list[list[str]]:
    return [
        [name for part in re.split(separator, cell) if (name := part.strip(" []'\""))]
        for cell in cells
    ]


def _numbered(y: Rows) -> tuple[str, ...]:
    return ("target",) if y.ndim == 1 else tuple(map(str, range(y.shape[1])))


def _are_quantities(y: Rows, options: DataOptions) -> bool:
    """A few fractions among whole numbers are a fault, and rows that sum to 1 are soft labels."""
    is_soft = y.ndim == 2 and y.min() >= 0 and np.allclose(y.sum(1), 1, atol=0.01)
    is_varied = len(np.unique(y)) > min(_MOST_GRADES, len(y) / 2)
    is_listed = y.ndim == 1 and options.classes
    return bool(np.mean(y != np.floor(y)) > 0.25 and is_varied and not is_soft and not is_listed)


def _holds_quantities(sheet: Sheet, options: DataOptions, rows_a_class: float) -> bool:
    def is_one(cells: Sequence[str]) -> bool:
        if len(set(cells)) <= max(_MOST_GRADES, len(cells) / rows_a_class):
            return False
        return sheets.are_mostly_numbers(cells) and bool(np.any(sheets.as_numbers(cells) % 1 > 0))

    return not options.classes and any(map(is_one, sheet.columns.values()))


def _finite(y: Rows, origin: str) -> Rows:
    if not (finite := np.isfinite(y).all(1)).all():
        raise InputError(f"Row {finite.argmin()} of {origin} has a huge target. Mend or remove it.")
    return y


def _flag_column(sheet: Sheet, name: str) -> Rows:
    cells = [cell.lower() for cell in sheet.filled(name)]
    if others := set(cells) - _FLAGS.keys():
        row = min(map(cells.index, others))
        raise InputError(
            f"{sheet.place(row)}: {name} is {sheet.columns[name][row]!r}. With several label "
            "columns, write 0 or 1 in each; or, for quantities, set data.task = regression."
        )
    return np.array([_FLAGS[cell] for cell in cells])


def _flags(y: Rows, names: tuple[str, ...], options: DataOptions, origin: str) -> Targets:
    is_one_hot = np.all(y.sum(1) == 1)
    if is_one_hot and options.task == "classification":
        return y.argmax(1).astype(np.int32), names
    if is_one_hot and options.task is None:
        raise InputError(
            f"The labels of {origin} are one-hot. Set data.task = classification if a sample has "
            "just one class, or else to multilabel."
        )
    return y, names


def _classes(y: Rows, origin: str, options: DataOptions) -> Targets:
    if (wrong := (y < 0) | (y >= MAX_CLASSES) | (y != np.floor(y))).any():
        raise InputError(
            f"Row {wrong.argmax()} of {origin} has the label {y[wrong.argmax()]}. "
            f"Give whole numbers from 0 to {MAX_CLASSES - 1:,}, or text; or, for quantities, "
            "set data.task = regression."
        )
    y = y.astype(np.int32)
    absent, last = np.flatnonzero(np.bincount(y) == 0).tolist(), int(y.max())
    first = int(absent == [0])
    if absent and not options.classes:
        warn(
            f"The labels of {origin} start at 1, so logit k stands for the label k + 1."
            if first
            else f"No image of {origin} has the label {absent[0]}, yet the model gets a logit for "
            f"each of 0 to {last}. To choose the classes, list them as data.classes; "
            "for quantities, set data.task = regression."
        )
    return y - first, tuple(map(str, range(first, last + 1)))
