"""What attacks on one class share."""

import jax.numpy as jnp
from jax import Array

from lightyear_jax.compute.samples import Samples
from lightyear_jax.training.metrics import Predict

Target = int | str
"""A label, until the config is settled. Then it is the place of that label's logit."""


def rate(predict: Predict, samples: Samples, target: Target, members: bool) -> Array:
    """The share of the target class's members, or of its non-members, predicted as the target."""

    def tally(x: Array, y: Array) -> Array:
        logits = predict(x)
        counted = ((y == target) == members) & (y < logits.shape[-1])  # masks may ignore pixels
        facts = jnp.stack([counted & (logits.argmax(-1) == target), counted], axis=1)
        return facts.reshape(len(x), 2, -1).sum(-1, dtype=jnp.float32)

    hits, counted = samples.total(samples.map(tally))
    return jnp.asarray(hits / counted)
