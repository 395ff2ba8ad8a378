"""BALANCE (Fang et al., 2024)."""

from typing import ClassVar

import jax.numpy as jnp
from jax import Array

from lightyear_jax.core import trees
from lightyear_jax.core.options import option
from lightyear_jax.methods.rounds.peer_round import Peer, PeerRule, Scorer
from lightyear_jax.methods.rounds.rule import RunFacts


class NearbyRule(PeerRule):
    """A rule that scores a neighbour by its distance in parameters; infinite if it is broken."""

    def judging_memory(self, facts: RunFacts, images: int) -> int:
        return 0

    def scorer(self, peer: Peer) -> Scorer:
        return lambda theirs: jnp.where(
            trees.is_finite(theirs), trees.distance(theirs["params"], peer.model["params"]), jnp.inf
        )


class Balance(NearbyRule):
    """Accept j if ‖θ_j − θ_i‖ ≤ r e^(−κt/T) ‖θ_i‖, and move halfway to the mean of the accepted."""

    uses_total_rounds: ClassVar[bool] = True

    radius: float = option(0.3, "r: the first round's radius, over the own model's norm", gt=0)
    decay: float = option(1.0, "κ: how fast the radius shrinks", ge=0)
    own_weight: float = option(0.5, "the weight that the own model keeps", ge=0, le=1)

    def weigh(self, peer: Peer, scores: Array) -> Array:
        reach = self.radius * jnp.exp(-self.decay * peer.round / peer.rounds)
        near = scores <= reach * trees.norm(peer.model["params"])
        return (1 - self.own_weight) * trees.normalised(near)
