"""Runs' numbers as TensorBoard scalars, with the round as the step."""

import contextlib
import re
from pathlib import Path

from lightyear_jax.host import extras
from lightyear_jax.reporting import results
from lightyear_jax.reporting.results import Run


def clear(folder: Path) -> None:
    """Remove the scalars of an earlier report, and the folders that they leave empty."""
    for stale in folder.glob("* seed */events.out.tfevents.*"):
        stale.unlink()
    for emptied in (*folder.glob("* seed *"), folder):
        with contextlib.suppress(OSError):
            emptied.rmdir()


def write(runs: list[Run], folder: Path) -> None:
    """A folder a run, in place of those of an earlier report."""
    library = extras.library("tensorboardX", "tensorboard", "--tensorboard")
    clear(folder)
    for index, run in enumerate(runs):
        if not run.lines:
            continue
        cell = results.text({**results.labels_of(run), **run.entry["candidate"]})
        name = re.sub(r"[^\w.+ -]", "_", cell).encode()[:200].decode(errors="ignore")
        with library.SummaryWriter(str(folder / f"{index} {name} seed {run.entry['seed']}")) as log:
            for line in run.lines:
                for key, value in results.numbers(line).items():
                    if key != "round":
                        log.add_scalar(key, value, line["round"])
