"""Losses, one value an image, for class labels and for masks."""

import jax
import jax.numpy as jnp
from jax import Array

from lightyear_jax.training.options import TrainOptions


def per_image(logits: Array, y: Array, class_weights: Array | None, options: TrainOptions) -> Array:
    """[batch] losses of [batch, ..., classes] logits against [batch, ...] labels.

    With p the probability of the true class and w its weight, cross-entropy is −w log p and the
    focal loss −w (1 − p)^γ log p, averaged over an image's pixels. A pixel whose label is no
    class is ignored.
    """
    if options.loss == "dice":
        return soft_dice_loss(logits, y)
    target = jax.nn.one_hot(y, logits.shape[-1], dtype=bool)
    log_p = jnp.where(target, jax.nn.log_softmax(logits), 0).sum(-1)
    losses = -log_p
    if options.loss == "focal":
        losses *= jnp.maximum(-jnp.expm1(log_p), 1e-12) ** options.focal_exponent
    if class_weights is not None:
        losses *= class_weights[y]
    if y.ndim > 1:
        counted = target.any(-1).reshape(len(y), -1)
        losses = jnp.where(counted, losses.reshape(len(y), -1), 0).sum(1) / counted.sum(1).clip(1)
    return losses + soft_dice_loss(logits, y) if options.loss == "cross_entropy_dice" else losses


def soft_dice_loss(logits: Array, y: Array) -> Array:
    """1 − (2 Σ p y + 1) / (Σ p + Σ y + 1) over an image's pixels, averaged over its foregrounds."""
    target = jax.nn.one_hot(y, logits.shape[-1])
    p = jnp.where(target.any(-1, keepdims=True), jax.nn.softmax(logits), 0)[..., 1:]
    target = target[..., 1:]
    return 1 - ((2 * (p * target).sum((1, 2)) + 1) / ((p + target).sum((1, 2)) + 1)).mean(-1)
