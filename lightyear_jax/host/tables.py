"""The one reader, and the one writer, of delimited text and spreadsheets."""

import contextlib
import csv
import io
import itertools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from lightyear_jax.core.errors import InputError
from lightyear_jax.host import files

Lines = list[tuple[int, list[str]]]
"""A header and the rows under it, each with its line's number."""

WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
_MOST_TITLE_ROWS = 50


def under_header(path: Path, *tests: Callable[[list[str]], bool]) -> Lines | None:
    """The rows from the first one on that passes a test of headers. Earlier tests come first."""
    pages = _sheets(path) if path.suffix.lower() in WORKBOOKS else None
    text = files.read_text(path) if pages is None else ""
    for is_header in tests:
        ways = (rows(text, one, path) for one in ",;\t|") if pages is None else map(iter, pages)
        tables = filter(None, (_from_header(way, is_header) for way in ways))
        if table := next(tables, None):
            if pages and next(tables, None):
                raise InputError(f"{path} has a table on several sheets. Join them on one.")
            return table
    return None


def _from_header(
    found: Iterator[tuple[int, list[str]]], is_header: Callable[[list[str]], bool]
) -> Lines | None:
    header = None
    with contextlib.suppress(InputError):
        first = itertools.islice(found, _MOST_TITLE_ROWS + 1)
        header = next((row for row in first if is_header(row[1])), None)
    return header and [header, *found]


def _sheets(path: Path) -> list[Lines]:
    import python_calamine

    def text(cell: object) -> str:
        return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell).strip()

    try:
        book = python_calamine.CalamineWorkbook.from_path(path)
        pages = [book.get_sheet_by_name(name).to_python(False) for name in book.sheet_names]
    except python_calamine.CalamineError as error:
        raise InputError(f"Cannot read {path} ({error}). Save it again, or as CSV.") from None
    lines = ([(line, list(map(text, row))) for line, row in enumerate(page, 1)] for page in pages)
    return [[row for row in page if any(row[1])] for page in lines]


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
