"""Judging neighbours by how far their weights are."""

import jax.numpy as jnp

from lightyear_jax.core import trees
from lightyear_jax.methods import Peer, PeerRule
from lightyear_jax.methods.rounds.gathering import Scorer


class NearbyRule(PeerRule):
    """A rule that scores a neighbour by its distance in parameters; infinite if it is broken."""

    scorer_runs_model = False

    def scorer(self, peer: Peer) -> Scorer:
        return lambda theirs: jnp.where(
            trees.is_finite(theirs), trees.distance(theirs["params"], peer.model["params"]), jnp.inf
        )
