"""The peer round: train, corrupt, exchange, and let a rule score, select and aggregate."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, cast

import jax.numpy as jnp
from flax import struct
from jax import Array

from lightyear_jax.compute.mapping import ClientAxis
from lightyear_jax.compute.samples import Samples, map_clients
from lightyear_jax.core import keys, trees
from lightyear_jax.core.options import option
from lightyear_jax.core.trees import Tree, Variables
from lightyear_jax.methods.rounds.client import Client, train_clients
from lightyear_jax.methods.rounds.federation import Federation
from lightyear_jax.methods.rounds.method import Info, State
from lightyear_jax.methods.rounds.rule import Round, Rule, RunFacts, SharingRule
from lightyear_jax.network.exchange import Exchange
from lightyear_jax.network.traffic import Traffic, payload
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


@dataclass(frozen=True)
class Gathering:
    """Every peer, as a stack, and what they sent each other."""

    peers: Peer
    exchange: Exchange

    def each(self, fn: Callable[..., Tree], *stacks: Tree) -> Tree:
        """`fn(peer, ...)` for each peer and its rows of `stacks`."""
        return self.exchange.axis.map(fn, self.peers, *stacks)

    def each_validating(self, fn: Callable[..., Tree], *stacks: Tree) -> Tree:
        """The same, for work that follows the size of a peer's validation split."""

        def of_peer(validation: Samples, peer: Peer, *rows: Tree) -> Tree:
            return fn(peer.replace(validation=validation), *rows)

        others = self.peers.replace(validation=None)
        return map_clients(self.exchange.axis, of_peer, self.peers.validation, others, *stacks)

    def scores(self, scorer: Callable[[Peer], Scorer], among: Array | None = None) -> Array:
        """[clients, degree]. Collections that were not sent are the scoring peer's own."""
        among = self.exchange.mask if among is None else self.exchange.mask & among
        if getattr(scorer, "__func__", None) is PeerRule.scorer:
            return jnp.where(among, 0, jnp.nan).astype(jnp.float32)

        def on_full_models(validation: Samples, peer: Peer) -> Scorer:
            score = scorer(peer.replace(validation=validation))
            return lambda sent: score(trees.merge(sent, peer.model))

        others = self.peers.replace(validation=None)
        return self.exchange.scores(on_full_models, self.peers.validation, others, among)


class PeerRule(SharingRule):
    """θ_i ← θ_i + Σ_j w_ij (θ_j − θ_i). A rule gives the weights, from a score of each neighbour.

    Attributes:
      selective: whether the run records who accepted whom.
    """

    uses_graph: ClassVar[bool] = True
    selective: ClassVar[bool] = True

    same_init: bool = option(True, "all clients start from the same weights")

    def new_memory(self, key: Array, model: Variables) -> Tree:
        """What a client keeps between rounds, beside its model and optimiser state."""
        return None

    def train(self, client: Client) -> Client:
        return client.fit()

    def scorer(self, peer: Peer) -> Scorer:
        """A function from a neighbour's variables to one number."""
        return lambda theirs: jnp.zeros(())

    def weigh(self, peer: Peer, scores: Array) -> Array:
        """[degree] weights from [degree] scores. Empty slots score NaN. Zero rejects."""
        raise NotImplementedError

    def judging_memory(self, facts: RunFacts, images: int) -> int:
        if type(self).scorer is PeerRule.scorer:
            return 0
        model, rows = facts.trainer.model, min(images, int(facts.validation_sizes.mean()))
        each = trees.nbytes(model.example) + model.activation_bytes // 4  # no gradient is taken
        return trees.nbytes(model.shapes) + rows * each

    def outgoing(self, start: Tree, trained: Tree) -> Tree:
        """The stack that honest clients would send, from stacks of float variables."""
        return trained

    def encode(self, sent: Tree, axis: ClientAxis) -> Tree:
        """The stack of messages, as their receivers decode them."""
        return sent

    def message_bytes(self, shared: Variables) -> int:
        return payload(shared)

    def combine(self, gathering: Gathering) -> tuple[Tree, Array, Array]:
        """The new stack of shared float variables, and the [clients, degree] weights and scores."""
        scores = gathering.scores(self.scorer)
        weights = gathering.each(self.weigh, scores).astype(jnp.float32)
        own = self.shared_floats(gathering.peers.model)
        return gathering.exchange.mix(own, weights), weights, scores

    def shared_floats(self, variables: Variables) -> Tree:
        return trees.floats(self.shared_part(variables))

    def global_model(self, mean: Callable[[Tree], Tree], per_client: dict[str, Tree]) -> Variables:
        """One model for the federation. `mean` averages a stack over the real clients."""
        return dict(mean(per_client["model"]))

    def bind(self, facts: RunFacts) -> Round[Rule]:
        return PeerRound(facts.clients, self, facts.trainer, facts.attack)


class PeerRound(Round[PeerRule]):
    def init(self, key: Array, federation: Federation) -> State:
        def equip(key: Array, model: Variables) -> dict[str, Tree]:
            memory = self.rule.new_memory(key, model)
            return {"optimizer": self.trainer.new_optimizer(model), "memory": memory}

        models = self.initial_models(key, federation, self.rule.same_init)
        seeds = keys.per_client(keys.derive(key, "memory"), federation.ids)
        per_client = {"model": models, **federation.axis.map(equip, seeds, models)}
        return State(jnp.zeros((), jnp.int32), per_client, {})

    def step(self, key: Array, state: State, federation: Federation) -> tuple[State, Info]:
        rule, axis = self.rule, federation.axis
        start = state.per_client["model"]

        def train(trainer: Trainer, samples: Samples, key: Array, own: dict[str, Tree]) -> Tree:
            client = rule.train(
                Client(key, state.round, federation.rounds, trainer, samples, **own)
            )
            return client.model, {name: getattr(client, name) for name in own}

        def seeds(purpose: str) -> Array:
            return keys.per_client(keys.derive(key, purpose, state.round), federation.ids)

        outgoing, trained = train_clients(
            *(train, self.trainer, self.attack, federation, federation.train, federation.attackers),
            seeds("train"),
            state.per_client,
        )
        if federation.graph is None:
            return State(state.round + 1, trained, {}), {"bytes_sent": Traffic.of([(0, 0)])}

        outgoing = outgoing if self.attack.poisons_data else trained["model"]  # one stack less
        before, after = rule.shared_floats(start), rule.shared_floats(outgoing)
        sent = self.attack.corrupt(
            self.trainer.model,
            axis,
            seeds("attack"),
            before,
            rule.outgoing(before, after),
            federation.attackers,
            federation.honest,
        )
        neighbours, mask = federation.graph.at(state.round)
        exchange = Exchange.on(axis, rule.encode(sent, axis), neighbours, mask)
        common = {"round": state.round, "rounds": federation.rounds, "trainer": self.trainer}
        peers = Peer(
            **trees.repeat(common, len(federation.ids)),
            model=trained["model"],
            start=start,
            memory=trained["memory"],
            validation=cast(Samples, federation.validation),
            size=federation.train.size,
            present=mask,
            sizes=federation.train.size[neighbours],
            degrees=mask.sum(1)[neighbours],
            honest=federation.honest[neighbours],
        )
        mixed, weights, scores = rule.combine(Gathering(peers, exchange))

        size = rule.message_bytes(rule.shared_part(self.trainer.model.shapes))
        info: Info = {"bytes_sent": Traffic.of([(mask.sum(), size)])}
        if rule.selective:
            info |= {"neighbours": neighbours, "accepted": mask & (weights != 0), "scores": scores}
        per_client = {**trained, "model": trees.merge(mixed, trained["model"])}
        return State(state.round + 1, per_client, {}), info

    def global_model(self, state: State) -> Variables:
        return self.rule.global_model(self.mean_model, state.per_client)
