"""Our side of the benchmarks of whole rounds."""

import tempfile
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.harness import Figures, seconds, steady, trial
from lightyear_jax import build
from lightyear_jax.config import loading, parsing
from lightyear_jax.core import keys
from lightyear_jax.runs.placing.compiled import Programs
from lightyear_jax.runs.preparing.experiment import prepare
from lightyear_jax.runs.running import runner

wait = jax.block_until_ready


def machine() -> Figures:
    matrix, product = jnp.ones((3072, 3072)), jax.jit(jnp.matmul)
    rate = 2 * 3072**3 / steady(lambda: wait(product(matrix, matrix)))
    return {"rate": rate, "device": jax.devices()[0].device_kind, "jax": jax.__version__}


def first_round(settings: dict[str, Any], rounds: int = 1, data: Any = None) -> Figures:
    """Or the first few `rounds` together, where their cohorts differ in size."""
    programs = Programs(*build(settings, data=data), seed=0)
    compile_seconds, step = seconds(programs.stepper, programs.init())

    def run(state: Any) -> None:
        for _ in range(rounds):
            state = wait(step(state))[0]

    timed = trial(run, lambda: (wait(programs.init()),))
    return {"compile": compile_seconds, "trials": {"round": {"": timed}}}


def export_round(settings: dict[str, Any], file: str) -> Figures:
    """Save all that the peer needs to repeat the first round, and our result of it."""
    method, federation = build(settings | {"compute.devices": 1})  # so that no client is padding
    programs = Programs(method, federation, seed=0)
    state = programs.init()
    start, shapes = _as_matrix(method.client_models(state)["params"])
    state, info = programs.stepper(state)(state)
    train, epochs = federation.train, method.trainer.options.epochs
    arrays = {
        "orders": batch_orders(method, federation),
        "start": start,
        "ours": _as_matrix(method.client_models(state)["params"])[0],
        "cohort": info.get("cohort", federation.ids),
    }
    held_out = federation.shared_validation or federation.validation
    for name, split in {"train": train, "validation": held_out}.items():
        x = (np.float32(split.x) - float(train.mean[0, 0])) / float(train.std[0, 0])
        arrays |= {f"{name}_x": x, f"{name}_y": np.int64(split.y), f"{name}_size": split.size}
    if federation.graph is not None:
        arrays["neighbours"] = federation.graph.neighbours[0]
    np.savez(file, **arrays)
    trained = int(epochs * train.size[arrays["cohort"]].sum())
    return {"shapes": shapes, "trained": trained, "validated": int(held_out.size.sum())}


def batch_orders(method: Any, federation: Any) -> jax.Array:
    """[clients, epochs, capacity]: the order of each client's images in the first round."""
    train, key = federation.train, keys.derive(jax.random.key(0), "train", 0)

    def order(client: jax.Array, epoch: jax.Array) -> jax.Array:
        own = jax.random.fold_in(jax.random.fold_in(key, client), epoch)
        return keys.shuffled(keys.derive(own, "order"), train.size[client], train.capacity)

    epochs = jnp.arange(method.trainer.options.epochs)
    return jax.vmap(jax.vmap(order, (None, 0)), (0, None))(federation.ids, epochs)


def _as_matrix(stack: Any) -> tuple[np.ndarray, list[tuple[int, ...]]]:
    """[clients, parameters], with convolution filters in PyTorch's channels-last order."""
    leaves = [np.array(leaf) for leaf in jax.tree.leaves(stack)]
    leaves = [np.moveaxis(leaf, 4, 1) if leaf.ndim == 5 else leaf for leaf in leaves]
    matrix = np.concatenate([leaf.reshape(len(leaf), -1) for leaf in leaves], axis=1)
    return matrix, [leaf.shape[1:] for leaf in leaves]


def whole_run(settings: dict[str, Any]) -> Figures:
    """A run with its evaluation and checkpoint, beside the memory that `check` predicts."""
    experiment = prepare(loading.load(parsing.load(settings)))
    with tempfile.TemporaryDirectory() as folder:
        lines = runner.execute(experiment, folder).metrics
    time = float(np.median([line["seconds"] for line in lines]))
    return {"steady": time, "predicted": experiment.footprint.process}
