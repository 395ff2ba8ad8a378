"""Handing a frozen body's features to the user."""

from typing import Any

import numpy as np

from lightyear_jax.config import loading, parsing
from lightyear_jax.config.dotted import Source
from lightyear_jax.core.errors import InputError
from lightyear_jax.data.dataset import Rows, Subset
from lightyear_jax.host import machine
from lightyear_jax.models import frozen_body
from lightyear_jax.runs.placing.compiled import Programs
from lightyear_jax.runs.preparing.experiment import prepare
from lightyear_jax.runs.preparing.frozen_features import Body


def features(config: Source, *, model: Any = None, data: Any = None) -> dict[str, Rows]:
    """What the frozen body of a run's model makes of each sample of its source, in evaluation.

    The arguments are those of `run`. The result has a row for each sample, under the keys of an
    `.npz` source: `x` of [samples, width], `y`, and any `split`, `site` and `patient`.

    >>> config = {"method.name": "fedavg", "model.hidden": 6, "model.frozen": ["*", "!head"]}
    >>> found = features(config)
    >>> found["x"].shape, sorted(found)
    ((10000, 6), ['split', 'x', 'y'])
    """
    experiment = prepare(loading.load(parsing.load(config, model=model, data=data)))
    head, _ = frozen_body.cut(experiment.facts.model, None)
    if head is None or not head.needed:
        raise InputError(
            "No layer of the model works on the inputs and frozen weights alone. Freeze its first "
            'layers, as with model.frozen = ["*", "!head"].'
        )
    dataset, seed = experiment.loaded.dataset, experiment.config.run.seed
    machine.require_ram(12 * len(dataset.y) * head.width, "The features", "Freeze more layers.")
    state = Programs(experiment.method, experiment.federation(), seed).init()
    body = Body(head, state.shared["frozen"], experiment.arrays)
    if not body.takes_samples_apart():
        raise InputError("The frozen layers mix a batch's samples. Treat each sample by itself.")
    found = {"x": body.of(dataset.x, range(len(dataset.y))), "y": np.array(dataset.y)}
    named = {
        "split": ([subset.name.lower() for subset in Subset], dataset.subset),
        "site": (dataset.sites, dataset.site),
        "patient": (dataset.patients, dataset.patient),
    }
    for key, (names, codes) in named.items():
        if codes is not None and codes.any():
            found[key] = np.array([*names, ""])[codes]  # -1 stands for none
    return found
