"""CS+ (Gaucher, Dieuleveut and Hendrikx, 2025)."""

from typing import Self

import jax.numpy as jnp
from jax import Array

from lightyear_jax.aggregators.vectors import clipping
from lightyear_jax.core.errors import InputError
from lightyear_jax.methods import Peer, option
from lightyear_jax.methods.parts.nearby import NearbyRule
from lightyear_jax.methods.rounds.rule import RunFacts


class CsPlus(NearbyRule):
    """θ_i += η Σ_j W_ij clip(θ_j − θ_i, r_i), where r_i clips twice the attackers' weight."""

    f: int | None = option(
        None, "attacking neighbours to withstand; unset: as expected, or 1", traced=True, ge=0
    )
    rate: float = option(1.0, "factor on the step", gt=0)

    def resolve(self, facts: RunFacts) -> Self:
        expected = -(-facts.attackers * facts.degree // max(1, facts.clients - 1))
        f = max(1, expected) if self.f is None else self.f
        if 2 * f > facts.degree:
            raise InputError(
                f"With f = {f}, cs_plus needs {2 * f} neighbours, and no client has over "
                f"{facts.degree}. Set method.f to {facts.degree // 2} or less, or add edges."
            )
        return self.replace(f=f)

    def weigh(self, peer: Peer, scores: Array) -> Array:
        assert self.f is not None
        weights = peer.metropolis_weights()
        bound = jnp.where(jnp.arange(len(weights)) < self.f, -jnp.sort(-weights), 0).sum()
        as_far = jnp.where(scores[None] >= scores[:, None], weights[None], 0).sum(1)
        is_heavy = peer.present & (as_far >= 2 * bound * (1 - 1e-5))  # sums round
        radius = jnp.where(is_heavy, scores, 0).max()
        return jnp.where(jnp.isfinite(scores), self.rate * weights * clipping(scores, radius), 0)
