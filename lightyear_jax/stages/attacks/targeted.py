"""What attacks on one class share."""

import jax.numpy as jnp
from jax import Array

from lightyear_jax.compute.samples import Samples
from lightyear_jax.core.errors import InputError
from lightyear_jax.models.adapter import Model
from lightyear_jax.training.metrics import Predict


def check(target: int, network: Model) -> None:
    if target >= network.classes:
        raise InputError(f"attack.target = {target} is no class. Give 0 to {network.classes - 1}.")


def rate(predict: Predict, samples: Samples, target: int, members: bool) -> Array:
    """The share of the target class's members, or of its non-members, predicted as the target."""

    def tally(x: Array, y: Array) -> Array:
        logits = predict(x)
        counted = ((y == target) == members) & (y < logits.shape[-1])  # masks may ignore pixels
        facts = jnp.stack([counted & (logits.argmax(-1) == target), counted], axis=1)
        return facts.reshape(len(x), 2, -1).sum(-1, dtype=jnp.float32)

    hits, counted = samples.total(samples.map(tally))
    return jnp.asarray(hits / counted)
