"""Tables as Markdown, LaTeX, HTML and terminal text. Users' names stay text in each."""

import re
from collections.abc import Callable
from dataclasses import replace
from html import escape
from typing import Literal

import rich.box
import rich.table
from rich.console import Console
from rich.text import Text
from tabulate import tabulate

from lightyear_jax.reporting import tex
from lightyear_jax.reporting.tables import Best, Bold, Table

_ROWS_ON_A_PAGE, _LETTERS = 50, 90  # in LaTeX's article
_EMPHASIS = {
    "pipe": ("**{}**", "***{}***"),
    "latex_raw": (r"\textbf{{{}}}", r"\textbf{{\emph{{{}}}}}"),
    "unsafehtml": ("<b>{}</b>", "<b><em>{}</em></b>"),
}


def as_markdown(text: str) -> str:
    # An underscore inside a word is plain text already.
    return re.sub(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))


def markdown(table: Table) -> str:
    return f"{as_markdown(table.caption)}\n\n{_tabulated(table, as_markdown, 'pipe')}\n"


def latex(table: Table) -> str:
    """A `table` environment for each page's width and height of it. They need booktabs."""

    def environment(piece: Table, title: str) -> str:
        # tabulate's own booktabs format would escape the text again.
        body = _tabulated(piece, tex.escaped, "latex_raw")
        for rule in ("top", "mid", "bottom"):
            body = body.replace(r"\hline", rf"\{rule}rule", 1)
        if piece.wraps:
            body = rf"\begin{{tabular}}{{{_paragraphs(piece)}}}" + body[body.index("\n") :]
        caption = rf"\caption{{{tex.escaped(title)}}}"
        return "\n".join(
            [r"\begin{table}", r"\centering\scriptsize", caption, body, "\\end{table}\n"]
        )

    step = _ROWS_ON_A_PAGE // (1 + table.wraps)
    pieces = [
        replace(piece, rows=piece.rows[start : start + step])
        for piece in table.pieces(_LETTERS)
        for start in range(0, len(piece.rows), step)
    ]
    return "\n".join(map(environment, pieces, [table.caption, *["Continued."] * len(pieces)]))


def html(table: Table) -> str:
    return _tabulated(table, escape, "unsafehtml")  # which leaves the escaping to us


def text(table: Table) -> str:
    return f"{table.title}\n\n{_tabulated(table, str, 'simple')}\n"


def show(table: Table) -> None:
    shown = rich.table.Table(box=rich.box.SIMPLE_HEAD)
    for name, side in zip(table.header, _sides(table), strict=True):
        shown.add_column(Text(name), justify=side)
    styles: dict[type, str] = {Bold: "bold", Best: "bold italic"}
    for row in table.rows:
        shown.add_row(*(Text(cell, styles.get(type(cell), "")) for cell in row))
    console = Console()
    if not table.wraps:  # a narrow terminal would otherwise cut the numbers short
        needed = console.measure(shown, options=console.options.update_width(10**6)).maximum
        console.width = max(console.width, needed)
    console.print(Text(table.caption), shown)


def _tabulated(table: Table, escaped: Callable[[str], str], format: str) -> str:
    marks = dict[type, str](zip((Bold, Best), _EMPHASIS.get(format, ()), strict=False))
    header, *rows = (
        [marks.get(type(cell), "{}").format(escaped(cell)) for cell in row]
        for row in (table.header, *table.rows)
    )
    return tabulate(rows, header, format, colalign=_sides(table), disable_numparse=True)


def _sides(table: Table) -> list[Literal["left", "right"]]:
    labels = len(table.header) if table.wraps else table.label_columns
    return ["left" if column < labels else "right" for column in range(len(table.header))]


def _paragraphs(table: Table) -> str:
    """LaTeX's columns for prose, each as wide as its share of the text."""
    lengths = [
        min(80, 4 + max(map(len, own))) for own in zip(table.header, *table.rows, strict=True)
    ]
    width = r"p{{\dimexpr {:.3f}\linewidth-2\tabcolsep}}"
    return "".join(width.format(length / sum(lengths)) for length in lengths)
