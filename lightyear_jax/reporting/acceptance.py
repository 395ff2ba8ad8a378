"""The picture of who accepted whom."""

from typing import Any

import numpy as np
from matplotlib.ticker import MaxNLocator

from lightyear_jax.data.dataset import Rows
from lightyear_jax.reporting.results import Run


def draw(figure: Any, runs: dict[str, Run]) -> None:
    """Above, how often each peer accepted each other. Below, whom the honest accepted by round."""
    axes = figure.subplots(2, len(runs), squeeze=False)
    for (above, below), (title, run) in zip(axes.T, runs.items(), strict=True):
        accepted, attackers = of(run)
        rounds, clients, _ = accepted.shape
        honest = np.setdiff1d(np.arange(clients), attackers)
        shades = {"vmin": 0, "vmax": 1, "cmap": "Blues", "aspect": "auto", "interpolation": "none"}
        image = above.imshow(accepted.mean(0), **shades)
        others = np.maximum(1, len(honest) - np.isin(np.arange(clients), honest))
        by_round = accepted[:, honest].sum(1) / others
        below.imshow(by_round, extent=(-0.5, clients - 0.5, rounds + 0.5, 0.5), **shades)
        above.set(title=title, ylabel="receiver")
        below.set(xlabel="sender (attackers in red)" if attackers else "sender", ylabel="round")
        below.yaxis.set_major_locator(MaxNLocator(6, integer=True))
        for axis in (above.xaxis, above.yaxis, below.xaxis):
            axis.set_ticks(range(0, clients, -(-clients // 12)))
            for client, tick in zip(axis.get_ticklocs(), axis.get_ticklabels(), strict=True):
                if client in attackers:
                    tick.set(color="#c00000", weight="bold")
    figure.colorbar(
        image, ax=axes, shrink=0.8, label="share of rounds (above), of honest peers (below)"
    )


def of(run: Run) -> tuple[Rows, list[int]]:
    """[rounds, receiver, sender] flags, and the attackers."""
    assert run.summary is not None
    records = run.diagnostics
    clients = len(run.summary["per_client"])
    accepted = np.zeros((len(records), clients, clients))
    for matrix, record in zip(accepted, records, strict=True):
        for row, senders in zip(matrix, record["accepted"], strict=True):
            row[senders] = 1
    return accepted, run.summary["attackers"]
