"""LIGHTYEAR with a guard on validation loss, which needs no tuned τ."""

import jax.numpy as jnp
from jax import Array, lax

from lightyear_jax.methods import Inbox, Lightyear, Needs, Peer, Scorer, Tree, trees


class LightyearGuarded(Lightyear):
    """LIGHTYEAR, keeping only as many of the accepted neighbours as lower the validation loss.

    They are ranked by the loss of the midpoint (θ_i + θ_j)/2. Each prefix of the ranking, the
    empty one too, is aggregated, and the prefix of least loss is kept.
    """

    is_guarded = True

    @property
    def needs(self) -> Needs:
        return super().needs.but(copies=3)

    def least_validation(self, segmentation: bool) -> int:
        return max(1, super().least_validation(segmentation))

    def select(self, inbox: Inbox) -> tuple[Array, Array]:
        agreed, scores = super().select(inbox)
        midpoints = _finite_or_worst(inbox.scores(_midpoint_loss, among=agreed))
        ranks, available = jnp.lexsort((midpoints, ~agreed), axis=1).argsort(axis=1), agreed.sum(1)

        def try_prefix(length: Array, carry: tuple[Tree, Array]) -> tuple[Tree, Array]:
            total, losses = carry
            total = inbox.add(total, agreed & (ranks == length - 1))
            lengths = jnp.full(len(ranks), length)
            loss = inbox.each(self._prefix_loss, total, lengths, available, on="validation")
            return total, losses.at[:, length].set(loss)

        untried = (
            trees.zeros_like(inbox.sent),
            jnp.full((len(ranks), ranks.shape[1] + 1), jnp.inf),
        )
        longest = ranks.shape[1] if inbox.peers.validation.lockstep else available.max()
        _, losses = lax.fori_loop(0, longest + 1, try_prefix, untried)
        return agreed & (ranks < losses.argmin(axis=1, keepdims=True)), scores

    def _prefix_loss(self, peer: Peer, total: Tree, length: Array, available: Array) -> Array:
        def loss() -> Array:
            weight = self.weight(peer.round, length)
            kept = trees.scale(self.base(peer, length), 1 - length * weight)
            return peer.loss(trees.merge(trees.add(kept, total, weight), peer.model))

        if peer.validation.lockstep:
            return _finite_or_worst(jnp.where(length <= available, loss(), jnp.nan))
        return _finite_or_worst(lax.cond(length <= available, loss, lambda: jnp.nan))


def _midpoint_loss(peer: Peer) -> Scorer:
    half = trees.scale(trees.floats(peer.model), 0.5)
    return lambda theirs: peer.loss(trees.merge(trees.add(half, trees.floats(theirs), 0.5), theirs))


def _finite_or_worst(losses: Array) -> Array:
    return jnp.where(jnp.isfinite(losses), losses, jnp.inf)
