"""A report's numbers as rows, for its CSV files and its data frames."""

import statistics
from collections.abc import Iterator

from lightyear_jax.reporting import results, tables
from lightyear_jax.reporting.results import Group, Run
from lightyear_jax.reporting.targets import Target
from lightyear_jax.runs.storing.folder import Record


def of_cells(
    groups: list[Group], metrics: list[str], best: bool, target: Target | None
) -> Iterator[Record]:
    for group in groups:
        series = {metric: tables.values(group, metric, best) for metric in metrics}
        records = [
            {
                "metric": metric,
                "mean": statistics.fmean(numbers) if numbers else None,
                "std": tables.spread(numbers),
                "seeds": len(numbers),
            }
            for metric, numbers in series.items()
        ]
        records += target.records(group) if target else []
        for record in records:
            metric = record["metric"] if record["metric"] in metrics else metrics[0]
            yield {
                **group.labels,
                "metric": metric,
                "reported_round": "best by validation" if best else "last",
                **record,
                "clients": min(group.clients(metric, best), default=None),
                "clients_unscored": group.left_out(metric, best),
                **{status: group.statuses[status] for status in tables.PROBLEMS},
                **group.tuned,
            }


def of_runs(runs: list[Run], groups: list[Group]) -> Iterator[Record]:
    for run, about in _described(runs, groups):
        yield about | {"folder": run.folder and run.folder.path}


def of_rounds(runs: list[Run], groups: list[Group]) -> Iterator[Record]:
    """A row for each number of each round of each run, the candidates that lost included."""
    for run, about in _described(runs, groups):
        if not run.lines:
            yield about
        for line in run.lines:
            for metric, value in results.numbers(line).items():
                if metric != "round":
                    yield {**about, "round": line["round"], "metric": metric, "value": value}


def _described(runs: list[Run], groups: list[Group]) -> Iterator[tuple[Run, Record]]:
    chosen = {id(run) for group in groups for run in group.runs}
    for run in runs:
        about = {**results.labels_of(run), **run.entry["candidate"], "seed": run.entry["seed"]}
        about |= {"chosen": id(run) in chosen, "status": run.status, "run": run.entry["run"]}
        yield run, about
