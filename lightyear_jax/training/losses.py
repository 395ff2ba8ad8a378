"""Losses, one value an image, for every task."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jax import Array

from lightyear_jax.core import trees
from lightyear_jax.core.errors import InputError
from lightyear_jax.core.tasks import Task
from lightyear_jax.core.trees import Tree
from lightyear_jax.host.plugins import Own
from lightyear_jax.training.options import TrainOptions

_OF_ERROR: dict[str, Callable[[Array], Array]] = {
    "squared": jnp.square,
    "absolute": jnp.abs,
    "huber": optax.huber_loss,
}


def per_image(logits: Array, y: Array, class_weights: Array | None, options: TrainOptions) -> Array:
    """[batch] losses of [batch, ..., classes] logits against [batch, ...] labels.

    With p the probability of the true class and w its weight, cross-entropy is −w log p and the
    focal loss −w (1 − p)^γ log p, averaged over an image's pixels. Label smoothing by ε turns
    log p into (1 − ε) log p + ε mean_c log p_c. A pixel whose label is no class is ignored.
    """
    if not Task.of(y).picks_one_class:
        return _of_columns(outputs_for(logits, y), y, class_weights, options)
    if options.loss == "dice":
        return soft_dice_loss(logits, y)
    target = jax.nn.one_hot(y, logits.shape[-1], dtype=bool)
    if isinstance(options.loss, Own):
        losses = per_sample(options.loss, "train.loss", logits, y)
        if losses.shape != y.shape:
            if class_weights is not None:
                raise InputError(
                    "train.class_weights needs a loss for each pixel. Give one, or unset it."
                )
            return losses
    else:
        losses = _entropy(jax.nn.log_softmax(logits), target, options)
    if class_weights is not None:
        losses *= class_weights[y]
    if y.ndim > 1:
        counted = target.any(-1).reshape(len(y), -1)
        losses = jnp.where(counted, losses.reshape(len(y), -1), 0).sum(1) / counted.sum(1).clip(1)
    return losses + soft_dice_loss(logits, y) if options.loss == "cross_entropy_dice" else losses


def soft_errors(logits: Array, y: Array, class_weights: Array | None, softness: float) -> Array:
    """[batch] smooth error rates: σ((the best other class's logit − the true one's)/softness).

    They are means over an image's pixels or labels, and 0 for a regression.
    """
    if Task.of(y) is Task.REGRESSION:
        return jnp.zeros(len(y))
    if not Task.of(y).picks_one_class:
        errors = jax.nn.sigmoid(jnp.where(y, -logits, logits) / softness)
        return (
            errors * (1 if class_weights is None else jnp.where(y, class_weights[None], 1))
        ).mean(1)
    is_true = jax.nn.one_hot(y, logits.shape[-1], dtype=bool)
    leads = jnp.where(is_true, -jnp.inf, logits).max(-1) - jnp.where(is_true, logits, 0).sum(-1)
    errors = jax.nn.sigmoid(leads / softness) * (1 if class_weights is None else class_weights[y])
    return jnp.where(is_true.any(-1), errors, 0).reshape(len(y), -1).mean(1)


def outputs_for(logits: Array, y: Array) -> Array:
    """Without the zero that a model puts before a sole output, where that is a quantity."""
    return logits[:, -y.shape[1] :] if Task.of(y) is Task.REGRESSION else logits


def _of_columns(outputs: Array, y: Array, weights: Array | None, options: TrainOptions) -> Array:
    """The mean over labels, each a choice between no and yes, or over regression targets."""
    if isinstance(options.loss, Own):
        losses = per_sample(options.loss, "train.loss", outputs, y)
    elif Task.of(y) is Task.REGRESSION:
        losses = _OF_ERROR[options.loss](outputs - y)
    else:
        log_all = jax.nn.log_sigmoid(jnp.stack([-outputs, outputs], -1))
        losses = _entropy(log_all, jnp.stack([~y, y], -1), options)
    if weights is not None:
        if losses.shape != y.shape:
            raise InputError("train.class_weights needs a loss for each label. Give one.")
        losses *= jnp.where(y, weights[None], 1)
    return losses.reshape(len(y), -1).mean(1)


def per_sample(own: Own, key: str, logits: Array, y: Array) -> Array:
    """A user's value for each image, or for each pixel. Ignored pixels then get the label 0."""
    shape = getattr(jax.eval_shape(own.function, logits, y), "shape", None)
    if shape not in (y.shape, y.shape[:1]):
        raise InputError(
            f"{key}: {own} gives the shape {shape} for labels of {y.shape}. Return a value for "
            "each sample, and leave the mean to us, as batches hold padding."
        )
    has_ignored = shape == y.shape and Task.of(y).picks_one_class
    labels = jnp.where(y < logits.shape[-1], y, 0) if has_ignored else y
    return jnp.asarray(own.function(logits, labels), logits.dtype)


def _entropy(log_all: Array, target: Array, options: TrainOptions) -> Array:
    log_p = jnp.where(target, log_all, 0).sum(-1)
    losses = -log_p
    if options.label_smoothing is not None:
        losses += options.label_smoothing * (log_p - log_all.mean(-1))
    if options.loss == "focal":
        losses *= jnp.maximum(-jnp.expm1(log_p), 1e-12) ** options.focal_exponent
    return losses


def proximal(anchor: Tree, strength: Array | float) -> Callable[[Tree], Array]:
    """The penalty (strength/2) ‖w − anchor‖², for `client.fit`.

    >>> float(proximal(jnp.zeros(2), 0.5)(jnp.array([3.0, 4.0])))
    6.25
    """

    def penalty(params: Tree) -> Array:
        gap = trees.subtract(params, anchor)
        return strength / 2 * trees.dot(gap, gap)

    return penalty


def soft_dice_loss(logits: Array, y: Array) -> Array:
    """1 − (2 Σ p y + 1) / (Σ p + Σ y + 1) over an image's pixels, averaged over its foregrounds."""
    target = jax.nn.one_hot(y, logits.shape[-1])
    p = jnp.where(target.any(-1, keepdims=True), jax.nn.softmax(logits), 0)[..., 1:]
    target, pixels = target[..., 1:], range(1, y.ndim)
    return 1 - ((2 * (p * target).sum(pixels) + 1) / ((p + target).sum(pixels) + 1)).mean(-1)
