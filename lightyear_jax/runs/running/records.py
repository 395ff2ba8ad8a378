"""What a run writes into its folder, as plain values."""

import functools
import math
from importlib import metadata

import jax
import numpy as np
import tomli_w

from lightyear_jax import __version__
from lightyear_jax.config import dotted
from lightyear_jax.core import trees
from lightyear_jax.core.errors import InputError
from lightyear_jax.core.tasks import Task
from lightyear_jax.methods import Info
from lightyear_jax.runs.preparing import private_inputs
from lightyear_jax.runs.preparing.experiment import Experiment
from lightyear_jax.runs.storing.folder import Record

_MOST_CLASS_MIXES = 100_000
_MOST_SIZES = 100
_CHOICES = ("neighbours", "accepted", "scores")


def as_toml(flat: dotted.DottedKeys) -> str:
    try:
        return tomli_w.dumps(dotted.nest(flat))
    except TypeError as error:
        raise InputError(
            f"The config cannot be stored ({error}). Give plain values only."
        ) from None


def as_tables(flat: dotted.DottedKeys) -> Record:
    """As `config.toml` would be read, whether or not its values can be stored."""

    def plain(value: object) -> object:
        return list(map(plain, value)) if type(value) is tuple else value

    return dotted.nest({key: plain(value) for key, value in flat.items()})


def description(experiment: Experiment) -> Record:
    """What identifies a run, and what using its models without the data needs."""
    dataset, (mean, std) = experiment.loaded.dataset, experiment.arrays.statistics
    mixes, scale = None, experiment.arrays.target_scale
    if dataset.task is Task.CLASSIFICATION and experiment.method.clients <= _MOST_CLASS_MIXES:
        kinds, hands = int(dataset.y.max()) + 1, experiment.arrays.assignment.clients
        mixes = [np.bincount(dataset.y[rows], minlength=kinds).tolist() for rows in hands]
    white = private_inputs.white(dataset) if experiment.method.states_epsilon else dataset.white
    return {
        "identity": experiment.loaded.identity,
        "code": experiment.loaded.code,
        "classes": list(dataset.classes),
        "sites": dataset.client_site_names,
        "image": list(dataset.x.shape[1:]),
        "projection": experiment.config.needs.projection,
        "white": white,
        "mean": mean.tolist(),
        "std": std.tolist(),
        "class_mix": mixes,
        "sizes": _sizes(experiment),
        "task": dataset.task,
        "coding": dataset.coding,
        "target_scale": None if scale is None else scale.tolist(),
    }


def _sizes(experiment: Experiment) -> Record:
    """What a report says of the data and the model."""
    dataset, sizes = experiment.loaded.dataset, experiment.arrays.assignment.sizes
    model = experiment.method.trainer.model
    return {
        "splits": sizes.sum(1).tolist(),
        "by_client": sizes.T.tolist() if experiment.method.clients <= _MOST_SIZES else None,
        "held_out": {
            dataset.sites[site]: int(np.sum(dataset.site == site)) for site in dataset.held_out
        },
        "global_test": len(dataset.global_test),
        "patients": len(dataset.patients),
        "parameters": trees.count(model.whole.shapes["params"]),
        "trained": trees.count(model.join(model.shapes)["params"]),
    }


def diagnostics(round: int, info: Info, clients: int) -> Record:
    """All that a round recorded, with the slots of cohorts and of neighbours turned into ids."""
    line, scored = {key: info[key] for key in info if key not in ("round", "bytes_sent")}, {}
    if "present" in line:
        ids, present = line.get("cohort", np.arange(clients)), line.pop("present")
        order = np.argsort(ids)[: np.sum(ids < clients)]  # without the empty slots
        line = jax.tree.map(lambda a: a[order] if np.shape(a)[:1] == ids.shape else a, line)
        line["absent"] = ids[order][~present[order]]
    if line.keys() >= set(_CHOICES):
        neighbours, accepted, scores = (line.pop(key)[:clients] for key in _CHOICES)
        scored["accepted"] = [
            ids[on].tolist() for ids, on in zip(neighbours, accepted, strict=True)
        ]
        rows = map(zip, neighbours.tolist(), scores.astype(float).round(6).tolist())
        scored["scores"] = [{id: one for id, one in row if math.isfinite(one)} for row in rows]
    plain: Record = jax.tree.map(lambda a: np.ma.masked_invalid(a).tolist(), line)  # NaN is None
    return {"round": round} | plain | scored


@functools.cache
def versions() -> dict[str, str]:
    libraries = {
        name: metadata.version(name) for name in ("jax", "jaxlib", "flax", "optax", "numpy")
    }
    return {"lightyear_jax": __version__, **libraries}
