"""What a peer rule is given: each peer, and what they sent each other."""

from collections.abc import Callable
from dataclasses import dataclass

import chex
import jax.numpy as jnp
from flax import struct
from jax import Array

from lightyear_jax.compute.samples import Samples, map_clients
from lightyear_jax.core import trees
from lightyear_jax.core.errors import refusing
from lightyear_jax.core.trees import Tree, Variables
from lightyear_jax.links.exchange import Exchange
from lightyear_jax.training.trainer import Trainer

Scorer = Callable[[Variables], Array]


class Peer(struct.PyTreeNode):
    """One client, just trained, as it decides whom to average with.

    Attributes:
      round, rounds: this round's number, from 0, and how many are planned.
      model, start: its variables after and before this round's training.
      size: its number of training samples.
      present: [degree], true for the slots that hold a neighbour.
      sizes, degrees, honest: [degree] facts about them. Only a control may read `honest`.

    >>> from lightyear_jax.methods import PeerRule
    >>> class IfBetter(PeerRule):
    ...     def scorer(self, peer):
    ...         return peer.loss
    ...     def weigh(self, peer, scores):
    ...         return (scores < peer.loss(peer.model)) * peer.metropolis_weights()
    >>> from lightyear_jax import build
    >>> method, federation = build({}, method=IfBetter())
    """

    round: Array
    rounds: Array
    trainer: Trainer
    model: Variables
    start: Variables
    memory: Tree
    validation: Samples
    size: Array
    present: Array
    sizes: Array
    degrees: Array
    honest: Array

    def loss(self, model: Variables) -> Array:
        """A model's mean loss on this client's validation split."""
        return self.trainer.loss(model, self.validation)

    def metropolis_weights(self) -> Array:
        """[degree]: 1 / (1 + max(d_i, d_j))."""
        return self.present / (1 + jnp.maximum(self.present.sum(), self.degrees))


def scoring_nobody(self: object, peer: Peer) -> Scorer:
    """A function from a neighbour's variables to one number. By default, 0 without a look."""
    return lambda theirs: jnp.zeros(())


@dataclass(frozen=True)
class Gathering:
    """Every peer, as a stack, and what they sent each other.

    Attributes:
      train, keys: a stack of their training splits, and a key for each that is new each round.
      offered: [clients, degree] flags of the messages that each could have asked for.
    """

    peers: Peer
    exchange: Exchange
    train: Samples
    keys: Array
    offered: Array

    def each(self, fn: Callable[..., Tree], *stacks: Tree) -> Tree:
        """`fn(peer, ...)` for each peer and its rows of `stacks`."""
        return self.exchange.axis.map(fn, self.peers, *stacks)

    def each_validating(self, fn: Callable[..., Tree], *stacks: Tree) -> Tree:
        """The same, for work that follows the size of a peer's validation split."""

        def of_peer(validation: Samples, peer: Peer, *rows: Tree) -> Tree:
            return fn(peer.replace(validation=validation), *rows)

        others = self.peers.replace(validation=None)
        return map_clients(self.exchange.axis, of_peer, self.peers.validation, others, *stacks)

    def each_training(self, fn: Callable[..., Tree], *stacks: Tree) -> Tree:
        """`fn(peer, its training split, ...)`."""

        def of_peer(train: Samples, peer: Peer, *rows: Tree) -> Tree:
            return fn(peer, train, *rows)

        others = self.peers.replace(validation=None)
        return map_clients(self.exchange.axis, of_peer, self.train, others, *stacks)

    def weights(self, weigh: Callable[[Peer, Array], Array], scores: Array) -> Array:
        """[clients, degree]."""
        weights = jnp.asarray(self.each(weigh, scores), jnp.float32)
        with refusing("A peer rule's weigh must return [degree] weights, one for each score."):
            chex.assert_equal_shape([weights, scores])
        return weights

    def scores(self, scorer: Callable[[Peer], Scorer], among: Array | None = None) -> Array:
        """[clients, degree]. Collections that were not sent are the scoring peer's own."""
        among = self.exchange.mask if among is None else self.exchange.mask & among
        if getattr(scorer, "__func__", None) is scoring_nobody:
            return jnp.where(among, 0, jnp.nan).astype(jnp.float32)

        def on_full_models(validation: Samples, peer: Peer) -> Scorer:
            score = scorer(peer.replace(validation=validation))
            return lambda sent: score(trees.merge(sent, peer.model))

        others = self.peers.replace(validation=None)
        return self.exchange.scores(on_full_models, self.peers.validation, others, among)
