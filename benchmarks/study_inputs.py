"""Our side of the studies' benchmarks: what the peers start from."""

from typing import Any

import jax
import numpy as np

from benchmarks import rounds
from benchmarks.device.cases import CASES, PFL
from benchmarks.device.ours import bundled_images
from benchmarks.harness import Figures
from lightyear_jax import build
from lightyear_jax.config import loading, parsing
from lightyear_jax.core import trees
from lightyear_jax.data.dataset import Subset
from lightyear_jax.models.weights import published
from lightyear_jax.runs.placing.compiled import Programs
from lightyear_jax.runs.preparing.experiment import prepare

_TRAIN, _TEST = 2698, 468


def for_a_head(settings: dict[str, Any], data: str, splits: str) -> Figures:
    """A small medical set's worth of grey images of 64², and each client's rows of them."""
    x, y = bundled_images(_TRAIN + _TEST, 32, 1)
    x = x[..., 0].repeat(2, 1).repeat(2, 2)
    np.savez(data, x=x[:_TRAIN], y=y[:_TRAIN], x_test=x[_TRAIN:], y_test=y[_TRAIN:])
    hands = prepare(loading.load(parsing.load(settings | {"data.source": data}))).arrays.assignment
    rows = {
        f"{subset.name.lower()}_{client}": np.int64(hand)
        for subset in Subset
        for client, hand in enumerate(hands.splits[subset])
    }
    np.savez(splits, **rows)
    return {"weights": str(published.locate(settings["model.pretrained"]))}


def pfl_round() -> Figures:
    return rounds.first_round(CASES[PFL].settings, data=bundled_images(50_000, 32, 3))


def for_pfl(file: str) -> Figures:
    """The first cohort's images in the order of their batches, and the round without dropout."""
    settings = CASES[PFL].settings | {"model.dropout": 0.0, "compute.devices": 1}
    method, federation = build(settings, data=bundled_images(50_000, 32, 3))
    programs = Programs(method, federation, seed=0)
    state = programs.init()
    start = jax.tree.map(np.array, method.global_model(state))
    state, info = programs.stepper(state)(state)
    orders = rounds.batch_orders(method, federation)
    batches = [trees.take(federation.train, id).batch(orders[id, 0]) for id in info["cohort"]]
    x, y = map(np.stack, zip(*batches, strict=True))
    models = trees.named_leaves({"start": start, "ours": method.global_model(state)})
    np.savez(file, x=x, y=np.int64(y), **models)
    return {}
