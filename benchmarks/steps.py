"""Our side of the benchmarks of models: training inside a round, and a run's evaluation."""

from typing import Any

import jax
import numpy as np

from benchmarks.harness import Figures, trial
from lightyear_jax.config import loading, parsing
from lightyear_jax.core import trees
from lightyear_jax.runs.evaluating import evaluation
from lightyear_jax.runs.placing.compiled import Programs
from lightyear_jax.runs.preparing.experiment import prepare


def model(settings: dict[str, Any], side: int, masks: bool, file: str | None) -> Figures:
    """`file` gets, for the peer, the first client's weights and samples, and some of its logits."""
    rng = np.random.default_rng(0)
    count = settings["data.clients"] * settings["data.samples_per_client"]
    x = rng.integers(256, size=(count, side, side, 3), dtype=np.uint8)
    y = rng.integers(10, size=(count, side, side) if masks else count, dtype=np.uint8)
    experiment = prepare(loading.load(parsing.load(settings, data=(x, y))))
    programs = Programs(experiment.method, experiment.federation(), seed=0)
    held, steps = [programs.init()], []

    def compile_round() -> None:
        jax.clear_caches()
        steps.append(programs.stepper(held[0]))

    def train() -> None:
        held[0] = jax.block_until_ready(steps[0](held[0])[0])

    def evaluate() -> None:
        if evaluation.evaluate(experiment, programs, held[0]).get("diverged"):
            raise SystemExit("The model diverged.")

    evaluate()
    if file:
        _save(experiment.method, programs, held[0], file)
    tasks = {"compile": compile_round, "training": train, "evaluation": evaluate}
    return {"trials": {task: {"": trial(work)} for task, work in tasks.items()}}


def _save(method: Any, programs: Programs, state: Any, file: str) -> None:
    federation = programs.federation
    stacks = (state.per_client["model"], federation.train, federation.validation, federation.test)
    variables, *splits = trees.take(jax.device_get(stacks), 0)
    (x, y), *others = (split.batch(slice(split.size)) for split in splits)
    logits = method.trainer.model.logits(variables, x[:2])
    held_out = np.concatenate([images for images, _ in others])
    arrays = {"x": x, "y": np.int64(y), "held_out": held_out, "logits": logits}
    np.savez(file, **trees.named_leaves(variables), **arrays)
