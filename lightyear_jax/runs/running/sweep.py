"""Running a sweep's cells into one folder, which several processes may share."""

import contextlib
import json
import re
import traceback
from collections import defaultdict, deque
from dataclasses import dataclass, replace
from pathlib import Path

import tomli_w

from lightyear_jax.config import loading
from lightyear_jax.config.grid import Cell, Plan
from lightyear_jax.config.loading import LoadedConfig
from lightyear_jax.config.resolved import Config
from lightyear_jax.core.errors import InputError, warn
from lightyear_jax.host import files, progress
from lightyear_jax.runs.placing import devices
from lightyear_jax.runs.running import company, runner
from lightyear_jax.runs.running.run import Run, Watcher
from lightyear_jax.runs.storing import upgrades
from lightyear_jax.runs.storing.folder import (
    AS_RUN,
    DamagedError,
    Record,
    RunFolder,
    claim,
    read_versioned,
)


@dataclass(frozen=True)
class Job:
    """A cell with its data loaded, or with the reason that it could not be.

    Attributes:
      name: its folder under `runs/`. Runs of one identity share it, whatever their labels.
    """

    cell: Cell
    loaded: LoadedConfig | None = None
    name: str | None = None
    refusal: str | None = None


def load_jobs(cells: list[Cell]) -> list[Job]:
    """Load each source once. Sources that are refused are refused for every cell."""
    devices.reserve_cpu_devices([cell.config.compute for cell in cells])
    datasets: loading.Datasets = {}
    jobs = []
    for cell in cells:
        try:
            loaded = loading.load(cell.config, datasets)
            jobs.append(Job(cell, loaded, _name(loaded)))
        except InputError as error:
            jobs.append(Job(cell, refusal=str(error)))
    if all(job.refusal for job in jobs):
        raise InputError(jobs[0].refusal)
    return jobs


def shard_of(given: object) -> tuple[int, int]:
    """From I/N, or from that pair."""
    text = "/".join(map(str, given)) if isinstance(given, tuple | list) else str(given)
    match = re.fullmatch(r"(\d+)/(\d+)", text)
    if not match or int(match[1]) >= int(match[2]):
        raise InputError(f"{text} is no shard. Give I/N, with I from 0 to N − 1.")
    return int(match[1]), int(match[2])


def sweep(plan: Plan, out: Path, shard: tuple[int, int]) -> int:
    """Run this shard's unfinished cells, and return how many were refused or failed."""
    cells = plan.cells()
    if any(cell.config.compute.coordinator for cell in cells):
        raise InputError("A sweep does not join a cluster. Spread it over hosts with --shard I/N.")
    if shard[1] > 1:
        devices.share_gpus()
    jobs = _in_stored_folders(load_jobs(cells), out / "runs")
    _write_manifest(jobs, out)
    files.write_atomically(out / AS_RUN, tomli_w.dumps(plan.tables()))
    _drop_other_problems(jobs, out / "problems")
    # Cells that differ only in their rounds share a run, which the longest of them decides.
    ordered = {job.name or str(job.cell): job for job in jobs}
    for job in jobs:
        name = job.name or str(job.cell)
        ordered[name] = max(ordered[name], job, key=lambda job: job.cell.config.run.rounds)
    mine = list(ordered.values())[shard[0] :: shard[1]]
    done = failures = 0
    with progress.bars() as bars:
        task = bars.add_task("", total=len(mine))
        for family in _families(mine):

            def watch(line: Record, rounds: int = family[0].cell.config.run.rounds) -> None:
                bars.advance(task, 1 / rounds)

            bars.update(task, description=str(family[0].cell))
            if len(family) > 1:
                _attempt_together(family, out, watch)
            for job in family:
                if problem := job.refusal or _attempt(job, out, watch):
                    failures += 1
                    progress.console.print(f"{job.cell}: {problem}")
            done += len(family)
            bars.update(task, completed=done, description="")
    if shard[1] == 1:
        with contextlib.suppress(OSError):
            (out / "problems").rmdir()
    return failures


def _families(jobs: list[Job]) -> list[list[Job]]:
    """Jobs that differ only in seeds and floats, where those may share a program."""
    found = defaultdict(list)
    for place, job in enumerate(jobs):
        found[(job.loaded and company.family(job.loaded.config)) or place].append(job)
    return list(found.values())


def _name(loaded: LoadedConfig) -> str:
    config = loaded.config
    method = re.sub(r"\W", "_", config.method.name.rpartition(":")[2])
    length = f"-{config.run.rounds}rounds" * _stands_alone(config)
    return f"{method}-seed{config.run.seed}{length}-{loaded.digest[:12]}"


def _stands_alone(config: Config) -> bool:
    """Whether it is no part of a longer run: a schedule spans its rounds, or it has none."""
    return config.needs.total_rounds or not config.run.rounds


def _in_stored_folders(jobs: list[Job], runs: Path) -> list[Job]:
    """A job whose run is stored under another name, as by an earlier release, keeps that folder."""
    names, stored = {job.name for job in jobs}, defaultdict(list)
    for folder in (RunFolder(path) for path in sorted(runs.glob("*")) if path.name not in names):
        with contextlib.suppress(InputError):
            if description := folder.description:
                stored[upgrades.family(description["identity"])].append((folder, description))

    def placed(job: Job) -> Job:
        if job.loaded is None or (runs / str(job.name)).exists():
            return job
        config = job.cell.config
        for folder, description in stored.get(upgrades.family(job.loaded.identity), ()):
            loaded = upgrades.as_begun(job.loaded, description)
            is_same = loaded.identity == upgrades.identity_beside(description, loaded.identity)
            rounds = (folder.config or {}).get("rounds")
            if is_same and (
                rounds == config.run.rounds or not (_stands_alone(config) or rounds == 0)
            ):
                return replace(job, loaded=loaded, name=folder.path.name)
        return job

    return list(map(placed, jobs))


def _drop_other_problems(jobs: list[Job], problems: Path) -> None:
    names = {job.name for job in jobs}
    for note in problems.glob("*.txt"):
        if note.stem not in names:
            note.unlink(missing_ok=True)  # another shard may be quicker


def _write_manifest(jobs: list[Job], out: Path) -> None:
    claim(out, "sweep.json", "sweep")
    with contextlib.suppress(DamagedError):
        read_versioned(out / "sweep.json")  # refuses a newer format
    cells = [
        {
            "variant": job.cell.variant,
            "point": job.cell.point,
            "candidate": job.cell.candidate,
            "seed": job.cell.config.run.seed,
            "rounds": job.cell.config.run.rounds,
            "method": job.cell.config.method.name.rpartition("/")[2],
            "run": job.name,
            "refusal": job.refusal,
        }
        for job in jobs
    ]
    manifest = {"format_version": upgrades.FORMAT_VERSION, "cells": cells}
    files.write_atomically(out / "sweep.json", json.dumps(manifest, indent=1))


def _attempt_together(jobs: list[Job], out: Path, watch: Watcher) -> None:
    """Finish the jobs a roomful at a time. One that is refused, or fails, is left to `_attempt`."""
    waiting = deque(jobs)
    try:
        while waiting:
            _finish_roomful(waiting, out, watch)
    except OSError:
        raise
    except Exception as error:
        cause = str(error).partition("\n")[0]
        warn(f"Runs that shared a program go on alone, after {type(error).__name__}: {cause}")


def _finish_roomful(waiting: deque[Job], out: Path, watch: Watcher) -> None:
    by_program, held, room = defaultdict(list), 0, len(waiting)
    with contextlib.ExitStack() as locks:
        while waiting and held < room:
            job = waiting.popleft()
            folder = RunFolder(out / "runs" / str(job.name))
            with contextlib.suppress(InputError):
                if job.loaded and not _is_finished(job, folder):
                    experiment = runner.prepare_for(folder.path, job.loaded)
                    locks.enter_context(runner.holding(folder, experiment))
                    if not runner.is_finished(folder, experiment.config):
                        run = Run(experiment, folder)
                        by_program[id(run.program)].append(run)
                        held, room = held + 1, min(room, company.room(experiment))
        for runs in by_program.values():
            company.finish(runs, watch)


def _is_finished(job: Job, folder: RunFolder) -> bool:
    config = job.cell.config
    is_ahead = config.run.rounds < (folder.summary or {}).get("round", 0) <= len(folder.metrics)
    return is_ahead or bool(folder.config and runner.is_finished(folder, config))


def _attempt(job: Job, out: Path, watch: Watcher) -> str | None:
    """Run a job unless it is finished. What stops it goes under `problems/`, and is returned."""
    assert job.loaded is not None
    assert job.name is not None
    folder, note = RunFolder(out / "runs" / job.name), out / "problems" / f"{job.name}.txt"
    try:
        note.unlink(missing_ok=True)
        if _is_finished(job, folder):
            folder.check_same_run(job.loaded.identity, job.loaded.code)
        else:
            runner.execute(runner.prepare_for(folder.path, job.loaded), folder.path, watch)
    except InputError as error:
        problem, details = f"refused: {error}", ""
    except OSError:
        raise  # a full disk would fail every other cell too
    except Exception as error:
        problem, details = f"failed: {error!r}", traceback.format_exc()
    else:
        return None
    note.parent.mkdir(exist_ok=True)
    files.write_atomically(note, f"{problem}\n{details}")
    return problem
