"""What a run writes into its folder, as plain values."""

import functools
import math
from importlib import metadata

import numpy as np
import tomli_w

from lightyear_jax import __version__
from lightyear_jax.config import dotted
from lightyear_jax.core.errors import InputError
from lightyear_jax.core.tasks import Task
from lightyear_jax.methods import Info
from lightyear_jax.runs.preparing import private_inputs
from lightyear_jax.runs.preparing.experiment import Experiment
from lightyear_jax.runs.storing.folder import Record

_MOST_CLASS_MIXES = 100_000


def as_toml(flat: dotted.DottedKeys) -> str:
    try:
        return tomli_w.dumps(dotted.nest(flat))
    except TypeError as error:
        raise InputError(
            f"The config cannot be stored ({error}). Give plain values only."
        ) from None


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
        "projection": experiment.config.traits.input_projection,
        "white": white,
        "mean": mean.tolist(),
        "std": std.tolist(),
        "class_mix": mixes,
        "task": dataset.task,
        "coding": dataset.coding,
        "target_scale": None if scale is None else scale.tolist(),
    }


def diagnostics(info: Info, clients: int) -> Record:
    if "present" not in info:
        return _decisions(info, clients)
    ids, present = np.asarray(info.get("cohort", np.arange(clients))), info["present"]
    order = np.argsort(ids)[: np.sum(ids < clients)]  # without the empty slots
    absent = {"absent": ids[order][~present[order]].tolist()}
    if "weights" in info:
        info = info | {"cohort": info["cohort"][order], "weights": info["weights"][order]}
    return _decisions(info, clients) | absent


def _decisions(info: Info, clients: int) -> Record:
    if {"neighbours", "accepted", "scores"} <= info.keys():
        selection = (info["neighbours"], info["accepted"], info["scores"])
        neighbours, accepted, scores = (table[:clients] for table in selection)
        rounded = scores.astype(float).round(6).tolist()
        pairs = (zip(*row, strict=True) for row in zip(neighbours.tolist(), rounded, strict=True))
        return {
            "accepted": [ids[on].tolist() for ids, on in zip(neighbours, accepted, strict=True)],
            "scores": [{id: score for id, score in row if math.isfinite(score)} for row in pairs],
        }
    if {"cohort", "weights"} <= info.keys():
        weights = [float(w) if np.isfinite(w) else None for w in info["weights"]]
        return {"cohort": info["cohort"].tolist(), "weights": weights}
    return {"best_step": info["best_step"][:clients].tolist()} if "best_step" in info else {}


@functools.cache
def versions() -> dict[str, str]:
    libraries = {
        name: metadata.version(name) for name in ("jax", "jaxlib", "flax", "optax", "numpy")
    }
    return {"lightyear_jax": __version__, **libraries}
