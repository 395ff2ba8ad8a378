"""The report as one HTML file, which needs no other file and runs no script, and as Markdown."""

import base64
from collections.abc import Iterator, Mapping, Sequence
from html import escape
from itertools import count
from pathlib import Path
from typing import NamedTuple

from lightyear_jax import __version__
from lightyear_jax.reporting import formats
from lightyear_jax.reporting.repeating import Recipe
from lightyear_jax.reporting.tables import Table

Sections = Mapping[str, Sequence[Table]]

# A notebook shows the body inside its own page, so no rule reaches outside the class.
_STYLE = """
.lightyear { font: 15px/1.45 system-ui, sans-serif; color: #1a1a1a; background: #fff;
  max-width: 70rem; margin: 0 auto; padding: 1rem; overflow-wrap: anywhere }
.lightyear h2 { margin: 2.2rem 0 0; break-after: avoid }
.lightyear figure { margin: 1.4rem 0 2rem }
.lightyear figure div { overflow-x: auto; margin-bottom: .8rem }
.lightyear figure.whole { break-inside: avoid }
.lightyear figcaption { margin-bottom: .5rem; max-width: 60rem; break-after: avoid }
.lightyear table { border-collapse: collapse; font-size: .93em; font-variant-numeric: tabular-nums }
.lightyear th, .lightyear td { padding: .2rem .6rem; border-bottom: 1px solid #ddd;
  text-align: left; vertical-align: top; overflow-wrap: break-word }
.lightyear td { white-space: nowrap }
.lightyear .wraps td:nth-last-child(-n + 2):not(:first-child) { white-space: normal }
.lightyear th { border-bottom-color: #1a1a1a; vertical-align: bottom }
.lightyear tr { break-inside: avoid }
.lightyear img { max-width: 100% }
.lightyear pre { background: #f4f4f4; padding: .6rem .8rem; white-space: pre-wrap;
  font-size: .85em }
.lightyear pre.file { columns: 22em }
.lightyear em { background: #fff3c4 }
.lightyear footer { color: #666; margin-top: 2rem }
@media print {
  .lightyear { font-size: 9pt; padding: 0 }
  .lightyear table { font-size: 7.5pt }
  .lightyear th, .lightyear td { padding: .05rem .35rem }
  .lightyear figure { margin: .9rem 0 1.2rem }
  .lightyear figure div { overflow-x: visible }
  .lightyear img { zoom: .8 }
  .lightyear pre.whole { break-inside: avoid }
}
"""
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_LETTERS = 132  # across a printed page


class Picture(NamedTuple):
    file: Path
    caption: str


def whole(name: str, content: str) -> str:
    return "\n".join(
        [
            '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width">',
            f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
            f"<title>{escape(name)}</title>\n{content}\n</html>\n",
        ]
    )


def body(name: str, sections: Sections, pictures: Sequence[Picture], recipe: Recipe) -> str:
    numbers = count(1)
    parts = {title: [_table(next(numbers), one) for one in own] for title, own in sections.items()}
    commands = f'<pre class="whole">{escape(recipe.commands)}</pre>'
    parts["Setup"].insert(1, f"<p>{escape(recipe.words)} To repeat the study:</p>{commands}")
    appendix = parts.pop("Appendix")
    shown = [one for one in pictures if one.file.stem != "overview"]  # it repeats two others
    parts |= {"Figures": list(map(_picture, count(1), shown)), "Appendix": appendix}
    parts[recipe.file] = [f'<pre class="file">{escape(recipe.content)}</pre>'] * bool(recipe.file)
    return "\n".join(
        [
            f'<style>{_STYLE}</style>\n<main class="lightyear">\n<h1>{escape(name)}</h1>',
            *("\n".join([f"<h2>{title}</h2>", *own]) for title, own in parts.items() if own),
            f"<footer>Reported by lightyear_jax {__version__}.</footer>\n</main>",
        ]
    )


def markdown(sections: Sections, recipe: Recipe) -> str:
    def blocks() -> Iterator[str]:
        for title, own in sections.items():
            yield from [f"## {title}\n", *map(formats.markdown, own)] if own else ()
            if title == "Setup":
                yield f"{formats.as_markdown(recipe.words)} To repeat the study:\n"
                yield "".join(f"    {line}\n" for line in recipe.commands.splitlines())

    return "\n".join(blocks())


def _table(number: int, table: Table) -> str:
    kind = ' class="wraps"' * table.wraps
    pieces = "".join(f"<div{kind}>{formats.html(piece)}</div>" for piece in table.pieces(_LETTERS))
    return _captioned(f"Table {number}", table.caption, pieces, table.is_short)


def _picture(number: int, picture: Picture) -> str:
    content = picture.file.read_bytes()
    width = 3 * int.from_bytes(content[16:20]) // 5  # a PNG's own, at 120 of its 200 dots an inch
    source = f"data:image/png;base64,{base64.b64encode(content).decode()}"
    image = f'<div><img alt="{escape(picture.caption)}" width="{width}" src="{source}"></div>'
    return _captioned(f"Figure {number}", picture.caption, image, is_short=True)


def _captioned(name: str, caption: str, content: str, is_short: bool) -> str:
    kind = ' class="whole"' * is_short
    return (
        f"<figure{kind}><figcaption><b>{name}.</b> {escape(caption)}</figcaption>{content}</figure>"
    )
