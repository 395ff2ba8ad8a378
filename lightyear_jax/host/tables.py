"""The one reader, and the one writer, of delimited text."""

import contextlib
import csv
import io
import itertools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from lightyear_jax.core.errors import InputError
from lightyear_jax.host import files

Table = list[tuple[int, list[str]]]
"""A header and the rows under it, each with its line's number."""

_MOST_TITLE_ROWS = 50


def under_header(path: Path, is_header: Callable[[list[str]], bool]) -> Table | None:
    """The rows from the header on, under the delimiter that gives a header."""
    text = files.read_text(path)
    for delimiter in ",;\t|":
        found, header = rows(text, delimiter, path), None
        with contextlib.suppress(InputError):
            first = itertools.islice(found, _MOST_TITLE_ROWS + 1)
            header = next((row for row in first if is_header(row[1])), None)
        if header:
            return [header, *found]
    return None


def rows(text: str, delimiters: str, origin: object) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not blank, with its line's number. Any of `delimiters` ends a cell."""
    text = text.translate(dict.fromkeys(map(ord, delimiters), delimiters[0])) + "\n\n"
    reader = csv.reader(io.StringIO(text), delimiter=delimiters[0], skipinitialspace=True)
    lines, start = text.count("\n"), 1
    try:
        for cells in reader:
            if cells and reader.line_num == lines:  # the blank line at the end joined a cell
                raise csv.Error("a quote is never closed")
            if any(cells := [cell.strip() for cell in cells]):
                yield reader.line_num, cells
            start = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{origin}, row {start}: {error}. Mend it.") from None


def as_csv(records: Iterable[dict[str, Any]]) -> str:
    """Text that a spreadsheet would take for a formula gets an apostrophe in front."""

    def inert(value: Any) -> Any:
        is_formula = isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r"))
        return f"'{value}" if is_formula else value

    records = list(records)
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    names = list(dict.fromkeys(name for record in records for name in record))
    writer.writerow(map(inert, names))
    writer.writerows([inert(record.get(name)) for name in names] for record in records)
    return buffer.getvalue()
