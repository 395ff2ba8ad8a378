"""The guard: of the neighbours that agree, keep only as many as lower the validation loss."""

import jax.numpy as jnp
from jax import Array, lax

from lightyear_jax.core import trees
from lightyear_jax.core.trees import Tree
from lightyear_jax.methods import Peer
from lightyear_jax.methods.parts.damping import Damping
from lightyear_jax.methods.rounds.gathering import Gathering, Scorer


def guarded(gathering: Gathering, damping: Damping, agreed: Array) -> Array:
    """[clients, degree] flags of those among `agreed` that pass.

    They are ranked by the loss of the midpoint (θ_i + θ_j)/2. Each prefix of the ranking, the
    empty one too, is aggregated, and the prefix of least loss is kept.
    """
    midpoints = _finite_or_worst(gathering.scores(_midpoint_loss, among=agreed))
    ranks = jnp.lexsort((midpoints, ~agreed), axis=1).argsort(axis=1)

    def prefix_loss(peer: Peer, total: Tree, length: Array, available: Array) -> Array:
        def loss() -> Array:
            weight = damping.weight(peer.round, length)
            kept = trees.scale(damping.base(peer, length), 1 - length * weight)
            return peer.loss(trees.merge(trees.add(kept, total, weight), peer.model))

        return _finite_or_worst(lax.cond(length <= available, loss, lambda: jnp.nan))

    def try_prefix(length: Array, carry: tuple[Tree, Array]) -> tuple[Tree, Array]:
        total, losses = carry
        total = gathering.exchange.add(total, agreed & (ranks == length - 1))
        loss = gathering.each_validating(
            prefix_loss, total, jnp.full(len(ranks), length), agreed.sum(1)
        )
        return total, losses.at[:, length].set(loss)

    nothing = trees.zeros_like(gathering.exchange.sent)
    untried = jnp.full((len(ranks), ranks.shape[1] + 1), jnp.inf)
    _, losses = lax.fori_loop(0, agreed.sum(1).max() + 1, try_prefix, (nothing, untried))
    return agreed & (ranks < losses.argmin(axis=1, keepdims=True))  # type: ignore[no-any-return]


def _midpoint_loss(peer: Peer) -> Scorer:
    half = trees.scale(trees.floats(peer.model), 0.5)
    return lambda theirs: peer.loss(trees.merge(trees.add(half, trees.floats(theirs), 0.5), theirs))


def _finite_or_worst(losses: Array) -> Array:
    return jnp.where(jnp.isfinite(losses), losses, jnp.inf)
