"""LIGHTYEAR with the guard, and a shield against backdoors."""

from typing import Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import stdtrit

from lightyear_jax import InputError, kernels
from lightyear_jax.methods import (
    Facts,
    Inbox,
    LightyearGuarded,
    Needs,
    Peer,
    Samples,
    Tree,
    keys,
    option,
    same_as,
    trees,
)

_CONFIDENCE = 0.975


class LightyearShielded(LightyearGuarded):
    """The guard, and of its step only the part that acts on inputs like one's own.

    Dense and convolution layers take that part. All other parameters, and BatchNorm's statistics,
    stay the client's own. So does everything, unless its validation split shows the step harmless.
    """

    gamma: float = same_as(LightyearGuarded, "gamma", default=1.0)  # the filter shortens the step
    strength: float = option(6.0, "how well seen a direction must be, over the mean", gt=0)
    images: int = option(256, "most training images that tell what is seen", ge=1)
    positions: int = option(4, "patches that a convolution takes from each of them", ge=1)
    margin: float = option(0.1, "rise in the loss, as a share, that must be ruled out", ge=0)

    @property
    def needs(self) -> Needs:
        return super().needs.but(copies=4, work_bytes=self._work_bytes)

    def aggregate(self, inbox: Inbox, selected: Array) -> tuple[Tree, Array]:
        averaged, weights = super().aggregate(inbox, selected)
        seeds = inbox.round.keys("rule")
        shielded = inbox.each(self._shielded, averaged["params"], seeds, on="train")
        moves = selected.any(1) & inbox.each(self._is_harmless, shielded, on="validation")
        params = trees.where(moves, shielded, inbox.own["params"])
        return inbox.own | {"params": params}, jnp.where(moves[:, None], weights, 0)

    def resolve(self, facts: Facts) -> Self:
        if not kernels.SeenDirections(facts.model).layers:
            raise InputError(
                "lightyear_shielded shares dense and convolution layers alone, and the model has "
                "none. Use lightyear_guarded."
            )
        return super().resolve(facts)

    def least_validation(self, segmentation: bool) -> int:
        return max(2, super().least_validation(segmentation))

    def _work_bytes(self, facts: Facts) -> int:
        inputs = kernels.SeenDirections(facts.model, self.positions).work_bytes(self.images)
        return inputs + 3 * trees.nbytes(facts.model.shapes)

    def _shielded(self, peer: Peer, train: Samples, averaged: Tree, key: Array) -> Tree:
        own = trees.floats(peer.model["params"])
        seen = kernels.SeenDirections(peer.trainer.model, self.positions)
        inputs = seen.inputs(key, peer.model, train.drawn(keys.derive(key, "images"), self.images))
        return trees.add(own, seen.of_step(inputs, trees.subtract(averaged, own), self.strength))

    def _is_harmless(self, peer: Peer, params: Tree) -> Array:
        """A paired one-sided t-test, that the loss rises by less than `margin` of itself."""
        samples, n = peer.validation, peer.validation.size
        before = peer.trainer.losses(peer.model, samples)
        rises = peer.trainer.losses(trees.merge({"params": params}, peer.model), samples) - before
        mean = samples.total(rises) / n
        error = jnp.sqrt(samples.total((rises - mean) ** 2) / (n - 1) / n)
        quantiles = jnp.asarray(stdtrit(np.arange(samples.capacity + 1) - 1, _CONFIDENCE))
        return mean + quantiles[n] * error < self.margin * jnp.abs(samples.total(before)) / n
