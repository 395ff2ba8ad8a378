"""A leaderboard as one picture."""

import textwrap

import numpy as np
from matplotlib.colors import TwoSlopeNorm
from matplotlib.figure import Figure

from lightyear_jax.reporting.leaderboard import Leaderboard
from lightyear_jax.reporting.results import are_fractions

MOST_CELLS = 2500


def draw(board: Leaderboard, label: str) -> Figure:
    """The colours turn at the worse quartile, so that a few collapses do not hide the rest."""
    rows, attacks = board.ranked(), board.attacks
    groups = [[board.rows[row].get(attack) for attack in attacks] for row in rows]
    present = [group for line in groups for group in line if group]
    is_fraction = are_fractions(present, board.metric)
    is_loss = any(group.sign(board.metric) < 0 for group in present)
    scores = (100 if is_fraction else 1) * np.array(
        [[board.mean(group, board.metric) for group in line] for line in groups]
    )
    figure = Figure(figsize=(3.5 + 0.33 * len(attacks), 2 + 0.24 * len(rows)), layout="constrained")
    ax = figure.subplots()
    known = scores[np.isfinite(scores)] if np.isfinite(scores).any() else np.zeros(1)
    turn, margin = np.quantile(known, 0.75 if is_loss else 0.25), 1e-3 * np.abs(known).max() or 1
    norm = TwoSlopeNorm(turn, known.min() - margin, known.max() + margin)
    image = ax.imshow(scores, cmap="RdYlBu_r" if is_loss else "RdYlBu", norm=norm, aspect="auto")
    for (row, column), score in np.ndenumerate(scores):
        group = groups[row][column]
        mark = "×" if group and group.statuses["diverged"] else ""
        text = (
            (mark or "–") if np.isnan(score) else f"{score:{'.0f' if is_fraction else '.3g'}}{mark}"
        )
        is_dark = abs(float(norm(score)) - 0.5) > 0.38 if np.isfinite(score) else False
        ax.text(column, row, text, ha="center", va="center", size=7, color="w" if is_dark else "k")
    ax.set_xticks(range(len(attacks)), attacks, rotation=45, ha="right", rotation_mode="anchor")
    ax.set_yticks(range(len(rows)), [", ".join(row) for row in rows])
    ax.set_title("From the best worst case down. ×: a seed diverged. –: no result.")
    ax.spines[:].set_visible(False)
    ax.tick_params(length=0)
    figure.colorbar(image, shrink=0.7, label=textwrap.fill(label, 45))
    return figure
