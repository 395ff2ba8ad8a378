"""Tables as Markdown, LaTeX, HTML and terminal text. Users' names stay text in each."""

import re
from collections.abc import Callable
from html import escape

import rich.box
import rich.table
from rich.console import Console
from rich.text import Text
from tabulate import tabulate

from lightyear_jax.report import tex
from lightyear_jax.report.tables import Table


def markdown(table: Table) -> str:
    def escaped(cell: str) -> str:
        # An underscore inside a word is plain text already.
        return re.sub(
            r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(cell.split())
        )

    return f"{escaped(table.title)}\n\n{_tabulated(table, escaped, 'pipe')}\n"


def latex(table: Table) -> str:
    """A `table` environment, which needs the booktabs package."""
    # tabulate's own booktabs format would escape the text again.
    body = _tabulated(table, tex.escaped, "latex_raw")
    for rule in ("top", "mid", "bottom"):
        body = body.replace(r"\hline", rf"\{rule}rule", 1)
    caption = rf"\caption{{{tex.escaped(table.title)}}}"
    return "\n".join([r"\begin{table}", r"\centering", caption, body, r"\end{table}", ""])


def html(table: Table) -> str:
    return _tabulated(table, escape, "unsafehtml")  # which leaves the escaping to us


def _tabulated(table: Table, escaped: Callable[[str], str], format: str) -> str:
    header, *rows = (list(map(escaped, row)) for row in (table.header, *table.rows))
    sides = ["left" if column < table.label_columns else "right" for column in range(len(header))]
    return tabulate(rows, header, format, colalign=sides, disable_numparse=True)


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
