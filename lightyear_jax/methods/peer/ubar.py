"""UBAR (Guo et al., 2021)."""

from dataclasses import replace

import jax.numpy as jnp
from jax import Array

from lightyear_jax.compute.samples import Samples
from lightyear_jax.core import trees
from lightyear_jax.core.trees import Tree
from lightyear_jax.methods import Peer, option
from lightyear_jax.methods.parts.nearby import NearbyRule
from lightyear_jax.methods.rounds.gathering import Gathering


class Ubar(NearbyRule):
    """Of the nearest neighbours, move halfway to those that do no worse on a training batch."""

    honest_share: float = option(
        0.4, "share of the neighbours that is taken as nearest", gt=0, le=1
    )
    own_weight: float = option(0.5, "the weight that the own model keeps", ge=0, le=1)

    def combine(self, gathering: Gathering) -> tuple[Tree, Array, Array]:
        distances = gathering.scores(self.scorer)
        nearest = gathering.each(self._nearest, distances)
        batches = gathering.each_training(_batch, gathering.keys)
        on_batch = replace(gathering, peers=gathering.peers.replace(validation=batches))
        losses = on_batch.scores(lambda peer: peer.loss, among=nearest)
        weights = on_batch.weights(self.weigh, losses)
        own = self.shared_floats(gathering.peers.model)
        return gathering.exchange.mix(own, weights), weights, distances

    def weigh(self, peer: Peer, scores: Array) -> Array:
        """The scores are losses, and NaN for those that are not among the nearest."""
        better = scores <= peer.loss(peer.model)
        best = jnp.isfinite(scores) & (jnp.arange(len(scores)) == jnp.nanargmin(scores))
        return (1 - self.own_weight) * trees.normalised(better | best)

    def _nearest(self, peer: Peer, distances: Array) -> Array:
        count = jnp.floor(self.honest_share * peer.present.sum() + 1e-4).clip(1)  # past rounding
        return jnp.isfinite(distances) & (distances.argsort().argsort() < count)


def _batch(peer: Peer, train: Samples, key: Array) -> Samples:
    size = peer.trainer.options.batch_size
    batch = train.drawn(key, size)
    # Clients of unequal capacity must give batches of one shape.
    rows = jnp.arange(size) % batch.capacity
    return batch.replace(x=batch.x[rows], y=batch.y[rows], profile=None)
