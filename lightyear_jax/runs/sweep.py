"""Running a sweep's cells into one folder, which several processes may share."""

import contextlib
import json
import re
import traceback
from dataclasses import dataclass
from pathlib import Path

from lightyear_jax.config import loading
from lightyear_jax.config.grid import Cell
from lightyear_jax.config.loading import LoadedConfig
from lightyear_jax.core.errors import InputError, warn
from lightyear_jax.host import files, progress
from lightyear_jax.runs import devices, runner
from lightyear_jax.runs.experiment import prepare
from lightyear_jax.runs.folder import (
    FORMAT_VERSION,
    DamagedError,
    Record,
    RunFolder,
    claim,
    read_versioned,
)


@dataclass(frozen=True)
class Job:
    """A cell with its data loaded, or with the reason that it could not be."""

    cell: Cell
    loaded: LoadedConfig | None
    refusal: str | None

    @property
    def name(self) -> str | None:
        """Its folder under `runs/`. Runs of one identity share it, whatever their labels."""
        if self.loaded is None:
            return None
        config = self.cell.config
        method = re.sub(r"\W", "_", config.method.name.rpartition(":")[2])
        return f"{method}-seed{config.run.seed}-{self.loaded.digest[:12]}"


def load_jobs(cells: list[Cell]) -> list[Job]:
    """Load each source once. Sources that are refused are refused for every cell."""
    devices.reserve_cpu_devices([cell.config.compute for cell in cells])
    loaded: loading.Datasets = {}
    jobs = []
    for cell in cells:
        try:
            job = Job(cell, loading.load(cell.config, loaded), None)
            _ = job.name  # reads the files that the config names
        except InputError as error:
            job = Job(cell, None, str(error))
        jobs.append(job)
    if all(job.refusal for job in jobs):
        raise InputError(jobs[0].refusal)
    return jobs


def sweep(cells: list[Cell], out: Path, shard: tuple[int, int] = (0, 1)) -> int:
    """Run this shard's unfinished cells, and return how many were refused or failed."""
    if any(cell.config.compute.coordinator for cell in cells):
        raise InputError("A sweep does not join a cluster. Spread it over hosts with --shard I/N.")
    if shard[1] > 1:
        devices.share_gpus()
    jobs = load_jobs(cells)
    _write_manifest(jobs, out)
    # Cells that differ only in their rounds share a run, which the longest of them decides.
    ordered = {job.name or str(job.cell): job for job in jobs}
    for job in jobs:
        name = job.name or str(job.cell)
        config, other = job.cell.config, ordered[name].cell.config
        if config.traits.uses_total_rounds and config.run.rounds != other.run.rounds:
            warn(
                f"{config.method.name}'s schedule depends on the total number of rounds, and cells "
                "that differ only in that share the longest run. Give each length its own --out."
            )
        ordered[name] = max(ordered[name], job, key=lambda job: job.cell.config.run.rounds)
    mine = list(ordered.values())[shard[0] :: shard[1]]
    failures = 0
    with progress.bars() as bars:
        task = bars.add_task("", total=len(mine))
        for done, job in enumerate(mine):
            bars.update(task, description=str(job.cell))

            def watch(line: Record, done: int = done, job: Job = job) -> None:
                bars.update(task, completed=done + line["round"] / job.cell.config.run.rounds)

            if problem := job.refusal or _attempt(job, out, watch):
                failures += 1
                progress.console.print(f"{job.cell}: {problem}")
            bars.update(task, completed=done + 1, description="")
    return failures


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
    manifest = {"format_version": FORMAT_VERSION, "cells": cells}
    files.write_atomically(out / "sweep.json", json.dumps(manifest, indent=1))


def _attempt(job: Job, out: Path, watch: runner.Watcher) -> str | None:
    """Run a job unless it is finished. What stops it goes under `problems/`, and is returned."""
    assert job.loaded is not None
    assert job.name is not None
    folder, note = RunFolder(out / "runs" / job.name), out / "problems" / f"{job.name}.txt"
    rounds = job.cell.config.run.rounds
    try:
        note.unlink(missing_ok=True)
        is_ahead = rounds < (folder.summary or {}).get("round", 0) <= len(folder.metrics)
        if is_ahead or (folder.config and runner.is_finished(folder, rounds)):
            folder.check_same_run(job.loaded.identity, job.loaded.code)
        else:
            runner.execute(prepare(job.loaded), folder.path, watch)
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
