"""What `evolve` fits: labels, probabilities or real values."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from lightyear_jax.core.errors import InputError, warn


class Targets(NamedTuple):
    """[outputs, N] `values`, and the loss that fits them.

    Attributes:
      are_classes: whether they are probabilities, for which one output is a sigmoid's logit.
      are_valid: false if `jit` hid values that would have been refused.
    """

    values: Array
    loss: str
    are_classes: bool
    are_valid: Array


def of(y: ArrayLike, outputs: tuple[int, ...], real: Array, loss: str) -> Targets:
    """For a model whose result has the shape `outputs`, on rows of which `real` marks some."""
    y = jnp.asarray(y)
    if len(outputs) != 2 or y.shape not in (outputs, outputs[:1]):
        raise InputError(
            f"The model gives {outputs} and y has shape {y.shape}. Give a model of [N, outputs], "
            "and one integer label a row or a target for each output."
        )
    rows, width = outputs
    is_float = jnp.issubdtype(y.dtype, jnp.floating)
    if y.ndim == 1 and (width > 1 or not is_float):
        classes = max(width, 2)
        labels = jax.nn.one_hot(y.astype(int), classes, axis=0)
        fits = (labels.any(0) & (y == y.astype(int))) | ~real
        if _fails(fits):
            raise InputError(
                f"y has the label {np.asarray(y)[np.argmin(fits)]:g}, and the outputs stand "
                f"for 0 to {classes - 1}. Give those, or real targets as floats of shape {outputs}."
            )
        return Targets(labels, loss, True, fits.all())
    values = jnp.where(real[None], y.reshape(rows, width).T, 0).astype(float)
    if loss == "cross_entropy":
        shares = jnp.concatenate([1 - values, values]) if width == 1 else values
        fits = ((shares >= 0).all(0) & (jnp.abs(shares.sum(0) - 1) < 1e-3)) | ~real
        if not _fails(fits):
            return Targets(shares, loss, True, fits.all())
        warn('y holds real values and no probabilities, so they are fitted with loss="squared".')
    return Targets(values, "squared", False, jnp.asarray(True))


def _fails(fits: Array) -> bool:
    return not isinstance(fits, jax.core.Tracer) and not fits.all()
