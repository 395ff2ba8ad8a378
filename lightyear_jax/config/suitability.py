"""Which losses, metrics, attacks and models have a meaning for the data."""

from typing import Any, NamedTuple

import numpy as np

from lightyear_jax.config.choices import Choice
from lightyear_jax.config.resolved import Config
from lightyear_jax.core.errors import InputError
from lightyear_jax.core.tasks import Task
from lightyear_jax.data import labels
from lightyear_jax.data.dataset import Dataset, Subset
from lightyear_jax.models.catalogue import MODELS, READERS
from lightyear_jax.stages.attacks.catalogue import ATTACKS


class _Choices(NamedTuple):
    """The first of each is the default."""

    metrics: tuple[Any, ...]
    losses: tuple[Any, ...]


_ENTROPIES = ("cross_entropy", "focal")
_CHOICES = {
    Task.CLASSIFICATION: _Choices(("accuracy", "balanced_accuracy", "auroc", "f1"), _ENTROPIES),
    Task.SEGMENTATION: _Choices(
        ("dice", "accuracy", "balanced_accuracy", "f1"), (*_ENTROPIES, "dice", "cross_entropy_dice")
    ),
    Task.MULTILABEL: _Choices(("auroc", "accuracy", "f1"), _ENTROPIES),
    Task.REGRESSION: _Choices(("mae", "rmse", "r2"), ("squared", "absolute", "huber")),
    Task.NEXT_TOKEN: _Choices(("perplexity", "accuracy"), _ENTROPIES),
}


def settled(config: Config, dataset: Dataset) -> dict[str, Any]:
    """The tables that the task decides: its own metric and loss, and the logit of a target."""
    choices, train = _CHOICES[dataset.task], config.train
    if "train.loss" not in config.given and train.loss not in choices.losses:
        train = train.replace(loss=choices.losses[0])
    scores = config.eval.replace(metric=config.eval.metric or choices.metrics[0])
    model = config.model
    if dataset.task is Task.NEXT_TOKEN and model.name == "lstm":
        model = Choice(model.head, model.options | {"every_position": True}, model.part)
    attack = _timed(config, _aimed(config, dataset))
    return {"train": train, "eval": scores, "model": model, "attack": attack}


def check(config: Config, dataset: Dataset) -> None:
    _check_labels(config, dataset)
    _check_inputs(config, dataset)


def _aimed(config: Config, dataset: Dataset) -> Choice[Any, Any]:
    """A built-in attack gets the logit of its target, and the config that class's own label."""
    attack = config.attack
    if attack.name not in ATTACKS or "target" not in attack.options:
        return attack
    place = 0
    if "attack.target" in config.given and dataset.task.picks_one_class:
        place = labels.place_of(attack.options["target"], dataset, "attack.target")
    options = attack.options | {"target": labels.as_typed(dataset.classes[place])}
    return Choice(attack.head, options, attack.part.replace(target=place))


def _timed(config: Config, attack: Choice[Any, Any]) -> Choice[Any, Any]:
    """A built-in attack turns halfway through its rounds, and strikes in the last."""
    if attack.name not in ATTACKS:
        return attack
    last = min(attack.head.stop or config.run.rounds, config.run.rounds) or 1
    rounds = {"turn": (attack.head.start + last) // 2, "strike": last}
    unset = {
        k: v for k, v in rounds.items() if k in attack.options and f"attack.{k}" not in config.given
    }
    return attack.with_options(unset)


def _check_labels(config: Config, dataset: Dataset) -> None:
    task, loss, weights = dataset.task, config.train.loss, config.train.class_weights
    (metrics, losses), has = _CHOICES[task], f"The data has {task.labels}"
    for metric in (config.eval.metric, *config.eval.also):
        if isinstance(metric, str) and metric not in metrics:
            raise InputError(
                f"{has}, so {metric} does not apply. In [eval], use {' or '.join(metrics)}."
            )
    if isinstance(loss, str) and loss not in losses:
        needed = next(other for other, choices in _CHOICES.items() if loss in choices.losses)
        raise InputError(f"train.loss = {loss} needs {needed.labels}. Use {' or '.join(losses)}.")
    if weights != "none" and task is Task.REGRESSION:
        raise InputError(f"{has}, and no classes to weight. Unset train.class_weights.")
    if isinstance(weights, tuple):
        _check_weights(weights, dataset)
    if config.data.target_mean is not None and task is not Task.REGRESSION:
        raise InputError(f"{has}. Unset data.target_mean and data.target_std.")
    if config.eval.cases and task is not Task.SEGMENTATION:
        raise InputError(f"{has}, and eval.cases stores masks. Unset it.")
    if config.attack.part.needs_classes and not task.picks_one_class:
        raise InputError(
            f"{has}, and {config.attack.name} needs one class a sample or a pixel. "
            "Choose another attack.name, such as label_flip."
        )


def _check_weights(weights: tuple[float, ...], dataset: Dataset) -> None:
    if len(weights) != len(dataset.classes):
        raise InputError(
            f"train.class_weights has {len(weights)} numbers. Give {len(dataset.classes)}: one "
            f"for each of {labels.listed(dataset)}."
        )
    is_classification = dataset.task is Task.CLASSIFICATION
    held = np.unique(dataset.y[dataset.rows(Subset.TRAIN)]) if is_classification else slice(None)
    if not np.array(weights)[held].any():
        raise InputError(
            "train.class_weights is 0 for every class that is trained on, so nothing would be "
            "learnt. Give one of them a weight above 0."
        )


def _check_inputs(config: Config, dataset: Dataset) -> None:
    name, inputs = config.model.name, dataset.inputs
    if name in MODELS and name not in READERS[inputs]:
        raise InputError(
            f"The data is {inputs}, which {name} cannot read. "
            f"Set model.name to {' or '.join(READERS[inputs][:3])}, or to a model of your own."
        )
    if inputs != "tokens":
        return
    for_pixels = {
        "train.augment": config.train.augment,
        "method.projection": config.needs.projection,
        "data.mean": config.data.mean is not None,
        "data.std": config.data.std is not None,
    }
    for key in filter(for_pixels.get, for_pixels):
        raise InputError(f"The data is tokens, and {key} acts on pixels. Unset it.")
