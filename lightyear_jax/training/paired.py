"""Comparing two models sample by sample, which cancels how hard each sample is."""

from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import stdtrit

from lightyear_jax.compute.samples import Samples
from lightyear_jax.core import trees

_CONFIDENCE = 0.975


class Rise(NamedTuple):
    """A model's mean loss, its mean rise over another model's, and the variance of that mean.

    >>> samples = Samples(jnp.zeros((3, 1)), jnp.zeros(3), jnp.array(2), 0.0, 1.0)
    >>> rise = Rise.of(jnp.array([2.0, 4.0, 90.0]), jnp.ones(3), samples)
    >>> [float(one) for one in rise], bool(rise.is_below(15, samples))
    ([3.0, 2.0, 1.0], True)
    """

    loss: Array
    mean: Array
    variance: Array

    @classmethod
    def of(cls, after: Array, before: Array, samples: Samples) -> Self:
        """From the [capacity] losses of the model, and of the other."""
        n, rises = samples.size, after - before
        mean = samples.total(rises) / n
        return cls(samples.total(after) / n, mean, samples.total((rises - mean) ** 2) / (n - 1) / n)

    def is_below(self, margin: float, samples: Samples) -> Array:
        """A paired one-sided t-test, that the loss rises by less than `margin` of itself."""
        quantiles = jnp.asarray(stdtrit(np.arange(samples.capacity + 1) - 1, _CONFIDENCE))
        most = self.mean + quantiles[samples.size] * trees.root(self.variance)
        return most < margin * jnp.abs(self.loss - self.mean)
