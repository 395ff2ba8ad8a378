"""The report of a folder: what it holds, and the files that it goes into."""

import numbers
import os
from collections.abc import Sequence
from functools import partial

from lightyear_jax.core import scores
from lightyear_jax.core.errors import InputError, suggest
from lightyear_jax.host import files
from lightyear_jax.host.tables import as_csv
from lightyear_jax.reporting import (
    classes,
    comparison,
    formats,
    gains,
    lifespans,
    page,
    participation,
    records,
    repeating,
    results,
    setup,
    tables,
)
from lightyear_jax.reporting import tensorboard as scalars
from lightyear_jax.reporting.differences import Differences
from lightyear_jax.reporting.findings import Report
from lightyear_jax.reporting.leaderboard import Leaderboard
from lightyear_jax.reporting.results import Group, Run
from lightyear_jax.reporting.scoreboard import Scoreboard
from lightyear_jax.reporting.tables import Layout, Table
from lightyear_jax.reporting.targets import Target

_VALIDATED = ("honest_mean", "all_mean", "validation_mean", "global")


def report(
    folder: str | os.PathLike[str],
    *,
    metric: str | None = None,
    target: float | None = None,
    rows: str | Sequence[str] = (),
    columns: str | Sequence[str] = (),
    best: bool = False,
    against: str | None = None,
    tensorboard: bool = False,
    cases: bool = False,
) -> Report:
    """Write the tables, the figures and the page of a sweep or a run, as `lightyear report` does.

    Args:
      metric: a key of `metrics.jsonl`, in place of `honest_mean`.
      target: adds the rounds, bytes and simulated time until the metric reaches it.
      rows, columns: the grid keys, or `variant`, that name each side of a table.
      best: take the round of best validation score, in place of the last.
      against: adds each cell's paired difference from this variant, method or `key=value`.
      tensorboard: also write scalars for TensorBoard.
      cases: show test images beside their masks.

    Raises:
      InputError: if the folder or an option is refused. No file is changed then.

    >>> from lightyear_jax import run
    >>> _ = run({"rounds": 0, "data.clients": 2, "model.hidden": 1}, "out/start")
    >>> report("out/start").table.query("metric == 'honest_mean'").clients.tolist()
    [2]
    """
    folder, rows, columns = files.folder_of(folder), _keys(rows), _keys(columns)
    flags = {"metric": metric, "target": target, "against": against}
    flags |= {"rows": ",".join(rows), "columns": ",".join(columns)}
    flags |= {name: True for name, is_on in {"best": best, "cases": cases}.items() if is_on}
    runs = results.read_runs(folder)
    metric = _metric(runs, metric)
    _check(runs, metric, target, cases)
    groups = results.group(runs, best, race=target if metric in _VALIDATED else None)
    layout = Layout.of(groups, rows, columns)
    board, differences = Scoreboard(groups, layout, best), Differences(groups, layout)
    goal = None if target is None else Target(metric, float(target))
    compared = comparison.against(groups, str(against), metric, best) if against else []
    faults = set[str]()
    for stored in {run.folder.path: run.folder for run in runs if run.folder}.values():
        if own := stored.faults:
            stored.warn_if_outdated()
            faults.update(own)
    if tensorboard:
        scalars.write(runs, folder / "tensorboard")
    else:
        scalars.clear(folder / "tensorboard")

    gained = gains.of(differences, best)
    main, further = _results(board, differences, metric, goal, gained)
    if compared:
        main.append(comparison.table(compared, str(against), metric, board.meaning(metric), best))
    apart = list(differences.tables())
    opening = setup.table(differences, runs, _chosen_by(board, metric, goal), faults)
    sections = {
        "Setup": [opening, *setup.sites(differences), *(one for one in apart if one.is_short)],
        "Results": [*main, *further],
        "Appendix": [*(one for one in apart if not one.is_short), *setup.terms(differences)],
    }
    recipe = repeating.of(folder, runs, flags)

    metrics = list(dict.fromkeys([metric, *(key for own in board.keys.values() for key in own)]))
    frames = {
        "table": partial(records.of_cells, groups, metrics, best, goal),
        "tidy": partial(records.of_rounds, runs, groups),
        "runs": partial(records.of_runs, runs, groups),
    }
    contents = {
        "table.md": page.markdown(sections, recipe),
        "table.tex": "\n".join(formats.latex(one) for part in sections.values() for one in part),
        "table.csv": as_csv(frames["table"]()),
        "tidy.csv": as_csv(frames["tidy"]()),
    }
    for name, found in {
        "scores.csv": list(classes.rows(groups)),
        "participation.csv": list(participation.rows(groups)),
        "against.csv": [{"against": against, "metric": metric} | one.record() for one in compared],
    }.items():
        (folder / name).unlink(missing_ok=True)  # of an earlier report
        contents |= {name: as_csv(found)} if found else {}
    for name, content in contents.items():
        files.write_atomically(folder / name, content)

    from lightyear_jax.reporting.figures import Figures  # Matplotlib is slow to import

    figures = Figures(board, metric, gained, cases).write(folder / "figures")
    name = folder.resolve().name
    body = page.body(name, sections, figures, recipe)
    files.write_atomically(folder / "report.html", page.whole(name, body))
    written = [*(folder / name for name in contents), *(figure.file for figure in figures)]
    shown = apart[: differences.hides_a_method] + main
    return Report(folder / "report.html", written, shown, body, dict(frames))


def _results(
    board: Scoreboard,
    differences: Differences,
    metric: str,
    goal: Target | None,
    gained: dict[Group, gains.Gains],
) -> tuple[list[Table], list[Table]]:
    """The tables that are also printed, and the others."""
    groups, layout, meaning = board.groups, board.layout, board.meaning(metric)
    further = list(map(board.every_score, board.keys))
    has_mean = board.keys.get("", [])[:1] == ["honest_mean"]
    if gained:
        further.insert(has_mean, gains.table(gained, differences, board.name()))
    further += [*filter(None, [board.by_site()]), *classes.pooled_tables(groups, layout)]
    is_listed = has_mean and metric == "honest_mean" and not layout.columns
    found = [further.pop(0) if is_listed else board.main(metric)]
    if ranking := Leaderboard.of(groups, metric, board.best):
        found.append(ranking.table(meaning))
    found += filter(None, [lifespans.table(groups, layout)])
    if goal:
        score = goal.score * (100 if results.are_fractions(groups, metric) else 1)
        found += goal.tables(groups, layout, f"the {meaning} first reaches {score:g}")
    if tuned := [group for group in groups if group.tuned]:
        found.append(layout.table("Options chosen on validation data.", tuned, tables.tuned_cell))
    return found, further


def _chosen_by(board: Scoreboard, metric: str, goal: Target | None) -> str:
    score = f"mean validation {board.name().removesuffix(' (%)')} of the honest clients"
    is_timed = any("simulated_seconds" in r.lines[-1] for g in board.groups for r in g.done)
    if goal and is_timed and metric in _VALIDATED:
        return f"the least simulated time until the {score} reaches the target"
    return f"the best {score}, on average over the seeds"


def _keys(given: str | Sequence[str]) -> list[str]:
    keys = given if isinstance(given, list | tuple) else str(given or "").split(",")
    return [key for key in map(str.strip, map(str, keys)) if key]


def _metric(runs: list[Run], asked: str | None) -> str:
    last_lines = [run.lines[-1] for run in runs if run.lines]
    known = dict.fromkeys(key for line in last_lines for key in results.numbers(line))
    if asked is None:
        return "global" if "global" in known and "honest_mean" not in known else "honest_mean"
    if str(asked) not in (*known, *scores.SCORES):
        remedy = suggest(str(asked), known or scores.SCORES)
        raise InputError(f"No run has the metric {asked}. {remedy}")
    return asked


def _check(runs: list[Run], metric: str, target: object, cases: bool) -> None:
    if target is not None:
        is_fraction = all(scores.is_share(run.measure(metric)) for run in runs)
        is_number = isinstance(target, numbers.Real) and metric not in scores.COSTS
        if not is_number or (is_fraction and not 0 <= float(str(target)) <= 1):
            raise InputError(f"--target {target} is not a score. Give a fraction, such as 0.85.")
    if cases and not any(run.folder and run.folder.cases for run in runs):
        raise InputError("No run has stored its cases. Run it again with eval.cases = true.")
