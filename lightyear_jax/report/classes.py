"""Scores by client, site and class: their tables, their map, and the confusion matrix."""

import statistics
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from lightyear_jax.data.dataset import Rows
from lightyear_jax.report import tables
from lightyear_jax.report.results import Group, Run, is_share
from lightyear_jax.report.tables import Table
from lightyear_jax.runs.storing.folder import Record

_SCORES = ("accuracy", "recall", "f1", "dice", "iou", "auroc", "mae", "rmse", "r2")
_MOST_SHOWN = 30


def rows(groups: list[Group]) -> Iterator[Record]:
    """Those of `scores.csv`."""
    for group in groups:
        for run in group.done:
            for row in (run.details or {}).get("scores", ()):
                yield {**group.labels, "seed": run.entry["seed"], **row}


def pooled_table(groups: list[Group]) -> Table | None:
    """The score of all clients' test samples together, beside the mean of the clients' scores."""
    found: dict[tuple[str, ...], list[Record]] = defaultdict(list)
    for group in groups:
        for run in group.done:
            for row in (run.details or {}).get("scores", ()):
                if row["class"] is None and row["scope"] in ("pooled", "mean of clients"):
                    over = row["scope"] if row["model"] == "clients" else "global model, test set"
                    found[(*group.names.values(), over)].append(row)
    if not found:
        return None
    keys = [key for key in _SCORES if any(key in seeds[0] for seeds in found.values())]

    def cell(seeds: list[Record], key: str) -> str:
        known = [row[key] for row in seeds if row.get(key) is not None]
        return tables.mean_and_spread(known, tables.writer(is_share(key))) if known else "–"

    body = [[*labels, *(cell(seeds, key) for key in keys)] for labels, seeds in found.items()]
    header = [*groups[0].names, "over", *(key + " (%)" * is_share(key) for key in keys)]
    title = "Test scores at the last round, as means over classes. Pooling weights clients by size."
    title += " Dice leaves out the background, and is a mean over images." * ("dice" in keys)
    return Table(title, header, body, len(groups[0].names) + 1)


def model_shown(run: Run) -> str | None:
    """The clients' own models, or the global one if they have no test samples."""
    return next(iter((run.details or {}).get("confusion", ())), None)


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
    ax.set(xlabel=f"{key}{' (%)' * is_share(key)} by class{cut}", ylabel=scope)


def confusion_of(run: Run) -> Rows | None:
    found = run.details and run.details["confusion"].get(model_shown(run))
    return np.array(found) if found else None


def draw_confusion(ax: Any, run: Run) -> None:
    counts, about = confusion_of(run), run.folder and run.folder.description
    assert counts is not None
    assert about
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
