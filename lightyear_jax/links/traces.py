"""Clients' speeds and rates, from a table with a row for each."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from lightyear_jax.core.errors import InputError
from lightyear_jax.data.dataset import Rows
from lightyear_jax.data.table import as_numbers, bare, unit_of
from lightyear_jax.host import tables

# Of a header or a unit, without its case and punctuation. Any other may be in another unit.
_SPELLINGS = {
    "samples_per_second": "(speed)?((samples|images)(per)?(s|sec|second))?",
    "megabits": "(rate|bandwidth)?((megabits?|mbits?)(per)?(s|sec|second)?|mbp?s)|rate",
}
_CLIENT = "(client|device|site)(id|name)?|id"


def read(path: Path, key: str, clients: int, sites: Sequence[str]) -> Rows:
    """[clients] numbers from the column `key`."""

    def is_wanted(text: str) -> bool:
        is_in_bytes = re.search("MB(ps|/s)", text) is not None
        return bool(bare(text) and re.fullmatch(_SPELLINGS[key], bare(text)) and not is_in_bytes)

    if not (lines := tables.under_header(path, lambda row: any(map(is_wanted, row)))):
        raise InputError(f"{path} has no column {key}. Head one so, with numbers in that unit.")
    (_, header), *rows = lines
    for line, row in rows:
        if any(row[len(header) :]):
            raise InputError(f"{path}, row {line} has more cells than the header. Write 1.5 so.")
    columns = [
        (name, [row[at] if at < len(row) else "" for _, row in rows])
        for at, name in enumerate(header)
    ]
    (name, cells), *others = (column for column in columns if is_wanted(column[0]))
    if others:
        raise InputError(f"{path} has both {name} and {others[0][0]}. Keep one.")
    if (unit := unit_of(cells)) and not is_wanted(unit):
        raise InputError(f"{path} gives {name} in {unit}. Write plain numbers of {key}.")
    values = as_numbers(cells)
    for at in np.flatnonzero(~(np.isfinite(values) & (values > 0))):
        raise InputError(
            f"{path}, row {rows[at][0]}: {name} is {cells[at]!r}. Give a number above 0, written "
            "as in 1234.5."
        )
    if len(rows) != clients:
        raise InputError(
            f"{path} has {len(rows):,} rows under its header, and there are {clients:,} clients. "
            "Give a row for each, or match data.clients to it."
        )
    names = next((cells for name, cells in columns if re.fullmatch(_CLIENT, bare(name))), None)
    return values if names is None else values[_order(path, names, sites)]


def _order(path: Path, names: list[str], sites: Sequence[str]) -> Rows:
    """Each client's row. Names of devices, which mean nothing here, leave the rows in order."""
    rows, ids = np.arange(len(names)), as_numbers(names)
    if sorted(names) == sorted(sites):
        place = dict(zip(names, rows, strict=True))
        return np.array([place[site] for site in sites])
    if any(np.array_equal(np.sort(ids), rows + first) for first in (0, 1)):
        return np.argsort(ids)
    if len(set(names)) == len(names) and not set(names) & set(sites) and not ids.max() <= len(ids):
        return rows
    raise InputError(
        f"{path} does not name each client once. Give the ids from 0 to {len(names) - 1}, or the "
        "sites' names, or remove that column to take the rows in order."
    )
