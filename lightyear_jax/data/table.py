"""Named columns of samples, as every reader gives them, and the numbers that people type."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lightyear_jax.core.errors import InputError, suggest
from lightyear_jax.data.dataset import Rows

_BLANK = re.compile(r"(?i:|na|n/a|#n/a|nan|null|-|\?)|#[A-Z/0]+[!?]")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.IGNORECASE)
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
_WITH_UNIT = re.compile(r"([$€£]?) ?([+-]?[\d.,]+) ?(|[%‰°$€£]\w?|[^\W\d_]+(?:/\S+|[23])?)$")


@dataclass(frozen=True)
class Table:
    """A row a sample.

    Attributes:
      columns: lists of text, of `Media` or of lists; or arrays. A cell is None where the source
        has no place for it, as for the patient of a PNG file among DICOM files.
      place: where a row stands, for errors.
      names: for a column of codes, the name of each code.
      tags: the columns that come from DICOM files, which count only for want of others.
      coding: what the source says of its own values, such as a `vocabulary`.
      lines: each row's line, in a file of text.
    """

    origin: str
    columns: Mapping[str, Any]
    place: Callable[[int], str]
    names: Mapping[str, Any] = field(default_factory=dict)
    tags: tuple[str, ...] = ()
    coding: Mapping[str, Any] = field(default_factory=dict)
    lines: Sequence[int] = ()

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def is_text(self, header: str) -> bool:
        """Whether its cells are single names or numbers."""
        cells = self.columns[header]
        if isinstance(cells, np.ndarray):
            return cells.ndim == 1
        return isinstance(next((cell for cell in cells if cell is not None), ""), str)

    def text(self, header: str) -> list[str]:
        cells = self.columns[header]
        if not isinstance(cells, np.ndarray):
            return list(cells)
        if names := dict(enumerate(self.names.get(header, ()))):
            return [names.get(code, "") for code in cells.tolist()]
        return list(cells.astype(str).tolist())

    def filled(self, header: str) -> list[str]:
        cells = self.text(header)
        distinct = set(cells) - {None}
        if blanks := set(filter(is_blank, distinct)) - ({"-"} if "+" in distinct else set()):
            row = min(map(cells.index, blanks))
            raise InputError(
                f"{self.place(row)}: the {header} is empty ({cells[row]!r}). "
                "Fill it, remove the row, or list the column in data.ignore_columns."
            )
        return cells

    def numbers(self, header: str) -> Rows:
        cells = self.filled(header)
        with np.errstate(over="ignore"):
            values = as_numbers(cells).astype(np.float32)
        if not (finite := np.isfinite(values)).all():
            row = int(finite.argmin())
            raise InputError(
                f"{self.place(row)}: {header} is {cells[row]!r}, which is no plain number. "
                "Write it as in 1234.5, without units or separators of thousands."
            )
        return values

    def header(self, name: str, key: str) -> str:
        """The header that `name` spells, whatever its case and punctuation."""
        if name in self.columns:
            return name
        for header in self.columns:
            if bare(header) == bare(name):
                return header
        raise InputError(
            f"{key}: {self.origin} has no column {name}. {suggest(name, self.columns)}"
        )


def bare(name: str) -> str:
    """Without case, spaces or punctuation."""
    return re.sub(r"[\W_]", "", _plain(name).lower())


def is_blank(cell: str) -> bool:
    return bool(_BLANK.fullmatch(cell))


def unit_of(cells: Iterable[str]) -> str:
    """What stands beside the number in every cell, such as % or mg/dl."""
    units = set()
    for cell in cells:
        if not is_blank(cell):
            match = _WITH_UNIT.fullmatch(_plain(cell))
            units.add(match[1] + match[3] if match else "")
            if len(units) > 1 or "" in units:
                return ""
    return min(units, default="")


def as_numbers(cells: Sequence[str]) -> Rows:
    """NaN for what is no number. Commas are decimal where the column shows that they must be."""
    plain = _without_unit(cells)
    with_comma = [text for text in plain.values() if "," in text]
    if not (all(map(_GROUPED.fullmatch, with_comma)) or any("." in t for t in plain.values())):
        plain = {cell: text.replace(",", ".") for cell, text in plain.items()}
    values = {c: float(text) if _NUMBER.fullmatch(text) else np.nan for c, text in plain.items()}
    return np.array([values[cell] for cell in cells])


def are_mostly_numbers(cells: Sequence[str]) -> bool:
    plain = _without_unit(cells)
    fits = {c: bool(_NUMBER.fullmatch(t.replace(",", ""))) for c, t in plain.items()}
    votes = [fits[cell] for cell in cells if fits[cell] or not is_blank(cell)]
    return 2 * sum(votes) > len(votes)


def _without_unit(cells: Sequence[str]) -> dict[str, str]:
    plain = {cell: _plain(cell) for cell in set(cells)}
    return {c: _WITH_UNIT.sub(r"\2", t) for c, t in plain.items()} if unit_of(plain) else plain


def _plain(cell: str) -> str:
    return unicodedata.normalize("NFKC", cell).replace("−", "-").strip()
