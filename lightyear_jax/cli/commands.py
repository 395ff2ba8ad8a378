"""What each command does, once its arguments are parsed. Each returns an exit status."""

from pathlib import Path
from typing import Any

from lightyear_jax.cli import understood
from lightyear_jax.config import dotted, grid, loading, parsing
from lightyear_jax.core.errors import InputError, human_bytes
from lightyear_jax.core.scores import is_share, unscored
from lightyear_jax.host import progress
from lightyear_jax.reporting import formats, results, write
from lightyear_jax.runs.evaluating import details
from lightyear_jax.runs.placing import compile_cache, devices
from lightyear_jax.runs.placing.placement import Footprint
from lightyear_jax.runs.preparing.experiment import Experiment, prepare
from lightyear_jax.runs.running import runner
from lightyear_jax.runs.running import sweep as sweeps
from lightyear_jax.runs.storing.folder import Record

_HEADLINES = (
    "honest_mean",
    "honest_worst",
    "global",
    "held_out_mean",
    "attack_success",
    "target_recall",
)


def run(file: str | None, overrides: list[str], out: Path) -> int:
    config = parsing.load(file, dotted.parse_overrides(overrides))
    if not config.compute.coordinator:  # only process 0 writes it, and would not wait for the rest
        compile_cache.turn_on()
    devices.available(config.compute)  # hosts meet before one of them is slower to read
    experiment = runner.prepare_for(out, loading.load(config))
    config = experiment.config
    with progress.bars(devices.is_leader()) as bars:
        task = bars.add_task(config.method.name, total=config.run.rounds)

        def watch(line: Record) -> None:
            bars.update(
                task,
                completed=line["round"],
                description=_headline(line, config.eval.metric) or None,
            )

        summary = runner.execute(experiment, out, watch).summary
        bars.update(task, completed=summary["round"], description=config.method.name)
    if devices.is_leader():
        scores = (
            f" {summary['metric']}: {headline}."
            if (headline := _headline(summary, config.eval.metric))
            else ""
        )
        ending = f"{summary['status'].capitalize()} at round {summary['round']}."
        print(f"{ending}{scores}{_privacy(summary)} Results: {out}")
    return 0


def sweep(file: str, overrides: list[str], out: Path, shard: str) -> int:
    part = sweeps.shard_of(shard)
    compile_cache.turn_on()
    failures = sweeps.sweep(grid.Plan.of(file, dotted.parse_overrides(overrides)), out, part)
    if part[1] == 1:
        report(out)
    else:
        waiting = sum(run.status == "missing" for run in results.read_runs(out))
        print(f"This shard is done; {waiting} runs remain. Then run: lightyear report {out}")
    return 1 if failures else 0


def report(folder: Path, **flags: Any) -> int:
    found = write.report(folder, **flags)
    for table in found.main_tables:
        formats.show(table)
    print(f"Everything on one page: {found.page}")
    for kind, place in {"Tables": folder, "Figures, also as PDF": folder / "figures"}.items():
        names = ", ".join(file.name for file in found.files if file.parent == place)
        print(f"{kind}, in {place}: {names}.")
    return 0


def check(file: str | None, overrides: list[str]) -> int:
    if file is None or not grid.is_sweep(file):
        experiment = prepare(loading.load(parsing.load(file, dotted.parse_overrides(overrides))))
        config, sizes = experiment.config, experiment.arrays.assignment.sizes.sum(0)
        understood.show(experiment)
        privacy = experiment.method.privacy
        print(
            f"Valid: {config.method.name} for {config.run.rounds} rounds, on {len(sizes)} clients "
            f"with {sizes.min():,} to {sizes.max():,} samples, "
            f"of whom {len(experiment.attackers)} attack."
            + _privacy(privacy.spent(config.run.rounds) if privacy else {})
        )
        return _print_needs([(experiment.footprint, _disk(experiment))])
    jobs = sweeps.load_jobs(grid.Plan.of(file, dotted.parse_overrides(overrides)).cells())
    needs, refusals, first = [], [], None
    for job in jobs:
        try:
            if job.loaded is None:
                raise InputError(job.refusal)
            experiment = prepare(job.loaded)
            first = first or experiment
            needs.append((experiment.footprint, _disk(experiment)))
        except InputError as error:
            refusals.append(f"{job.cell}: {error}")
    if refusals:
        raise InputError(
            f"{len(refusals)} of {len(jobs)} runs are refused. The first: {refusals[0]}"
        )
    if first:
        print(f"The first run, {jobs[0].cell}:")
        understood.show(first)
    print(f"Valid: {len(jobs)} runs.")
    return _print_needs(needs)


def _headline(scores: Record, metric: object) -> str:
    style = ".1%" if is_share(str(metric)) else ".4g"
    known = (key for key in _HEADLINES if scores.get(key) is not None)
    notes = {key: f" ({unscored(n)})" for key, n in scores.get("left_out", {}).items()}
    return ", ".join(f"{key} {scores[key]:{style}}{notes.get(key, '')}" for key in known)


def _privacy(summary: Record) -> str:
    if summary.get("epsilon") is None:
        return ""
    return " Privacy: epsilon {epsilon:.3g} at delta {delta:g}, from noise {noise:.3g}.".format(
        **summary
    )


def _disk(experiment: Experiment) -> int:
    config = experiment.config
    edges = 0 if experiment.graph is None else int(experiment.graph[1][0].sum())
    edges *= config.needs.scores != "nothing"
    logs = config.run.rounds * (300 + 25 * config.data.clients + 20 * edges)
    rows = (config.data.clients + 3) * (len(experiment.loaded.dataset.classes) + 1)
    return (
        4000
        + 220 * rows * details.are_wanted(experiment)
        + logs
        + min(config.checkpoint.keep, config.run.rounds) * experiment.footprint.checkpoint
    )


def _print_needs(needs: list[tuple[Footprint, int]]) -> int:
    process = max(footprint.process for footprint, _ in needs)
    device = max(footprint.device for footprint, _ in needs)
    print(f"Peak memory: about {human_bytes(process)}, with {human_bytes(device)} on each device.")
    print(f"Disk: at most about {human_bytes(sum(disk for _, disk in needs))}.")
    return 0
