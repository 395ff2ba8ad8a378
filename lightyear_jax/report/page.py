"""The report as one HTML file, which needs no other file and runs no script."""

import base64
import html
from collections.abc import Sequence
from pathlib import Path

from lightyear_jax import __version__
from lightyear_jax.report import formats
from lightyear_jax.report.tables import Table

_CAPTIONS = {
    "time": "The score against simulated time, each as a mean over the seeds.",
    "participation": "How often each client took part.",
    "curves": "The score after each round.",
    "bytes": "The score against all bytes sent.",
    "attackers": "The score against the number of attackers.",
    "epsilon": "The score against the privacy loss ε.",
    "leaderboard": "Every defence under every attack.",
    "classes": "Each class's score at each site or client, on test data in the last round.",
    "confusion": "What each true class was taken for, on test data in the last round.",
    "cases": "The best, median and worst test case, by Dice, in the last round.",
    "trust": "Whose models each client accepted. Attackers are red.",
    "acceptance": "How often each peer accepted each other, and whom the honest accepted by round.",
    "class_mix": "The classes that each client holds.",
}
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1a1a1a; background: #fff;
  max-width: 70rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
figure { margin: 2.5rem 0; break-inside: avoid }
figure div { overflow-x: auto }
figcaption { font-weight: 600; margin-bottom: .6rem }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; white-space: nowrap }
th, td { padding: .2rem .8rem; border-bottom: 1px solid #ddd }
th { border-bottom-color: #1a1a1a }
img { max-width: 100% }
footer { color: #666 }
"""
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


def of(name: str, tables: Sequence[Table], figures: Sequence[Path]) -> str:
    title = html.escape(name)
    return "\n".join(
        [
            '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width">',
            f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
            f"<title>{title}</title>\n<style>{_STYLE}</style>\n<h1>{title}</h1>",
            *(_captioned(table.title, formats.html(table)) for table in tables),
            *(_picture(file) for file in figures if file.stem != "overview"),  # it repeats two
            f"<footer>Made by lightyear_jax {__version__}.</footer>\n</html>\n",
        ]
    )


def _picture(file: Path) -> str:
    caption, content = _CAPTIONS[file.stem.partition("-")[0]], file.read_bytes()
    width = 3 * int.from_bytes(content[16:20]) // 5  # a PNG's own, at 120 of its 200 dots an inch
    source = f"data:image/png;base64,{base64.b64encode(content).decode()}"
    return _captioned(caption, f'<img alt="{html.escape(caption)}" width="{width}" src="{source}">')


def _captioned(caption: str, body: str) -> str:
    return f"<figure><figcaption>{html.escape(caption)}</figcaption><div>{body}</div></figure>"
