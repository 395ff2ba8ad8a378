"""Tracing a run's functions on shapes alone, so that a wrong one is refused before round 1."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from lightyear_jax.compute.samples import Samples
from lightyear_jax.config.sections import EvalOptions
from lightyear_jax.core import trees
from lightyear_jax.core.errors import InputError
from lightyear_jax.host.plugins import Own
from lightyear_jax.training import losses, metrics, optimizers
from lightyear_jax.training.trainer import Trainer


def of_own_functions(trainer: Trainer, scores: EvalOptions, label_shape: tuple[int, ...]) -> None:
    train, model = trainer.options, trainer.model
    rows = model.classes + 1  # so that a value for each class is not taken for one for each sample
    logits = jax.ShapeDtypeStruct((rows, *label_shape, model.classes), jnp.float32)
    y = jax.ShapeDtypeStruct((rows, *label_shape), jnp.int32)

    def score(metric: Own, logits: jax.Array, y: jax.Array) -> object:
        samples = Samples(
            jnp.zeros((rows, 1, 1, 1)), y, jnp.array(rows), jnp.zeros(1), jnp.ones(1), chunk=rows
        )
        return metrics.score(metric, lambda x: logits, samples)

    def traced(key: str, own: Own, fn: Callable[..., Any], *shapes: Any) -> Any:
        try:
            return jax.eval_shape(fn, *shapes)
        except (jax.errors.ConcretizationTypeError, jax.errors.TracerArrayConversionError) as error:
            raise InputError(
                f"{key}: {own} is compiled, so it cannot use NumPy, or branch on its arguments. "
                "Write it with jax.numpy."
            ) from error

    if (
        isinstance(own := train.schedule, Own)
        and traced("train.schedule", own, trainer.learning_rate, 0).shape
    ):
        raise InputError(f"train.schedule: {own} must give one learning rate a round.")
    optimizers.check(train.optimizer, jax.eval_shape(trees.floats, model.shapes["params"]))
    if isinstance(loss := train.loss, Own):
        traced("train.loss", loss, partial(losses.per_sample, loss, "train.loss"), logits, y)
    for metric in (scores.metric, *scores.also):
        if isinstance(metric, Own):
            traced("eval", metric, partial(score, metric), logits, y)
