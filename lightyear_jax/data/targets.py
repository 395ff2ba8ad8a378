"""What a source's labels mean: one class, several labels, or quantities to predict."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lightyear_jax.core.errors import InputError, warn
from lightyear_jax.data.dataset import MAX_CLASSES, Rows, encode
from lightyear_jax.data.labels import numbered, refuse_slips
from lightyear_jax.data.options import DataOptions
from lightyear_jax.data.table import Table, are_mostly_numbers, as_numbers

Targets = tuple[Rows, tuple[str, ...]]
"""The labels, and the names of their classes or columns."""

_MOST_GRADES = 20  # a column of more numbers than this is hardly one of classes
_LIST = "if it is a class, list all as data.classes"
_FLAGS = {
    **dict.fromkeys(["0", "0.0", "0,0", "false", "no", "n"], False),
    **dict.fromkeys(["1", "1.0", "1,0", "true", "yes", "y"], True),
}


def of_table(
    table: Table, headers: Sequence[str], options: DataOptions, rows_a_class: float = 2
) -> Targets:
    """Fractions are quantities if they take over 20 values, with under `rows_a_class` rows each."""
    first, names = table.columns[headers[0]], table.names.get(headers[0])
    if names and len(headers) == 1 and options.task != "regression":
        lists = first if isinstance(first, list) else first.reshape(len(first), -1).tolist()
        for row, codes in enumerate(lists):
            if codes is None or not all(code in range(len(names)) for code in codes):
                raise InputError(f"{table.place(row)} has no known label. Mend or remove it.")
        if isinstance(first, list):
            return np.array([np.isin(range(len(names)), codes) for codes in lists]), tuple(names)
        return first.astype(np.int32 if first.ndim == 1 else bool), tuple(names)
    if isinstance(first, np.ndarray) and first.dtype.kind != "U":
        y = np.column_stack([table.columns[header] for header in headers]) if headers[1:] else first
        return _of_numbers(y, options, table)
    if isinstance(first, np.ndarray) and not headers[1:]:
        columns = first.reshape(len(first), -1).T.tolist()
        headers = numbered(len(columns))
        table = Table(table.origin, dict(zip(headers, columns, strict=True)), table.place)
    if table.is_text(headers[0]):
        return _of_text(table, tuple(headers), options, rows_a_class)
    for row, cell in enumerate(first):
        if not isinstance(cell, list) or None in cell:
            raise InputError(f"{table.place(row)}: {headers[0]} is no list of labels. Mend it.")
    return _of_lists([list(map(str, cell)) for cell in first])


def _of_numbers(y: Rows, options: DataOptions, table: Table) -> Targets:
    """From [n] labels or [n, k] columns."""
    y, origin = y.astype(np.uint8) if y.dtype == bool else y, table.origin
    with np.errstate(over="ignore"):
        floats = y.reshape(len(y), -1).astype(np.float32)
    if not (finite := np.isfinite(floats).all(1)).all():
        raise InputError(f"{table.place(int(finite.argmin()))} has no label. Mend or remove it.")
    names = numbered(floats.shape[1])
    if options.task == "regression" or (options.task is None and _are_quantities(y, options)):
        return floats, names
    if y.ndim == 1:
        return _classes(y, table, options)
    if not np.isin(y, (0, 1)).all():
        raise InputError(
            f"{origin} has labels of shape {y.shape} that are not all 0 or 1. Give one class a "
            "row, or flags. Or set data.task: to regression for quantities, or to next_token if "
            "each is the token to predict at its position."
        )
    return _flags(y.astype(bool), names, options, origin)


def _of_text(
    table: Table, names: tuple[str, ...], options: DataOptions, rows_a_class: float
) -> Targets:
    def holds_quantities(cells: Sequence[str]) -> bool:
        is_varied = len(set(cells)) > max(_MOST_GRADES, len(cells) / rows_a_class)
        return is_varied and are_mostly_numbers(cells) and bool(np.any(as_numbers(cells) % 1 > 0))

    cells, is_open = table.text(names[0]), options.task is None and not options.classes
    if options.task == "regression" or (
        is_open and any(holds_quantities(table.text(name)) for name in names)
    ):
        return np.stack(list(map(table.numbers, names)), 1), names
    if names[1:]:
        flags = np.stack([_flag_column(table, name) for name in names], 1)
        return _flags(flags, names, options, table.origin)
    if options.task == "multilabel" or (options.task is None and _lists_labels(cells)):
        y, classes = _of_lists(_parts(cells, "[|;,]" if "|" not in "".join(cells) else "[|]"))
        rows, codes = np.nonzero(y)
        if len(rows) and not options.classes:
            refuse_slips(
                replace(table, place=lambda at: table.place(rows[at])), codes, classes, _LIST
            )
        return y, classes
    y, classes = encode(table.filled(names[0]))
    values = as_numbers(classes)
    is_count = np.isfinite(values).all() and not (np.all(np.diff(values) == 1) and values[0] <= 1)
    if is_open and len(classes) > _MOST_GRADES and (is_count or len(classes) > len(y) / 2):
        raise InputError(
            f"{names[0]} of {table.origin} has {len(classes):,} values in {len(y):,} rows, such as "
            f"{classes[0]}. Set data.task to regression if they are quantities, or to "
            "classification if each is a class."
        )
    if not options.classes:
        refuse_slips(table, y, classes, _LIST)
    return y, classes


def _of_lists(lists: Sequence[Sequence[str]]) -> Targets:
    """From the names of each row's labels."""
    codes, names = encode([name for row in lists for name in row] or [""])
    y = np.zeros((len(lists), len(names)), bool)
    rows = np.repeat(np.arange(len(lists)), list(map(len, lists)))
    y[rows, codes[: len(rows)]] = True
    return y, names


def _lists_labels(cells: Sequence[str]) -> bool:
    """Whether cells such as `Edema|Mass` combine names that also occur in other ways."""
    kinds = _parts(list(set(cells)), "[|]")
    uses = Counter(name for names in kinds for name in set(names))
    return any(len(names) > 1 and max(map(uses.__getitem__, names)) > 1 for names in kinds)


def _parts(cells: Sequence[str], separator: str) -> list[list[str]]:
    return [
        [name for part in re.split(separator, cell) if (name := part.strip(" []'\""))]
        for cell in cells
    ]


def _are_quantities(y: Rows, options: DataOptions) -> bool:
    """A few fractions among whole numbers are a fault, and rows that sum to 1 are soft labels."""
    is_soft = y.ndim == 2 and y.min() >= 0 and np.allclose(y.sum(1), 1, atol=0.01)
    is_varied = len(np.unique(y)) > min(_MOST_GRADES, len(y) / 2)
    is_listed = y.ndim == 1 and options.classes
    return bool(np.mean(y != np.floor(y)) > 0.25 and is_varied and not is_soft and not is_listed)


def _flag_column(table: Table, name: str) -> Rows:
    cells = [cell.lower() for cell in table.filled(name)]
    if others := set(cells) - _FLAGS.keys():
        row = min(map(cells.index, others))
        raise InputError(
            f"{table.place(row)}: {name} is {table.text(name)[row]!r}. With several label "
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


def _classes(y: Rows, table: Table, options: DataOptions) -> Targets:
    if (wrong := (y < 0) | (y >= MAX_CLASSES) | (y != np.floor(y))).any():
        raise InputError(
            f"{table.place(int(wrong.argmax()))} has the label {y[wrong.argmax()]}. "
            f"Give whole numbers from 0 to {MAX_CLASSES - 1:,}, or text; or, for quantities, "
            "set data.task = regression."
        )
    y = y.astype(np.int32)
    absent, last = np.flatnonzero(np.bincount(y) == 0).tolist(), int(y.max())
    first, origin = int(absent == [0]), table.origin
    if absent and not options.classes:
        warn(
            f"The labels of {origin} start at 1, so logit k stands for the label k + 1."
            if first
            else f"No image of {origin} has the label {absent[0]}, yet the model gets a logit for "
            f"each of 0 to {last}. To choose the classes, list them as data.classes; "
            "for quantities, set data.task = regression."
        )
    return y - first, tuple(map(str, range(first, last + 1)))
