"""Scores of a model on a padded split. One that does not exist is NaN.

A pixel whose label is no class is ignored, and so is an image of nothing else.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from lightyear_jax.compute.samples import Samples
from lightyear_jax.core.errors import InputError
from lightyear_jax.core.tasks import Task
from lightyear_jax.host import plugins
from lightyear_jax.host.plugins import Own
from lightyear_jax.training import formulas
from lightyear_jax.training.losses import outputs_for, per_sample

Metric = (
    Literal[
        "accuracy", "dice", "balanced_accuracy", "auroc", "f1", "mae", "rmse", "r2", "perplexity"
    ]
    | Own
)
Predict = Callable[[Array], Array]
"""Standardised images -> logits."""


class Tally(NamedTuple):
    """Arrays of [capacity, ...]: one for each metric, and flags of logits that are not finite."""

    values: list[Array]
    broken: Array


def score(metric: Metric, predict: Predict, samples: Samples) -> tuple[Array, Array]:
    """The score, and whether every logit was finite. If not, the score is NaN."""
    [value], finite = combine([metric], tally([metric], predict, samples), samples)
    return value, finite


def tally(names: Sequence[Metric], predict: Predict, samples: Samples) -> Tally:
    """What each row brings to the scores `names`, from one pass of the model."""

    def evaluate(x: Array, y: Array) -> Tally:
        logits, y = samples.in_own_units(outputs_for(predict(x), y)), samples.in_own_units(y)
        broken = ~jnp.isfinite(logits).reshape(len(x), -1).all(1)
        return Tally([_parts(name)[0](logits, y) for name in names], broken)

    return Tally(*samples.map(evaluate))


def combine(names: Sequence[Metric], rows: Tally, samples: Samples) -> tuple[list[Array], Array]:
    """The scores, and whether every logit was finite. If not, they are NaN."""
    finite = samples.total(rows.broken) == 0
    scores = [_parts(name)[1](of, samples) for name, of in zip(names, rows.values, strict=True)]
    return [jnp.where(finite, value, jnp.nan) for value in scores], finite


def calibration(predict: Predict, samples: Samples, bins: int = 15) -> Array:
    """[3]: accuracy, expected calibration error over `bins` bins, and mean confidence."""

    def by_bin(x: Array, y: Array) -> tuple[Array, Array]:
        p = jax.nn.softmax(predict(x))
        confidence = p.max(-1)
        index = jnp.clip(jnp.ceil(confidence * bins).astype(int) - 1, 0, bins - 1)
        facts = jnp.stack([p.argmax(-1) == y, confidence], -1).reshape(len(x), -1, 2)
        counted = _counted(p, y)
        member = jax.nn.one_hot(jnp.where(counted, index.reshape(len(x), -1), bins), bins)
        sums = jnp.einsum("npb,npf->nfb", member, facts, precision="highest")
        return sums / counted.sum(1).clip(1)[:, None, None], counted.any(1)

    sums, scored = samples.map(by_bin)
    correct, confidence = samples.total(sums) / samples.total(scored)
    return jnp.stack([correct.sum(), jnp.abs(correct - confidence).sum(), confidence.sum()])


def _parts(metric: Metric) -> tuple[Callable[..., Any], Callable[..., Array]]:
    """What a batch of rows brings, and how all rows make the score."""
    if not isinstance(metric, Own):
        return _METRICS[metric]

    def of_images(logits: Array, y: Array) -> Array:
        values = per_sample(metric, "eval", logits, y).reshape(len(y), -1)
        values = jnp.where(jnp.isnan(values), jnp.inf, values)  # `_mean` would skip a NaN
        if not Task.of(y).picks_one_class:
            return values.mean(1)
        counted = _counted(logits, y)
        return jnp.where(counted, values, 0).sum(1) / counted.sum(1)

    def of_split(logits: Array, samples: Samples) -> Array:
        value = metric.function(
            logits, samples.in_own_units(samples.targets(samples.y)), samples.real
        )
        if jnp.ndim(value):
            raise InputError(f"eval: {metric} takes a whole split, so it must return one number.")
        return jnp.where(samples.size > 0, value, jnp.nan)

    if len(plugins.required(metric.function)) == 3:
        return lambda logits, y: logits, of_split
    return of_images, _mean


def _counted(logits: Array, y: Array) -> Array:
    """[images, pixels] flags of those that are not ignored."""
    return (y < logits.shape[-1]).reshape(len(y), -1)


def _accuracy(logits: Array, y: Array) -> Array:
    if Task.of(y) is Task.MULTILABEL:
        return ((logits > 0) == y).mean(1)
    if Task.of(y) is Task.NEXT_TOKEN:
        return token_sums(logits, y)[:, 1:]
    return (logits.argmax(-1) == y).reshape(len(y), -1).sum(1) / _counted(logits, y).sum(1)


def token_sums(logits: Array, y: Array) -> Array:
    """[rows, 3]: each row's sum of −log p, and its counts of right tokens and of all tokens."""
    counted = _counted(logits, y)
    log_p = jnp.take_along_axis(jax.nn.log_softmax(logits), jnp.where(counted, y, 0)[..., None], -1)
    facts = jnp.stack([-log_p[..., 0], logits.argmax(-1) == y, counted], -1)
    return jnp.where(counted[..., None], facts, 0).sum(1)


def _of_tokens(sums: Array, samples: Samples) -> Array:
    """The first sum over the last, so that each token counts alike, and not each row."""
    total = samples.total(sums)
    return total[0] / total[-1]


def _mean(values: Array, samples: Samples) -> Array:
    if values.ndim > 1:
        return _of_tokens(values, samples)
    scored = ~jnp.isnan(values)
    return samples.total(jnp.where(scored, values, 0)) / samples.total(scored)


def _counts_by_class(logits: Array, y: Array) -> Array:
    """[images, 3, classes]: how often each is rightly predicted, true, and predicted."""
    if Task.of(y) is Task.MULTILABEL:
        return jnp.stack([(logits > 0) & y, y, logits > 0], axis=1).astype(jnp.float32)
    true, given = (
        jax.nn.one_hot(a.reshape(len(y), -1), logits.shape[-1]) for a in (y, logits.argmax(-1))
    )
    given *= _counted(logits, y)[..., None]
    return jnp.stack([(true * given).sum(1), true.sum(1), given.sum(1)], axis=1)


def _mean_f1(counts: Array, samples: Samples) -> Array:
    """Over the classes that are true or predicted anywhere in the split."""
    return jnp.nanmean(formulas.by_class(samples.total(counts))["f1"])


def _mean_recall(counts: Array, samples: Samples) -> Array:
    """With one class there is nothing to balance, and a constant answer would score 1."""
    recalls = formulas.by_class(samples.total(counts))["recall"]
    return jnp.where(jnp.isfinite(recalls).sum() > 1, jnp.nanmean(recalls), jnp.nan)


def _auroc(odds: Array, samples: Samples) -> Array:
    """The mean over the classes present, of each against the rest."""
    y, real = samples.y, samples.real[:, None]
    flags = y if Task.of(y) is Task.MULTILABEL else jax.nn.one_hot(y, odds.shape[1], dtype=bool)
    return jnp.nanmean(jax.vmap(formulas.auroc, 1)(real & flags, real & ~flags, odds))


def _log_odds(logits: Array, y: Array) -> Array:
    """log(p / (1 − p)), which ranks as p does but does not round confident samples into ties."""
    if Task.of(y) is Task.MULTILABEL:
        return logits
    top = jax.nn.one_hot(logits.argmax(-1), logits.shape[-1], dtype=bool)
    rest = jax.nn.logsumexp(jnp.where(top, -jnp.inf, logits), -1, keepdims=True)
    log_p = jax.nn.log_softmax(logits)
    return jnp.where(top, logits - rest, log_p - jnp.log1p(-jnp.exp(log_p)))


def _of_errors(name: str, errors: Array, samples: Samples) -> Array:
    """The mean over the targets that have the score. For R², those that vary in the split."""
    return jnp.nanmean(formulas.by_target(errors, samples.y, samples.real)[name])


_METRICS: dict[str, tuple[Callable[..., Any], Callable[..., Array]]] = {
    "accuracy": (_accuracy, _mean),
    "dice": (lambda logits, y: formulas.dice(_counts_by_class(logits, y)), _mean),
    "balanced_accuracy": (_counts_by_class, _mean_recall),
    "auroc": (_log_odds, _auroc),
    "f1": (_counts_by_class, _mean_f1),
    **{name: (jnp.subtract, partial(_of_errors, name)) for name in ("mae", "rmse", "r2")},
    "perplexity": (token_sums, lambda sums, samples: jnp.exp(_of_tokens(sums, samples))),
}
