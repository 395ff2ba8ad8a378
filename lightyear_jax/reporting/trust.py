"""The graph, with an arrow from each client to those whose models it accepted."""

import textwrap
from typing import Any

import numpy as np
from matplotlib.collections import LineCollection

from lightyear_jax.reporting import acceptance
from lightyear_jax.reporting.results import Run

_HONEST, _ATTACKER = "#0072b2", "#c00000"
_MOST_NAMED = 30


def draw(ax: Any, run: Run) -> None:
    """An arrow is as dark as the share of rounds. A thin line is a link that carried nothing."""
    accepted, attackers = acceptance.of(run)
    share, clients = accepted.mean(0), accepted.shape[1]
    angles = np.pi / 2 - 2 * np.pi * np.arange(clients) / clients
    places = np.exp(1j * angles)
    offered = {
        (min(receiver, int(sender)), max(receiver, int(sender)))
        for record in run.diagnostics
        for receiver, scores in enumerate(record.get("scores", ()))
        for sender in scores
    }
    unused = [places[[a, b]] for a, b in offered if not share[a, b] + share[b, a]]
    lines = [np.column_stack([ends.real, ends.imag]) for ends in unused]
    ax.add_collection(LineCollection(lines, colors="0.8", linewidths=0.4, linestyles=":"))
    np.fill_diagonal(share, 0)
    receivers, senders = np.nonzero(share)
    span = places[senders] - places[receivers]
    along, gap = span / np.abs(span), min(0.1, 1.2 / clients)
    start, span = places[receivers] + gap * along * (1 - 0.25j), span - 2 * gap * along
    colours = np.where(np.isin(senders, attackers), _ATTACKER, _HONEST)
    if len(senders):
        arrows = {"angles": "xy", "scale_units": "xy", "scale": 1, "width": 0.004, "headwidth": 6}
        shades = list(zip(colours, 0.1 + 0.9 * share[receivers, senders], strict=True))
        ax.quiver(start.real, start.imag, span.real, span.imag, color=shades, **arrows)
    nodes = np.where(np.isin(np.arange(clients), attackers), _ATTACKER, "k")
    ax.scatter(places.real, places.imag, s=min(40, 600 / clients), c=nodes, zorder=3)
    names = run.sites or list(map(str, range(clients)))
    for name, place, colour in list(zip(names, places, nodes, strict=True))[
        :: -(-clients // _MOST_NAMED)
    ]:
        side = "center" if abs(place.real) < 0.2 else "left" if place.real > 0 else "right"
        text = textwrap.fill(name, 14, max_lines=2, placeholder="…")
        ax.text(
            1.14 * place.real, 1.2 * place.imag, text, ha=side, va="center", color=colour, size=7
        )
    ax.set(xlim=(-1.35, 1.35), ylim=(-1.35, 1.35), aspect="equal")
    ax.set_axis_off()
