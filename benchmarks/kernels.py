"""Our side of the kernel benchmarks, and neural-tangents'."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

from benchmarks.harness import Figures, seconds, steady, trial
from lightyear_jax import build
from lightyear_jax.core import trees
from lightyear_jax.data import sources
from lightyear_jax.data.options import DataOptions
from lightyear_jax.kernels import empirical_ntk, evolve
from lightyear_jax.models.zoo.resnet import ResNet18
from lightyear_jax.models.zoo.small import CNN, MLP

MODELS = {"mlp": MLP(10, 100), "cnn": CNN(10, (8, 16), 32), "resnet": ResNet18(10)}


def _problem(model: str, samples: int) -> tuple[Any, jax.Array, jax.Array]:
    dataset = sources.load("fashion_mnist_mini", DataOptions())
    x = np.float32((dataset.x[:samples] / 255 - 0.2860) / 0.3530)
    if model == "resnet":
        x = np.pad(x, [(0, 0), (2, 2), (2, 2), (0, 0)], "reflect").repeat(3, axis=3)
    variables = jax.jit(MODELS[model].init)(jax.random.key(0), x[:1])
    return variables, *jax.device_put((x, dataset.y[:samples]))


def _timed(fn: Callable[..., Any], *arguments: Any) -> tuple[Figures, Any]:
    compile_seconds, compiled = seconds(lambda: jax.jit(fn).lower(*arguments).compile())
    time = steady(lambda: jax.block_until_ready(compiled(*arguments)))
    return {"compile": compile_seconds, "steady": time}, compiled(*arguments)


def kernel(model: str, samples: int, backend: str | int, file: str) -> Figures:
    """`backend` is one of ours, or the number of an implementation in neural-tangents."""
    variables, x, _ = _problem(model, samples)
    if isinstance(backend, int):
        from benchmarks.neural_tangents_peer import ntk_of

        figures, matrix = _timed(ntk_of(MODELS[model], backend), variables, x)
    else:
        figures, matrix = _timed(
            partial(empirical_ntk, MODELS[model], backend=backend), variables, x
        )
    np.save(file, matrix)
    return figures


def export(model: str, samples: int, file: str) -> Figures:
    variables, x, _ = _problem(model, samples)
    np.savez(file, **trees.named_leaves(variables), x=x)
    return {}


def real_sizes(settings: dict[str, Any]) -> Figures:
    """The updates of an NTK-DFL round alone, each compiled for exactly its neighbourhood."""
    method, federation = build(settings | {"compute.devices": 1})
    train, (neighbours, mask) = federation.train, federation.graph.at(0)
    variables = trees.take(method.client_models(method.init(jax.random.key(0), federation)), 0)
    of_client = [trees.take(train, k).batch(slice(size)) for k, size in enumerate(train.size)]
    pools = [
        [np.concatenate(rows) for rows in zip(*(of_client[j] for j in [k, *ids]), strict=True)]
        for k, ids in enumerate(row[used] for row, used in zip(neighbours, mask, strict=True))
    ]
    pools, step = jax.device_put(pools), jax.jit(partial(evolve, MODELS["mlp"]))
    work = trial(lambda: [jax.block_until_ready(step(variables, *pool)) for pool in pools])
    work()
    return {"trials": {"round": {"": work}}}


def update(samples: int, file: str) -> Figures:
    """One client's NTK-DFL update, saved with its inputs for the peer."""
    variables, x, y = _problem("mlp", samples)
    figures, (evolved, info) = _timed(partial(evolve, MODELS["mlp"]), variables, x, y)
    start, ours = (
        np.concatenate(list(map(np.ravel, jax.tree.leaves(v)))) for v in (variables, evolved)
    )
    np.savez(file, start=start, ours=ours, x=x, y=np.int64(y))
    shapes = [leaf.shape for leaf in jax.tree.leaves(variables)]
    return {**figures, "shapes": shapes, "evaluations": int(info["evaluations"])}
