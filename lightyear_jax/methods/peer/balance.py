"""BALANCE (Fang et al., 2024)."""

import jax.numpy as jnp
from jax import Array

from lightyear_jax.core import trees
from lightyear_jax.methods import Peer, option
from lightyear_jax.methods.parts.nearby import NearbyRule


class Balance(NearbyRule):
    """Accept j if ‖θ_j − θ_i‖ ≤ r e^(−κt/T) ‖θ_i‖, and move halfway to the mean of the accepted."""

    uses_total_rounds = True

    radius: float = option(0.3, "the first round's radius, over the own model's norm", gt=0)
    decay: float = option(1.0, "how fast the radius shrinks", ge=0)
    own_weight: float = option(0.5, "the weight that the own model keeps", ge=0, le=1)

    def weigh(self, peer: Peer, scores: Array) -> Array:
        reach = self.radius * jnp.exp(-self.decay * peer.round / peer.rounds)
        near = scores <= reach * trees.norm(peer.model["params"])
        return (1 - self.own_weight) * trees.normalised(near)
