"""Runs' numbers as TensorBoard scalars, with the round as the step."""

import re
from pathlib import Path

from lightyear_jax.host import extras
from lightyear_jax.report import results
from lightyear_jax.report.results import Run


def write(runs: list[Run], folder: Path) -> None:
    """A folder a run, in place of those of an earlier report."""
    library = extras.library("tensorboardX", "tensorboard", "--tensorboard")
    for stale in folder.glob("*/events.out.tfevents.*"):
        stale.unlink()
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
