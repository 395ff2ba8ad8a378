"""What peers have heard, and the steps that score and mix it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, cast

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from lightyear_jax.compute.samples import Samples, map_clients
from lightyear_jax.core import trees
from lightyear_jax.core.errors import InputError
from lightyear_jax.core.trees import Tree, Variables
from lightyear_jax.links.exchange import Exchange, Links
from lightyear_jax.methods.rounds.method import Info
from lightyear_jax.methods.rounds.needs import Weighting
from lightyear_jax.methods.rounds.round import Round
from lightyear_jax.training.trainer import Trainer

Scorer = Callable[[Variables], Array]


class Peer(struct.PyTreeNode):
    """One client, just trained, as it decides whom to average with.

    Attributes:
      round, rounds: this round's number, from 0, and how many are planned.
      model, start: its variables after and before this round's training.
      id, size: its own id, and its number of training samples.
      present: [degree], true for the slots that hold a neighbour.
      neighbours, sizes, degrees, honest: [degree] ids, and facts about them. Only a control may
        read `honest`.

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
    id: Array
    size: Array
    present: Array
    neighbours: Array
    sizes: Array
    degrees: Array
    honest: Array

    def loss(self, model: Variables) -> Array:
        """A model's mean loss on this client's validation split."""
        return self.trainer.loss(model, self.validation)

    def metropolis_weights(self) -> Array:
        """[degree]: 1 / (1 + max(d_i, d_j))."""
        return self.present / (1 + jnp.maximum(self.present.sum(), self.degrees))

    def weights(self, weighting: Weighting = "uniform") -> Array:
        """[degree] weights of a mean over this client and all whom it hears."""
        if weighting == "metropolis":
            return self.metropolis_weights()
        own, theirs = (self.size, self.sizes) if weighting == "size" else (1, 1)
        theirs = jnp.where(self.present, theirs, 0)
        return theirs / jnp.maximum(own + theirs.sum(), 1)


@dataclass(frozen=True)
class Inbox:
    """What each of n peers has heard. Arrays of [n, degree] have a slot for each neighbour.

    Messages stream past their receivers, so no array holds a model for each link.

    Attributes:
      own: a stack of the peers' own models, in the form of a message: float variables.
      start, model: stacks of their whole variables, before and after training.
      sizes: [n] numbers of training samples, as they were sent.
      step: under `[compression]`, what turns a mix of the public copies into the next parameters.

    >>> from lightyear_jax import build
    >>> from lightyear_jax.methods import PeerRule
    >>> class FollowTheBest(PeerRule):
    ...     def run_round(self, round):
    ...         inbox = round.send(round.train())
    ...         losses = inbox.scores(lambda peer: peer.loss)
    ...         weights = (losses == jnp.nanmin(losses, axis=1, keepdims=True)) / 2
    ...         info = inbox.choices(weights, losses)
    ...         return round.finish({"model": inbox.mix(weights)}, info=info)
    >>> method, federation = build({}, method=FollowTheBest)
    """

    round: Round
    links: Links
    exchange: Exchange
    own: Variables
    start: Variables
    model: Variables
    sizes: Array
    step: Callable[[Tree], Tree] | None

    @property
    def heard(self) -> Array:
        """[n, degree] flags of the slots that hold a message."""
        return self.exchange.mask

    @property
    def sent(self) -> Variables:
        """A stack of what each peer sent, as its neighbours decode it."""
        return dict(self.exchange.sent)

    @cached_property
    def peers(self) -> Peer:
        """A stack of them."""
        round, neighbours = self.round, self.links.neighbours
        times = {"round": round.number, "rounds": round.federation.rounds}
        trainers = trees.repeat(round.trainer.replace(amount=None), len(neighbours))
        return Peer(
            **trees.repeat(times, len(neighbours)),
            trainer=trainers.replace(amount=round.trainer.amount),
            model=self.model,
            start=self.start,
            memory=round.own.get("memory"),
            validation=cast(Samples, round.federation.validation),
            id=round.ids,
            size=round.sizes,
            present=self.heard,
            neighbours=neighbours,
            sizes=self.sizes[neighbours],
            degrees=self.links.offered.sum(1)[neighbours],
            honest=round.honest[neighbours],
        )

    def each(
        self,
        fn: Callable[..., Tree],
        *stacks: Tree,
        on: Literal["train", "validation"] | None = None,
    ) -> Tree:
        """`fn(peer, *rows)` for each peer, at a cost that follows the split that it works `on`.

        With "train", `fn` gets that split after the peer, and the peer has no validation split.
        """
        federation, peers = self.round.federation, self.peers
        if on is None:
            return federation.axis.map(fn, peers, *stacks)

        def of_peer(samples: Samples, peer: Peer, *rows: Tree) -> Tree:
            if on == "train":
                return fn(peer, samples, *rows)
            return fn(peer.replace(validation=samples), *rows)

        split = federation.train if on == "train" else federation.validation
        return map_clients(federation.axis, of_peer, split, peers.replace(validation=None), *stacks)

    def scores(
        self,
        scorer: Callable[..., Callable[[Variables], Tree]],
        among: Array | None = None,
        samples: Samples | None = None,
        stacks: tuple[Tree, ...] = (),
        runs_models: bool | None = None,
    ) -> Tree:
        """[n, degree]: `scorer(peer)(a neighbour's variables)`, and NaN in the other slots.

        Collections that were not sent are the scoring peer's own. A score that is a tree of numbers
        gives a tree of such arrays.

        Args:
          among: [n, degree] flags of the slots to score.
          samples: a stack that takes the place of the peers' validation splits.
          stacks: the scorer gets its rows of these after the peer.
          runs_models: whether to charge the clock for a forward pass over those samples, of each
            model and of one's own. By default, if `needs.scores` is "outputs".
        """

        def on_whole_models(validation: Samples, own: Tree) -> Callable[[Variables], Tree]:
            peer, rows = own
            score = scorer(peer.replace(validation=validation), *rows)
            if self.round.needs.message:
                return score
            return lambda sent: score(trees.merge(sent, peer.model))

        among = self.heard if among is None else self.heard & among
        samples, others = samples or self.peers.validation, self.peers.replace(validation=None)
        if self.round.needs.scores == "outputs" if runs_models is None else runs_models:
            self.round.work((among.sum(1) + among.any(1)) * samples.size / 3)
        return self.exchange.scores(on_whole_models, samples, (others, stacks), among)

    def weights(self, weighting: Weighting = "uniform") -> Array:
        """[n, degree]: each peer's `weights`."""
        return jnp.asarray(jax.vmap(lambda peer: peer.weights(weighting))(self.peers))

    def add(self, base: Tree, weights: Tree) -> Tree:
        """base_i + Σ_j w_ij sent_j. A message of weight zero is never read, even if it is NaN.

        `weights` is [n, degree], or a tree with such an array for each tensor.
        """
        return self.exchange.add(base, weights)

    def average(self, weights: Array, base: Tree = None) -> Tree:
        """base_i + Σ_j w_ij (sent_j − base_i), as messages. The base is `own` by default."""
        return self.exchange.mix(self.own if base is None else base, weights)

    def adopt(self, averaged: Variables) -> Variables:
        """The peers' next models, from a stack that was made of messages."""
        if self.round.needs.message:
            raise InputError("These messages are no models, so none can be mixed. Use average.")
        if self.step:
            averaged = averaged | {"params": self.step(averaged["params"])}
        return dict(trees.merge(averaged, self.model))

    def mix(self, weights: Array) -> Variables:
        """The peers' next models: θ_i + Σ_j w_ij (θ_j − θ_i)."""
        return self.adopt(self.average(weights))

    def carrying(self, sent: Tree) -> "Inbox":
        """The same links, with another stack on them. No stage acts on that, or counts it."""
        ends = (self.links.neighbours, self.heard)
        return replace(self, exchange=Exchange.on(self.exchange.axis, sent, *ends), own=sent)

    def over(self, links: Links) -> "Inbox":
        return replace(self, links=links, exchange=self.exchange.among(links.heard))

    def choices(self, weights: Array, scores: Array) -> Info:
        """The diagnostics from which a report draws who accepted whom."""
        accepted = self.heard & (weights != 0)
        return {"neighbours": self.links.neighbours, "accepted": accepted, "scores": scores}
