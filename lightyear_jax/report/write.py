"""The report of a folder: what it holds, and the files that it goes into."""

import statistics
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from lightyear_jax.core.errors import InputError, suggest
from lightyear_jax.host import files
from lightyear_jax.host.tables import as_csv
from lightyear_jax.report import (
    classes,
    comparison,
    formats,
    lifespans,
    page,
    participation,
    results,
    tables,
)
from lightyear_jax.report import tensorboard as scalars
from lightyear_jax.report.leaderboard import Leaderboard
from lightyear_jax.report.results import Group, Run
from lightyear_jax.report.tables import Layout, Table
from lightyear_jax.report.targets import Target
from lightyear_jax.runs.storing.folder import Record


def report(
    folder: Path,
    metric: str | None = None,
    target: float | None = None,
    rows: Sequence[str] = (),
    columns: Sequence[str] = (),
    best: bool = False,
    against: str | None = None,
    tensorboard: bool = False,
    cases: bool = False,
) -> None:
    """Print the main tables, and write all tables and figures into `folder`."""
    runs = results.read_runs(folder)
    metric = _metric(runs, metric)
    is_validated = metric in ("honest_mean", "all_mean", "validation_mean", "global")
    groups = results.group(runs, best, race=target if is_validated else None)
    layout = Layout.of(groups, rows, columns)
    is_fraction = results.are_fractions(groups, metric)
    if target is not None and (metric in results.COSTS or (is_fraction and not 0 <= target <= 1)):
        raise InputError(f"--target {target:g} is not a score. Give a fraction, such as 0.85.")
    if cases and not any(run.folder and run.folder.cases for run in runs):
        raise InputError("No run has stored its cases. Run it again with eval.cases = true.")
    for stored in {run.folder.path: run.folder for run in runs if run.folder}.values():
        stored.warn_if_outdated()
    if tensorboard:
        scalars.write(runs, folder / "tensorboard")
    names = {run.summary["metric"].replace("_", " ") for run in runs if run.summary}

    def meaning(key: str) -> str:
        unit = " (%)" if results.are_fractions(groups, key) else ""
        return results.SCORES.get(key, key).format(" or ".join(sorted(names)) or "score") + unit

    def scores(key: str) -> Table:
        when = "the round of best validation score" if best else "the last round"
        title = f"The {meaning(key)} at {when}: mean ± standard deviation (seeds)."
        return layout.table(title, groups, partial(tables.score_cell, metric=key, best=best))

    main = [scores(metric)]
    if board := Leaderboard.of(groups, metric, best):
        main.append(board.table(meaning(metric)))
    main += filter(None, [lifespans.table(groups, layout)])
    if target is not None:
        goal = f"the {meaning(metric)} first reaches {100 * target if is_fraction else target:g}"
        main += Target(metric, target).tables(groups, layout, goal)
    if differences := against and comparison.against(groups, against, metric, best):
        main.append(comparison.table(differences, str(against), metric, meaning(metric)))
    if tuned := [group for group in groups if group.tuned]:
        main.append(layout.table("Options chosen on validation data.", tuned, tables.tuned_cell))
    extras = ["honest_worst", "honest_std"] if metric == "honest_mean" else []
    everything = [*main, *map(scores, extras)]
    everything += filter(None, [classes.pooled_table(groups)])
    contents = {
        "table.md": "\n".join(map(formats.markdown, everything)),
        "table.tex": "\n".join(map(formats.latex, everything)),
        "table.csv": as_csv(_cells(groups, [metric, *extras], best, target)),
        "tidy.csv": as_csv(_tidy(runs, groups)),
    }
    if by_class := list(classes.rows(groups)):
        contents["scores.csv"] = as_csv(by_class)
    if turns := list(participation.rows(groups)):
        contents["participation.csv"] = as_csv(turns)
    if differences:
        about = {"against": against, "metric": metric}
        contents["against.csv"] = as_csv(about | one.record() for one in differences)
    for table in main:
        formats.show(table)
    for name in {
        "scores.csv",
        "against.csv",
        "participation.csv",
    } - contents.keys():  # of an earlier report
        (folder / name).unlink(missing_ok=True)
    if not tensorboard:
        scalars.clear(folder / "tensorboard")
    for name, content in contents.items():
        files.write_atomically(folder / name, content)

    from lightyear_jax.report.figures import Figures  # Matplotlib is slow to import

    figures = Figures(groups, layout, metric, best, meaning(metric), cases).write(
        folder / "figures"
    )
    files.write_atomically(
        folder / "report.html", page.of(folder.resolve().name, everything, figures)
    )
    print(f"Everything on one page: {folder / 'report.html'}")
    print(f"Tables, in {folder}: {', '.join(contents)}.")
    print(f"Figures, also as PDF, in {folder / 'figures'}: {', '.join(f.name for f in figures)}.")


def _metric(runs: list[Run], asked: str | None) -> str:
    last_lines = [run.lines[-1] for run in runs if run.lines]
    known = dict.fromkeys(key for line in last_lines for key in results.numbers(line))
    if asked is None:
        return "global" if "global" in known and "honest_mean" not in known else "honest_mean"
    if asked not in known and asked not in results.SCORES:
        raise InputError(
            f"No run has the metric {asked}. {suggest(asked, known or results.SCORES)}"
        )
    return asked


def _cells(
    groups: list[Group], metrics: list[str], best: bool, target: float | None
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
        records += [] if target is None else Target(metrics[0], target).records(group)
        for record in records:
            metric = record["metric"]
            yield {
                **group.labels,
                "metric": metric,
                "reported_round": "best by validation" if best else "last",
                **record,
                "clients_unscored": group.left_out(
                    metric if metric in metrics else metrics[0], best
                ),
                **{status: group.statuses[status] for status in tables.PROBLEMS},
                **group.tuned,
            }


def _tidy(runs: list[Run], groups: list[Group]) -> Iterator[Record]:
    """A row for each number of each round of each run, the candidates that lost included."""
    chosen = {id(run) for group in groups for run in group.runs}
    for run in runs:
        about = {**results.labels_of(run), **run.entry["candidate"], "seed": run.entry["seed"]}
        about |= {"chosen": id(run) in chosen, "status": run.status, "run": run.entry["run"]}
        if not run.lines:
            yield about
        for line in run.lines:
            for metric, value in results.numbers(line).items():
                if metric != "round":
                    yield {**about, "round": line["round"], "metric": metric, "value": value}
