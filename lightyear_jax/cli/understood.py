"""What `lightyear check` has understood of the data."""

from collections.abc import Iterator, Sequence

import numpy as np

from lightyear_jax.core.tasks import Task
from lightyear_jax.data.dataset import Dataset, Role, Rows
from lightyear_jax.report import formats
from lightyear_jax.report.tables import Table
from lightyear_jax.runs.experiment import Experiment

_MOST_ROWS = 25


def show(experiment: Experiment) -> None:
    dataset, assignment = experiment.loaded.dataset, experiment.arrays.assignment
    splits = {role.name.lower(): np.concatenate(assignment.splits[role]) for role in Role}
    used = np.concatenate(list(splits.values()))
    further = {"shared validation": assignment.holdout, "global test": dataset.rows(Role.TEST)}
    splits |= {name: rows for name, rows in further.items() if len(rows)}
    print(f"Task: {dataset.task}, scored by {experiment.config.eval.metric}.")
    print(f"Inputs: {', '.join(_inputs(dataset))}.")
    if idle := len(np.setdiff1d(dataset.rows(Role.TRAIN), np.append(used, assignment.holdout))):
        print(f"No client holds {idle:,} of the source's training samples.")
    formats.show(_classes(dataset, splits))
    if dataset.site is not None:
        site, count = dataset.site, len(dataset.sites)
        columns = [np.bincount(site[rows] + 1, minlength=count + 1)[1:] for rows in splits.values()]
        formats.show(_counts(f"Samples at {count:,} sites", "site", dataset.sites, splits, columns))


def _inputs(dataset: Dataset) -> Iterator[str]:
    *sides, last = dataset.x.shape[1:]
    coding, count = dataset.coding, f"{len(dataset.y):,}"
    if dataset.inputs == "tokens":
        yield f"{count} rows of {last:,} tokens, of {coding['vocabulary']:,} kinds"
    elif dataset.inputs == "features":
        yield f"{count} rows of {last:,} features"
    else:
        yield f"{count} {dataset.inputs} of {'×'.join(map(str, sides))}"
        yield f"{last} channel{'s' * (last > 1)} of {dataset.x.dtype}"
    if names := list(coding.get("columns", ())):
        yield f"from the columns {', '.join(names[:_MOST_ROWS])}{'…' * (len(names) > _MOST_ROWS)}"
    if window := coding.get("window"):
        words = {"file": "each in its file's window", "none": "in their own units"}
        yield words.get(str(window), f"in the window {window}")
    if dataset.patient is not None:
        yield f"of {len(np.unique(dataset.patient)):,} patients"


def _classes(dataset: Dataset, splits: dict[str, Rows]) -> Table:
    y, classes = dataset.y, dataset.classes
    if dataset.task is Task.REGRESSION:
        cells = [
            [f"{v.mean():.4g} ± {v.std():.3g}" if len(v) else "–" for v in y[rows].T.astype(float)]
            for rows in splits.values()
        ]
        body = [list(row) for row in zip(classes, *cells, strict=True)]
        return _table("Targets, as mean ± standard deviation", "target", splits, body)
    if dataset.segmentation:
        has = np.array([np.bincount(mask.ravel(), minlength=256)[: len(classes)] > 0 for mask in y])
        columns = [has[rows].sum(0) for rows in splits.values()]
        return _counts(
            f"Masks that hold each of {len(classes)} classes", "class", classes, splits, columns
        )
    columns = [
        y[rows].sum(0) if y.ndim == 2 else np.bincount(y[rows], minlength=len(classes))
        for rows in splits.values()
    ]
    return _counts(f"Samples of {len(classes):,} classes", "class", classes, splits, columns)


def _counts(
    title: str, kind: str, names: Sequence[str], splits: dict[str, Rows], columns: list[Rows]
) -> Table:
    body = [[name, *map("{:,}".format, row)] for name, *row in zip(names, *columns, strict=True)]
    return _table(title, kind, splits, body)


def _table(title: str, kind: str, splits: dict[str, Rows], body: list[list[str]]) -> Table:
    if len(body) > _MOST_ROWS:
        body = [*body[: _MOST_ROWS - 1], [f"and {len(body) - _MOST_ROWS + 1:,} more"]]
    total = ["(all samples)", *(f"{len(rows):,}" for rows in splits.values())]
    return Table(f"{title}, by split.", [kind, *splits], [*body, total], 1)
