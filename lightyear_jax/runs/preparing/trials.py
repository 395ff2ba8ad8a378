"""Trying a user's functions out, mostly on shapes alone, so that a wrong one is refused early."""

import inspect
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np

from lightyear_jax.compute.samples import Samples
from lightyear_jax.config.sections import EvalOptions
from lightyear_jax.core import trees
from lightyear_jax.core.errors import InputError, refusing
from lightyear_jax.core.tasks import Task
from lightyear_jax.data.dataset import Rows
from lightyear_jax.host import plugins
from lightyear_jax.host.plugins import Own
from lightyear_jax.models.adapter import Model
from lightyear_jax.stages import Attack, Stage
from lightyear_jax.training import losses, metrics, optimizers
from lightyear_jax.training.server_optimizer import ServerOptimizer
from lightyear_jax.training.trainer import Trainer

_HOOKS = (
    *("check", "resolve", "init", "apply", "message_bytes"),
    *("observe", "forge", "tailor", "poison", "measure"),
    *("first_plan", "replan", "steer"),
)
_NOT_TRACEABLE = (jax.errors.ConcretizationTypeError, jax.errors.TracerArrayConversionError)


def of_own_functions(
    trainer: Trainer, server: ServerOptimizer | None, scores: EvalOptions, labels: Rows
) -> None:
    train, model = trainer.options, trainer.model
    rows = model.classes + 1  # so that a value for each class is not taken for one for each sample
    y = _batch_like(labels, rows)
    shape = (*y.shape, model.classes) if Task.of(y).picks_one_class else y.shape
    logits = jax.ShapeDtypeStruct(shape, jnp.float32)

    def score(metric: Own, logits: jax.Array, y: jax.Array) -> object:
        samples = Samples(
            jnp.zeros((rows, 1, 1, 1)), y, jnp.array(rows), jnp.zeros(1), jnp.ones(1), chunk=rows
        )
        return metrics.score(metric, lambda x: logits, samples)

    own = train.schedule
    if isinstance(own, Own) and _traced("train.schedule", own, trainer.learning_rate, 0).shape:
        raise InputError(f"train.schedule: {own} must give one learning rate a round.")
    trained = model.join(model.shapes)["params"]
    optimizers.check(train.optimizer, jax.eval_shape(trees.floats, trained))
    if server:
        shared = jax.eval_shape(trees.floats, model.shapes["params"])
        optimizers.check(server.optimizer, shared, "server.optimizer")
    if isinstance(loss := train.loss, Own):
        _traced("train.loss", loss, partial(losses.per_sample, loss, "train.loss"), logits, y)
    for metric in (scores.metric, *scores.also):
        if isinstance(metric, Own):
            _traced("eval", metric, partial(score, metric), logits, y)


def of_stage(stage: Stage, model: Model, labels: Rows) -> None:
    base, name = Attack if isinstance(stage, Attack) else Stage, type(stage).__name__
    for hook, declared in inspect.getmembers(base, inspect.isfunction):
        if hook in _HOOKS:
            _, *arguments = inspect.signature(declared).parameters
            if not plugins.accepts(getattr(stage, hook), arguments):
                raise InputError(
                    f"{name}.{hook} must take (self, {', '.join(arguments)}). Change it."
                )
    stage.check(model)
    if isinstance(stage, Attack) and stage.poisons_data:
        x = jax.ShapeDtypeStruct((2, *model.input_shape), model.example.dtype)
        y = _batch_like(labels, 2)

        def poison(x: jax.Array, y: jax.Array) -> object:
            return stage.briefed(stage.first_plan(model), jnp.array(0)).poison(x, y, model.classes)

        poisoned = _traced("attack", name, poison, x, y)
        with refusing(f"{name}.poison must return (x, y), shaped as they came."):
            chex.assert_trees_all_equal_shapes(jax.tree.leaves(poisoned), [x, y])


@lru_cache(maxsize=8)  # a sweep's runs share their model
def of_causality(model: Model, vocabulary: int) -> None:
    """A model that sees the token which it is to predict would score a perplexity near 1."""
    row = np.arange(*model.input_shape) % vocabulary
    half = len(row) // 2
    other = np.r_[row[:half], (row[half:] + 1) % vocabulary]

    @jax.jit
    def first_logits(x: jax.Array) -> jax.Array:
        return model.forward(model.init(jax.random.key(0)), x, None)[0][:, :half]

    one, two = np.asarray(first_logits(np.stack([row, other]).astype(np.int32)), float)
    if np.abs(one - two).max() > 1e-4 * np.abs(one).max():
        raise InputError(
            "The model's logits at a position depend on later tokens, which it is to predict. "
            "Give its attention a causal mask, such as flax.linen.make_causal_mask."
        )


def _batch_like(labels: Rows, rows: int) -> jax.ShapeDtypeStruct:
    dtype = jnp.int32 if Task.of(labels).picks_one_class else labels.dtype
    return jax.ShapeDtypeStruct((rows, *labels.shape[1:]), dtype)


def _traced(key: str, name: object, fn: Callable[..., Any], *shapes: Any) -> Any:
    try:
        with plugins.blame_user_code():
            return jax.eval_shape(fn, *shapes)
    except (TypeError, ValueError) as error:
        if isinstance(error.__cause__ or error, _NOT_TRACEABLE):
            remedy = "It is compiled: write it with jax.numpy, and do not branch on its arguments."
        elif isinstance(error, InputError):
            raise
        else:
            remedy = f"It is given {' and '.join(str(jnp.shape(one)) for one in shapes)}. Mend it."
        raise InputError(
            f"{key}: {name} failed ({str(error).splitlines()[0]}). {remedy}"
        ) from error
