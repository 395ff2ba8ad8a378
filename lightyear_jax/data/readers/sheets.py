"""A table's columns as text: which is the label, the site or a number."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lightyear_jax.core.errors import InputError, suggest
from lightyear_jax.data.dataset import Rows
from lightyear_jax.data.readers.columns import bare
from lightyear_jax.host.tables import Table

_BLANKS = {"", "na", "n/a", "#n/a", "nan", "null", "-", "?"}
_SPREADSHEET_ERROR = re.compile(r"#[A-Z/0]+[!?]")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.IGNORECASE)
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")


@dataclass(frozen=True)
class Sheet:
    """`place` says where a row stands, for errors."""

    origin: str
    columns: Mapping[str, Sequence[str]]
    place: Callable[[int], str]

    @classmethod
    def of(cls, path: Path, table: Table) -> "Sheet":
        (_, header), *rows = table
        if not rows:
            raise InputError(f"{path} has a header and nothing else. Add a row for each sample.")
        for line, cells in rows:
            check_width(f"{path}, row {line}", cells, header)
        columns: dict[str, Sequence[str]] = {}
        for at, name in enumerate(header):
            if name in columns and name:
                raise InputError(f"{path} has two columns called {name}. Keep one.")
            if any(cells := [cells[at] if at < len(cells) else "" for _, cells in rows]) or name:
                columns[name] = cells
        return cls(str(path), columns, lambda row: f"{path}, row {rows[row][0]}")

    def only(self, names: Iterable[str]) -> "Sheet":
        return Sheet(self.origin, {name: self.columns[name] for name in names}, self.place)

    def filled(self, name: str) -> Sequence[str]:
        cells = self.columns[name]
        distinct = set(cells)
        if blanks := set(filter(is_blank, distinct)) - ({"-"} if "+" in distinct else set()):
            row = min(map(cells.index, blanks))
            raise InputError(
                f"{self.place(row)}: {name} is empty ({cells[row]!r}). "
                "Fill it, or remove the row or the column."
            )
        return cells

    def numbers(self, name: str) -> Rows:
        cells = self.filled(name)
        with np.errstate(over="ignore"):
            values = as_numbers(cells).astype(np.float32)
        if not (finite := np.isfinite(values)).all():
            row = int(finite.argmin())
            raise InputError(
                f"{self.place(row)}: {name} is {cells[row]!r}, which is no plain number. "
                "Write it as in 1234.5, without units or separators of thousands."
            )
        return values


def check_width(place: str, cells: Sequence[str], header: Sequence[str]) -> None:
    if any(cells[len(header) :]):
        raise InputError(
            f"{place} has {len(cells)} cells under {len(header)} headers. "
            "Put quotes around a cell that holds the delimiter."
        )


def named(name: str, headers: Iterable[str], origin: object, key: str) -> str:
    """The header that `name` spells, whatever its case and punctuation."""
    headers = list(headers)
    for header in (*filter(name.__eq__, headers), *headers):
        if bare(header) == bare(name):
            return header
    raise InputError(f"{key}: {origin} has no column {name}. {suggest(name, headers)}")


def is_blank(cell: str) -> bool:
    return cell.lower() in _BLANKS or bool(_SPREADSHEET_ERROR.fullmatch(cell))


def as_numbers(cells: Sequence[str]) -> Rows:
    """NaN for what is no number. Commas are decimal where the column shows that they must be."""
    plain = {cell: _plain(cell) for cell in set(cells)}
    with_comma = [text for text in plain.values() if "," in text]
    if not (all(map(_GROUPED.fullmatch, with_comma)) or any("." in t for t in plain.values())):
        plain = {cell: text.replace(",", ".") for cell, text in plain.items()}
    values = {c: float(text) if _NUMBER.fullmatch(text) else np.nan for c, text in plain.items()}
    return np.array([values[cell] for cell in cells])


def are_mostly_numbers(cells: Sequence[str]) -> bool:
    written = [_plain(cell).replace(",", "") for cell in cells if not is_blank(cell)]
    return 2 * sum(bool(_NUMBER.fullmatch(text)) for text in written) > len(written)


def _plain(cell: str) -> str:
    return unicodedata.normalize("NFKC", cell).replace("−", "-").strip()
