"""The picture of each model's speeds."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from lightyear_jax.reporting.lines import COLOURS

_PANELS = ("A step: speed over PyTorch's", "Evaluation: the same", "Seconds to compile")


def draw(found: Mapping[str, Sequence[Sequence[float]]], names: Sequence[str], file: Path) -> None:
    """`found` has [names, panels] values for each model."""
    figure = Figure((9, 1 + 0.36 * len(found)), layout="constrained")
    values, places, height = np.array([*found.values()]), np.arange(len(found)), 0.84 / len(names)
    axes = figure.subplots(1, len(_PANELS), sharey=True)
    for ax, title, panel in zip(axes, _PANELS, values.T, strict=True):
        for index, (name, own) in enumerate(zip(names, panel, strict=True)):
            style = {"label": name, "color": COLOURS[index % len(COLOURS)], "align": "edge"}
            bars = ax.barh(places - 0.42 + index * height, own, height, **style)
            ax.bar_label(bars, fmt="%.3g", padding=2, size=7)
        ax.set_title(title, size=10)
        ax.spines[["top", "right"]].set_visible(False)
        ax.margins(x=0.12, y=0.01)
    for ax in axes[:2]:
        ax.axvline(1, color="0.3", linewidth=0.8, zorder=0)
    axes[0].set_yticks(places, found)
    axes[0].invert_yaxis()
    axes[-1].legend(frameon=False)
    file.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(file, dpi=130)
