"""The one reader of delimited text."""

import csv
import io
from collections.abc import Iterator

from lightyear_jax.core.errors import InputError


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
