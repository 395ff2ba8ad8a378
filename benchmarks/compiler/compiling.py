"""Compiling one round for the cards. It runs in a process that has the compiler's wheels."""

import math
import re
import time
import tomllib
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from benchmarks.compiler import arithmetic, card, hlo
from benchmarks.compiler.rounds import ROUNDS, Round
from benchmarks.harness import ROOT, Figures
from lightyear_jax import kernels
from lightyear_jax.config import dotted, loading, parsing
from lightyear_jax.data import splits
from lightyear_jax.data.dataset import Subset
from lightyear_jax.methods.rounds.method import layout
from lightyear_jax.models.zoo.small import MLP
from lightyear_jax.runs.placing.compiled import Programs, compiled_together
from lightyear_jax.runs.preparing.experiment import Experiment, prepare

KERNEL_SIDE = 20_000


def paper_round(name: str, cards: int, changes: dict[str, Any], keep: str | None) -> Figures:
    round = ROUNDS[name]
    with card.standing_in(cards):
        experiment = _prepared(round, cards, changes)
        figures = _of_experiment(experiment, keep)
    return figures | {"needed": round.needed(experiment.arrays.assignment.sizes.tolist())}


def small_rounds(settings: list[dict[str, Any]], cards: int) -> Figures:
    """Of any configs, on the bundled images unless they name others."""
    with card.standing_in(cards):
        configs = (parsing.load(one | _on(cards)) for one in settings)
        return {"rounds": [_of_experiment(prepare(loading.load(one))) for one in configs]}


def empirical_ntk(matmul: Any, cards: int, keep: str | None) -> Figures:
    """Of NTK-DFL's MLP."""
    model, devices = MLP(10, 100), card.cards(cards)
    x = jax.ShapeDtypeStruct((KERNEL_SIDE, 28, 28, 1), np.float32)
    everywhere = NamedSharding(Mesh(np.array(devices), ("rows",)), PartitionSpec())
    arguments = _placed(everywhere, (jax.eval_shape(model.init, jax.random.key(0), x), x))

    def kernel(variables: Any, x: Any) -> Any:
        among = devices if cards > 1 else None
        return kernels.empirical_ntk(model, variables, x, devices=among, matmul=matmul)

    started = time.process_time()
    with mock.patch("jax.default_backend", return_value="gpu"):
        compiled = jax.jit(kernel).lower(*arguments).compile()
    needed = KERNEL_SIDE**2 * 984 + KERNEL_SIDE * arithmetic.forward(arithmetic.mlp())
    return _figures(compiled, arguments, started, keep, lambda _: None) | {"needed": needed}


def _on(cards: int) -> dict[str, Any]:
    compute = {"path": "accelerator", "devices": cards, "memory": card.USABLE / 1e9}
    return {f"compute.{key}": value for key, value in compute.items()}


def _prepared(round: Round, cards: int, changes: dict[str, Any]) -> Experiment:
    rng = np.random.default_rng(0)
    x = rng.integers(256, size=(round.source, *round.image), dtype=np.uint8)
    y = rng.integers(round.classes, size=x.shape[:3] if round.has_masks else len(x))
    text = (ROOT / "experiments" / f"{round.file}.toml").read_text() if round.file else ""
    tables = {k: v for k, v in tomllib.loads(text).items() if k not in ("grid", "variants")}
    settings = dotted.flatten(tables) | {"data.mean": 0.5, "data.std": 0.3}
    for key in ("source", "leaf_client", "mask_threshold"):
        settings.pop(f"data.{key}", None)
    if round.sites:
        settings |= {"data.clients": len(round.sites), "data.partition": "iid"}
    settings |= round.settings | _on(cards) | changes
    loaded = loading.load(parsing.load(settings, data=(x, y)))
    if not round.sites:
        return prepare(loaded)
    shares = np.array(loaded.config.data.split) / sum(loaded.config.data.split)
    hands = {
        size: [np.arange(part) % len(x) for part in np.rint(size * shares).astype(int)]
        for size in set(round.sites)
    }
    by_split = ([hands[size][subset] for size in round.sites] for subset in Subset)
    with mock.patch.object(splits, "assign", return_value=splits.Assignment(*by_split, y[:0])):
        return prepare(loaded)


def _of_experiment(experiment: Experiment, keep: str | None = None) -> Figures:
    programs = Programs(experiment.method, experiment.federation(), 0)
    axis = experiment.arrays.axis
    state = jax.tree.map(_placed, layout(axis), programs.state_shapes())
    started = time.process_time()
    if runs := experiment.config.compute.runs:
        compiled = compiled_together([programs] * runs, (state,) * runs)
    else:
        compiled = programs.compiled_step(state)
    figures = _figures(compiled, (state, programs.federation), started, keep, _runs(experiment))
    return figures | {"plan": experiment.footprint.device}


def _placed(sharding: Any, tree: Any) -> Any:
    return jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding), tree)


def _runs(experiment: Experiment) -> hlo.Runs:
    """How many chunks of each group a card trains, in the mean over random cohorts."""
    arrays, method = experiment.arrays, experiment.method
    profile, cards = arrays.profile(Subset.TRAIN), arrays.axis.mesh.size
    if profile is None or not 1 < method.clients_at_once < method.clients:
        return lambda place: None
    rng, length = np.random.default_rng(0), -(-method.clients_at_once // cards)
    sizes = arrays.assignment.sizes[Subset.TRAIN]
    cohorts = np.array([rng.choice(sizes, length, replace=False) for _ in range(1000)])
    chunks, above = {}, 0
    for group in reversed(profile.overall):
        members = ((above < cohorts) & (cohorts <= group.capacity)).sum(1)
        width = profile._width(group, length, arrays.axis.chunk, is_sampled=True)
        chunks[str(group.capacity)], above = np.ceil(members / width).mean(), group.capacity
    return lambda place: chunks.get("".join(re.findall(r"up_to_(\d+)_rows", place)))


def _figures(
    compiled: Any, arguments: Any, started: float, keep: str | None, runs: hlo.Runs
) -> Figures:
    seconds, sizes, text = (
        time.process_time() - started,
        compiled.memory_analysis(),
        compiled.as_text(),
    )
    if keep:
        Path(keep).write_text(text)
    resting = sum(
        math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize
        for leaf in {id(leaf): leaf for leaf in jax.tree.leaves(arguments)}.values()
    )
    temporaries = sizes.temp_size_in_bytes
    return {
        "compile": seconds,
        "temporaries": temporaries,
        "peak": resting + temporaries + sizes.output_size_in_bytes - sizes.alias_size_in_bytes,
        "launches": hlo.Program(text).launches(runs),
    }
