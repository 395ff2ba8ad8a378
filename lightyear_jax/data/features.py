"""A table's columns as a row of numbers. A category becomes a flag for each of its kinds."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lightyear_jax.core.errors import InputError
from lightyear_jax.data.dataset import Rows
from lightyear_jax.data.labels import refuse_slips
from lightyear_jax.data.pixels import require_room
from lightyear_jax.data.table import Table, are_mostly_numbers, unit_of


def coding_of(table: Table, headers: Sequence[str], are_given: bool) -> dict[str, Any]:
    """`columns` has each one's categories, or None for numbers; `units` those that numbers have."""

    def categories(header: str) -> list[str] | None:
        cells = table.filled(header)
        if are_mostly_numbers(cells):
            return None
        kinds, codes = np.unique([cell.casefold() for cell in cells], return_inverse=True)
        if not are_given:  # real categories are often rare, and alike
            refuse_slips(table, codes, kinds.tolist(), "if it is meant, set data.features", most=1)
        return list(kinds.tolist())

    units = {header: unit for header in headers if (unit := unit_of(table.text(header)))}
    return {"columns": {header: categories(header) for header in headers}, "units": units}


def coded(table: Table, coding: Mapping[str, Any]) -> Rows:
    """[rows, 1, 1, features]."""

    def block(name: str, categories: Sequence[str] | None) -> Rows:
        header = table.header(name, "The run's features")
        cells = table.filled(header)
        if categories is None:
            if (unit := unit_of(cells)) not in ("", coding.get("units", {}).get(name)):
                raise InputError(
                    f"{header} of {table.origin} is in {unit}, and the training data was not. "
                    "Write it as it was there."
                )
            return table.numbers(header)[:, None]
        flags = np.array([cell.casefold() for cell in cells])[:, None] == np.array(categories)
        if not (known := flags.any(1)).all():
            row = int(known.argmin())
            raise InputError(
                f"{table.place(row)}: {header} is {cells[row]!r}, which the training data lacks. "
                f"Write one of: {', '.join(categories[:50])}."
            )
        return np.asarray(flags)

    width = sum(len(categories or [None]) for categories in coding["columns"].values())
    require_room(len(table), (width,), 4)
    blocks = [block(*column) for column in coding["columns"].items()]
    return np.concatenate(blocks, axis=1, dtype=np.float32)[:, None, None]
