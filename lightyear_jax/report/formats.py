"""Tables as Markdown, LaTeX, CSV and terminal text. Users' names stay text in each."""

import csv
import io
import re
from collections.abc import Iterable
from typing import Any

import rich.box
import rich.table
from rich.console import Console
from rich.text import Text

from lightyear_jax.report import tex
from lightyear_jax.report.tables import Table


def markdown(table: Table) -> str:
    def escaped(cell: str) -> str:
        # An underscore inside a word is plain text already.
        return re.sub(
            r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(cell.split())
        )

    rule = ["---"] * table.label_columns + ["---:"] * (len(table.header) - table.label_columns)
    rows = [map(escaped, table.header), rule, *(map(escaped, row) for row in table.rows)]
    return f"{escaped(table.title)}\n\n" + "".join(f"| {' | '.join(row)} |\n" for row in rows)


def latex(table: Table) -> str:
    """A `table` environment, which needs the booktabs package."""
    header, *rows = (
        " & ".join(map(tex.escaped, row)) + r" \\" for row in (table.header, *table.rows)
    )
    alignment = "l" * table.label_columns + "r" * (len(table.header) - table.label_columns)
    lines = [
        *(r"\begin{table}", r"\centering", rf"\caption{{{tex.escaped(table.title)}}}"),
        *(rf"\begin{{tabular}}{{{alignment}}}", r"\toprule", header, r"\midrule", *rows),
        *(r"\bottomrule", r"\end{tabular}", r"\end{table}", ""),
    ]
    return "\n".join(lines)


def as_csv(records: Iterable[dict[str, Any]]) -> str:
    def inert(value: Any) -> Any:
        is_formula = isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r"))
        return f"'{value}" if is_formula else value

    records = list(records)
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    names = list(dict.fromkeys(name for record in records for name in record))
    writer.writerow(names)
    writer.writerows([inert(record.get(name)) for name in names] for record in records)
    return buffer.getvalue()


def show(table: Table) -> None:
    shown = rich.table.Table(box=rich.box.SIMPLE_HEAD)
    for index, name in enumerate(table.header):
        shown.add_column(Text(name), justify="left" if index < table.label_columns else "right")
    for row in table.rows:
        shown.add_row(*map(Text, row))
    console = Console()
    # A narrow terminal would otherwise cut the numbers short.
    needed = console.measure(shown, options=console.options.update_width(10**6)).maximum
    console.width = max(console.width, needed)
    console.print(Text(table.title, "bold"), shown)
