"""Scores by client, site and class: their tables, their map, and the confusion matrix."""

import statistics
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from lightyear_jax.core.scores import is_share, name_of
from lightyear_jax.data.dataset import Rows
from lightyear_jax.reporting import tables
from lightyear_jax.reporting.results import Group, Run
from lightyear_jax.reporting.tables import Column, Layout, Table
from lightyear_jax.runs.storing.folder import Record

_SCORES = ("accuracy", "recall", "f1", "dice", "iou", "auroc", "mae", "rmse", "r2", "perplexity")
_MODELS = {
    "clients": "the honest clients' own models, with all their test samples pooled",
    "global": "the global model, on the source's test set or the held-out sites",
}
_MOST_SHOWN = 30


def rows(groups: list[Group]) -> Iterator[Record]:
    """Those of `scores.csv`."""
    for group in groups:
        for run in group.done:
            for row in (run.details or {}).get("scores", ()):
                yield {**group.labels, "seed": run.entry["seed"], **row}


def pooled_tables(groups: list[Group], layout: Layout) -> Iterator[Table]:
    """The score of all clients' test samples together, and the global model's."""
    for model, whose in _MODELS.items():
        pooled = {group: own for group in groups if (own := _pooled(group, model))}
        keys = [
            key
            for key in _SCORES
            if any(key in row for own in pooled.values() for row in own.values())
        ]

        columns = [
            tables.column_by_seed(
                name_of(key) + " (%)" * is_share(key), partial(_by_seed, pooled, key), key
            )
            for key in keys
        ]
        if model == "clients":
            clients = partial(tables.clients_cell, metric="honest_mean", best=False)
            columns.insert(0, Column("clients", clients))
        title = f"Scores at the last round of {whose}: mean ± standard deviation (seeds)."
        title += " All but accuracy are means over the classes." * ("recall" in keys)
        title += " Dice leaves out the background, and is a mean over images." * ("dice" in keys)
        if pooled:
            yield layout.listing(title, list(pooled), columns)


def _by_seed(pooled: dict[Group, dict[int, Record]], key: str, group: Group) -> dict[int, float]:
    return {seed: row[key] for seed, row in pooled[group].items() if row.get(key) is not None}


def _pooled(group: Group, model: str) -> dict[int, Record]:
    return {
        run.entry["seed"]: row
        for run in group.done
        for row in (run.details or {}).get("scores", ())
        if (row["model"], row["scope"], row["class"]) == (model, "pooled", None)
    }


def model_shown(run: Run) -> str | None:
    """The clients' own models, or the global one if they have no test samples."""
    scores = (run.details or {}).get("scores", ())
    return next((row["model"] for row in scores if row["class"] is not None), None)


def draw_map(ax: Any, run: Run) -> None:
    """Each class's score at each site, or else at each client. Of many, the weakest."""
    assert run.details is not None
    scores = [r for r in run.details["scores"] if r["model"] == model_shown(run) and r["class"]]
    key = next(key for key in ("dice", "auroc", "recall", "mae") if key in scores[0])
    scope = "site" if any(row["scope"] == "site" for row in scores) else "client"
    table: dict[tuple[str, Any], dict[str, float]] = defaultdict(dict)
    for row in scores:
        if row["scope"] in (scope, "pooled"):
            table[row["scope"], row[scope]][row["class"]] = np.nan if row[key] is None else row[key]
    names = np.array([str(name) if own == scope else "pooled" for own, name in table])
    classes = np.array(list(table["pooled", None]))
    values = np.array([list(own.values()) for own in table.values()])
    merit = values if is_share(key) else -values
    kept = [*_weakest(merit[:-1]), len(names) - 1], _weakest(merit[-1:].T)
    cut = " (the weakest)" * (values.shape != (len(kept[0]), len(kept[1])))
    values = values[np.ix_(*kept)]
    if is_share(key):
        _matrix(ax, values, [[f"{100 * v:.0f}" for v in row] for row in values], "RdYlBu")
    else:
        shades = 1 - values / np.maximum(values.max(0), 1e-30)  # targets have their own units
        _matrix(ax, 0.5 * shades, [[f"{v:.3g}" for v in row] for row in values], "RdYlBu")
    _label(ax, names[kept[0]], classes[kept[1]])
    ax.set(xlabel=f"{name_of(key)}{' (%)' * is_share(key)} by class{cut}", ylabel=scope)


def confusion_of(run: Run) -> Rows | None:
    found = run.details and run.details["confusion"].get(model_shown(run))
    return np.array(found) if found else None


def draw_confusion(ax: Any, run: Run) -> None:
    counts, about = confusion_of(run), run.description
    assert counts is not None
    shares = counts / np.where(counts.any(1), counts.sum(1), np.nan)[:, None]
    texts = [[f"{100 * share:.0f}" if share else "" for share in row] for row in shares]
    _matrix(ax, shares, texts if len(counts) <= _MOST_SHOWN else None, "Blues")
    if len(counts) <= _MOST_SHOWN:
        _label(ax, about["classes"], about["classes"])
    ax.set(xlabel="predicted (% of the true class)", ylabel="true")


def inches(run: Run) -> float:
    """The side of a panel whose numbers can be read."""
    scores = (run.details or {})["scores"]
    sides = [len({row[key] for row in scores}) for key in ("class", "client", "site")]
    return 1.9 + 0.19 * min(_MOST_SHOWN, max(sides))


def _weakest(merit: Rows) -> list[int]:
    """The rows whose worst entry is least, in their own order."""
    worst = [min((v for v in row if not np.isnan(v)), default=np.inf) for row in merit]
    return sorted(np.argsort(worst, kind="stable")[:_MOST_SHOWN].tolist())


def _matrix(ax: Any, shades: Rows, texts: list[list[str]] | None, colours: str) -> None:
    image = ax.imshow(shades, vmin=0, vmax=1, cmap=colours, aspect="auto", interpolation="none")
    for (row, column), shade in np.ndenumerate(shades) if texts else ():
        is_dark = not np.isnan(shade) and statistics.fmean(image.cmap(shade)[:2]) < 0.45
        text = "–" if np.isnan(shade) else (texts or [])[row][column]
        if text:
            ax.text(
                column, row, text, ha="center", va="center", size=6, color="w" if is_dark else "k"
            )
    ax.spines[:].set_visible(False)
    ax.tick_params(length=0)


def _label(ax: Any, rows: Any, columns: Any) -> None:
    turned = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
    ax.set_xticks(
        range(len(columns)),
        list(map(_short, columns)),
        **turned if max(map(len, columns)) > 2 else {},
    )
    ax.set_yticks(range(len(rows)), list(map(_short, rows)))


def _short(name: str) -> str:
    return name if len(name) <= 24 else f"{name[:12]}…{name[-11:]}"
