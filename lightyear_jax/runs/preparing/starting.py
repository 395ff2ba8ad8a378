"""What `model.pretrained` gives a run: weights, and the scales that they were trained on."""

from pathlib import Path
from typing import Any

import numpy as np

from lightyear_jax.config.resolved import Config
from lightyear_jax.core.errors import InputError, warn
from lightyear_jax.core.tasks import Task
from lightyear_jax.core.trees import Tree
from lightyear_jax.data import statistics
from lightyear_jax.data.dataset import Dataset, Rows
from lightyear_jax.data.statistics import Scales
from lightyear_jax.models.adapter import Model
from lightyear_jax.models.weights import architectures, exported, published
from lightyear_jax.runs.storing import upgrades


def weights_and_scales(config: Config, dataset: Dataset, model: Model) -> tuple[Tree, Scales]:
    """The config's own scales go before those of the weights."""
    weights, (inputs, targets) = _pretrained(config, dataset, model)
    options = config.data
    given = statistics.given_targets(options, len(dataset.classes))
    is_open = options.mean is None and options.std is None
    return weights, Scales(inputs if is_open else None, targets if given is None else given)


def _pretrained(config: Config, dataset: Dataset, model: Model) -> tuple[Tree, Scales]:
    if not config.model.head.pretrained:
        return None, Scales()
    file, white = published.locate(config.model.head.pretrained), dataset.white
    if (about := upgrades.about_export(file)) is None:
        architectures.check_settings(file.parent, config.model.name, config.model.options)
        weights = published.read(file, config.model.name, model.shapes)
        stated = published.normalisation(file.parent, dataset.x.shape[-1])
        return weights, Scales(None if stated is None or white is None else stated * white)
    for key in ("columns", "alphabet"):
        theirs, ours = about["coding"].get(key), dataset.coding.get(key)
        if theirs and ours and repr(theirs) != repr(ours):  # the order counts
            raise InputError(
                f"{file} was trained on the {key} {theirs!r}, and the data has {ours!r}. "
                "Make them the same, in the same order."
            )
    theirs = about["classes"] if about["task"] == dataset.task else []
    if about["task"] == dataset.task == Task.NEXT_TOKEN:  # a token is itself in any data
        theirs = list(dataset.classes)
    weights, order = exported.read(file, model, theirs, dataset.classes)
    targets = None
    if order and about["target_scale"]:
        targets = np.array(about["target_scale"], np.float32)[:, order]
    return weights, Scales(_of_inputs(file, about, dataset, white), targets)


def _of_inputs(
    file: Path, about: dict[str, Any], dataset: Dataset, white: int | None
) -> Rows | None:
    stated = np.array([about["mean"], about["std"]])
    windows = [coding.get("window") for coding in (about["coding"], dataset.coding)]
    if dataset.inputs == "tokens":
        return None
    if white and about["white"] and windows[0] == windows[1]:
        return np.asarray(stated * white / about["white"])
    if white is None and about["white"] is None:
        return stated
    warn(
        f"{file} was trained on another scale or window than the data has, so the data's own mean "
        "and deviation are used. To choose, set data.mean and data.std."
    )
    return None
