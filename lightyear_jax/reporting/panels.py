"""Laying panels out on pages."""

from collections.abc import Sequence
from typing import Any, TypeVar

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from lightyear_jax.reporting.phrases import noun
from lightyear_jax.reporting.results import Group, Run

T = TypeVar("T")
MOST_CLIENTS = 100
_MOST_PANELS = 12


def seed_of(run: Run) -> str:
    return f"seed {run.entry['seed']}"


def title_of(group: Group, keys: Sequence[str]) -> str:
    return "\n".join(f"{noun(key)}: {group.names[key]}" for key in keys)


def pages(
    panels: list[T], side: float | None = None, shared: str = ""
) -> list[tuple[Figure, list[tuple[Axes, T]]]]:
    """Panels are squares of `side` inches, or else leave room for a legend.

    The axes in `shared`, such as "xy", are the same on all pages: draw all before saving one.
    """
    found, shares = [], dict[str, Any]()
    for start in range(0, len(panels), _MOST_PANELS):
        page = panels[start : start + _MOST_PANELS]
        columns = min(len(page), 4 if len(page) in (4, 7, 8) or len(page) > 9 else 3)
        rows = -(-len(page) // columns)
        size = (max(5.5, 1.6 + 2.3 * columns), 0.7 + 2.1 * rows)
        figure = Figure((side * columns, side * rows) if side else size, layout="constrained")
        axes = []
        for place in range(1, len(page) + 1):
            axes.append(figure.add_subplot(rows, columns, place, **shares))
            shares = shares or {f"share{axis}": axes[0] for axis in shared}
        found.append((figure, list(zip(axes, page, strict=True))))
    return found
