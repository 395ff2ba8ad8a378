"""Self-centred clipping (He, Karimireddy and Jaggi, 2022)."""

import jax.numpy as jnp
from jax import Array

from lightyear_jax.methods import Peer, option
from lightyear_jax.methods.parts.nearby import NearbyRule


class ScClip(NearbyRule):
    """θ_i ← θ_i + Σ_j W_ij clip(θ_j − θ_i, r), with Metropolis weights W."""

    radius: float | None = option(
        None, "longest difference; unset: the second-largest distance", traced=True, gt=0
    )

    def weigh(self, peer: Peer, scores: Array) -> Array:
        usable = jnp.isfinite(scores)
        radius: Array | float
        if self.radius is None:
            descending = -jnp.sort(-jnp.where(peer.present, scores, -jnp.inf))
            second = descending[jnp.minimum(1, peer.present.sum() - 1)]
            radius = jnp.minimum(second, jnp.where(usable, scores, 0).max())
        else:
            radius = self.radius
        shrink = jnp.where(scores > radius, radius / scores, 1)
        return jnp.where(usable, peer.metropolis_weights() * shrink, 0)
