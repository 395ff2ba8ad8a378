"""How often each client took part."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from lightyear_jax.data.dataset import Rows
from lightyear_jax.reporting.results import Group, Run
from lightyear_jax.runs.storing.folder import Record

_MOST_BARS = 300


def of(run: Run) -> tuple[Rows, Rows] | None:
    """[clients] counts of the rounds that each took part in, and missed. None if all took all."""
    records, clients = run.diagnostics, len((run.summary or {}).get("client_sizes", ()))
    if not (records and clients and len(records) == len(run.lines)):
        return None
    if "absent" not in records[0] and len(records[0].get("cohort", range(clients))) == clients:
        return None
    asked, missed = np.zeros((2, clients), int)
    for record in records:
        ended = np.flatnonzero(record["ended"]) if "ended" in record else None
        ids = np.array(record.get("cohort", range(clients)) if ended is None else ended, int)
        asked[ids] += 1
        missed[np.intersect1d(ids, record.get("absent", [])).astype(int)] += 1
    return asked - missed, missed


def rows(groups: list[Group]) -> Iterator[Record]:
    """One for each client that was ever asked."""
    for group in groups:
        for run in group.done:
            took, missed = of(run) or np.zeros((2, 0), int)
            for client in np.flatnonzero(took + missed).tolist():
                counts = {"took_part": int(took[client]), "missed": int(missed[client])}
                yield {**group.labels, "seed": run.entry["seed"], "client": client, **counts}


def draw(ax: Any, run: Run) -> None:
    """A bar for each client, or for many of them a histogram."""
    counts = of(run)
    assert counts is not None
    took, missed = counts
    if len(took) > _MOST_BARS:
        ax.bar(*np.unique(took, return_counts=True), color="#0072b2", log=True)
        ax.set(xlabel="rounds taken part in", ylabel="clients")
    else:
        ax.bar(range(len(took)), took, color="#0072b2")
        ax.bar(range(len(took)), missed, bottom=took, color="#cccccc")
        ax.set(xlabel="client", ylabel="rounds" + " (missed ones in grey)" * bool(missed.any()))
        ax.locator_params(axis="y", integer=True)
    ax.locator_params(axis="x", integer=True)
