"""What `lightyear check` has understood of the data."""

from collections.abc import Iterator, Sequence

import numpy as np

from lightyear_jax.core.tasks import Task
from lightyear_jax.data import leaks, pixels
from lightyear_jax.data.dataset import Dataset, Rows, Subset
from lightyear_jax.data.readers import ready_made
from lightyear_jax.reporting import formats
from lightyear_jax.reporting.tables import Table
from lightyear_jax.runs.preparing.experiment import Experiment

_MOST_ROWS = 25


def show(experiment: Experiment) -> None:
    dataset, assignment = experiment.loaded.dataset, experiment.arrays.assignment
    splits = {subset.name.lower(): np.concatenate(assignment.splits[subset]) for subset in Subset}
    further = {"shared validation": assignment.holdout, "global test": dataset.global_test}
    splits |= {name: rows for name, rows in further.items() if len(rows)}
    print(f"Task: {dataset.task}, scored by {experiment.config.eval.metric}.")
    print(f"Inputs: {', '.join(_inputs(dataset))}.")
    if (source := experiment.config.data.source) in ready_made.FILES:
        print(f"Credit: {ready_made.credit(source)}.")
    print(f"Roles: {'; '.join(_roles(dataset))}.")
    if idle := len(dataset.y) - len(np.unique(np.concatenate(list(splits.values())))):
        print(f"No client holds, and nothing is scored on, {idle:,} of the source's samples.")
    if shared := leaks.at_several_sites(dataset):
        print(f"{shared[0]}, and each stays in one split. {shared[1]}")
    formats.show(_classes(dataset, splits))
    for table in _sites(dataset, splits) if dataset.site is not None else ():
        formats.show(table)


def _inputs(dataset: Dataset) -> Iterator[str]:
    *sides, last = dataset.x.shape[1:]
    coding, count = dataset.coding, f"{len(dataset.y):,}"
    if dataset.inputs == "tokens":
        yield f"{count} rows of {last:,} tokens, of {coding['vocabulary']:,} kinds"
        if padding := coding.get("padding"):
            yield f"padded with {' and '.join(map(str, padding))}"
    elif dataset.inputs == "features":
        yield f"{count} rows of {last:,} features"
    else:
        yield f"{count} {dataset.inputs} of {pixels.written(*sides)}"
        yield f"{last} channel{'s' * (last > 1)} of {dataset.x.dtype}"
    if channels := coding.get("channels"):
        yield f"called {' and '.join(channels)}"
    if spacing := coding.get("spacing"):
        yield f"at {'×'.join(map('{:.3g}'.format, spacing))} mm a voxel"
    if window := coding.get("window"):
        words = {"file": "each in its file's window", "none": "in their own units"}
        yield words.get(str(window), f"in the window {window}")
    if dataset.patient is not None:
        unknown = np.count_nonzero(dataset.patient < 0)
        yield f"of {len(dataset.patients):,} patients" + f" but for {unknown:,}" * bool(unknown)


def _roles(dataset: Dataset) -> Iterator[str]:
    for role in ("input", "label", "site", "patient", "split", "unused"):
        if names := [header or '""' for header, own in dataset.roles.items() if own == role]:
            yield f"{role} = {', '.join(names[:_MOST_ROWS])}{', …' * (len(names) > _MOST_ROWS)}"


def _sites(dataset: Dataset, splits: dict[str, Rows]) -> Iterator[Table]:
    assert dataset.site is not None
    site, count = dataset.site + 1, len(dataset.sites)
    names = [
        name + " (held out)" * (at in dataset.held_out) for at, name in enumerate(dataset.sites)
    ]
    columns = [np.bincount(site[rows], minlength=count + 1)[1:] for rows in splits.values()]
    yield _counts(f"Samples at {count:,} sites", "site", names, splits, columns)
    if (patient := dataset.patient) is not None:
        known = {name: rows[patient[rows] >= 0] for name, rows in splits.items()}
        pairs = [np.unique([site[rows], patient[rows]], axis=1) for rows in known.values()]
        columns = [np.bincount(one[0], minlength=count + 1)[1:] for one in pairs]
        people = {name: np.unique(patient[rows]) for name, rows in known.items()}
        yield _counts(f"Patients at {count:,} sites", "site", names, people, columns, "patients")


def _classes(dataset: Dataset, splits: dict[str, Rows]) -> Table:
    y, classes = dataset.y, dataset.classes
    if dataset.task is Task.REGRESSION:
        cells = [
            [f"{v.mean():.4g} ± {v.std():.3g}" if len(v) else "–" for v in y[rows].T.astype(float)]
            for rows in splits.values()
        ]
        body = [list(row) for row in zip(classes, *cells, strict=True)]
        return _table("Targets, as mean ± standard deviation", "target", splits, body)
    if dataset.task is Task.NEXT_TOKEN:
        counts = [
            np.bincount((y[rows] >= len(classes)).ravel(), minlength=2) for rows in splits.values()
        ]
        return _counts("Positions", "label", ["a token", "padding"], splits, counts)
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
    title: str,
    kind: str,
    names: Sequence[str],
    splits: dict[str, Rows],
    columns: list[Rows],
    of: str = "samples",
) -> Table:
    body = [[name, *map("{:,}".format, row)] for name, *row in zip(names, *columns, strict=True)]
    return _table(title, kind, splits, body, of)


def _table(
    title: str, kind: str, splits: dict[str, Rows], body: list[list[str]], of: str = "samples"
) -> Table:
    if len(body) > _MOST_ROWS:
        body = [*body[: _MOST_ROWS - 1], [f"and {len(body) - _MOST_ROWS + 1:,} more"]]
    total = [f"(all {of})", *(f"{len(rows):,}" for rows in splits.values())]
    return Table(f"{title}, by split.", [kind, *splits], [*body, total], 1)
