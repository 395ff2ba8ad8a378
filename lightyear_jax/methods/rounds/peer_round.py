"""The peer round: train, pass the stages, exchange, and let a rule score, select and aggregate."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import ClassVar, Self, cast

from jax import Array

from lightyear_jax.compute.mapping import ClientAxis
from lightyear_jax.compute.samples import Samples
from lightyear_jax.core import keys, trees
from lightyear_jax.core.options import Options, option
from lightyear_jax.core.trees import Tree, Variables
from lightyear_jax.links.exchange import Exchange
from lightyear_jax.links.traffic import Traffic, payload
from lightyear_jax.methods.rounds import tailoring
from lightyear_jax.methods.rounds.client import Client
from lightyear_jax.methods.rounds.federation import Federation
from lightyear_jax.methods.rounds.gathering import Gathering, Peer, scoring_nobody
from lightyear_jax.methods.rounds.method import Info, State
from lightyear_jax.methods.rounds.public_copies import PublicCopies
from lightyear_jax.methods.rounds.round import Parts, Round
from lightyear_jax.methods.rounds.rule import BatchStats, RunFacts, batch_stats_option, shared_part
from lightyear_jax.methods.rounds.turn import Turn
from lightyear_jax.models.adapter import Model
from lightyear_jax.stages import Messages
from lightyear_jax.stages.compression import Compression
from lightyear_jax.training.trainer import Trainer


class PeerRule(Options):
    """θ_i ← θ_i + Σ_j w_ij (θ_j − θ_i). A rule gives the weights, from a score of each neighbour.

    Attributes:
      selective: whether the run records who accepted whom.
      scorer_runs_model: false for a scorer that reads only weights, and so needs no room.

    >>> class Halfway(PeerRule):
    ...     def weigh(self, peer, scores):
    ...         return peer.present / (2 * peer.present.sum())
    >>> from lightyear_jax import run
    >>> config = {"rounds": 1, "data.clients": 2, "model.hidden": 1}
    >>> run(config, method=Halfway()).metrics[0]["bytes_sent"] // (4 * 805)  # a model each way
    2
    """

    uses_graph: ClassVar[bool] = True
    keeps_own_models: ClassVar[bool] = True
    selective: ClassVar[bool] = True
    scorer_runs_model: ClassVar[bool] = True

    batch_stats: BatchStats = batch_stats_option()
    same_init: bool = option(True, "all clients start from the same weights")

    def new_memory(self, key: Array, model: Variables) -> Tree:
        """What a client keeps between rounds, beside its model and optimiser state."""
        return None

    def train(self, client: Client) -> Client:
        return client.fit()

    scorer = scoring_nobody

    def weigh(self, peer: Peer, scores: Array) -> Array:
        """[degree] weights from [degree] scores. Empty slots score NaN. Zero rejects."""
        raise NotImplementedError

    def trusting_weights(self, peer: Peer) -> Array:
        """[degree] weights of a peer that suspects nobody, which `dissensus` aims to cancel."""
        return peer.metropolis_weights()

    def outgoing(self, start: Tree, trained: Tree) -> Tree:
        """The stack that honest clients would send, from stacks of float variables."""
        return trained

    def encode(self, sent: Tree, axis: ClientAxis) -> Tree:
        """The stack of messages, as their receivers decode them."""
        return sent

    def message_bytes(self, shared: Variables) -> int:
        return payload(shared)

    def requested(self, gathering: Gathering) -> Array:
        """[clients, degree] flags of the messages that peers ask for. No other is sent."""
        return gathering.offered

    def combine(self, gathering: Gathering) -> tuple[Tree, Array, Array]:
        """The new stack of shared float variables, and the [clients, degree] weights and scores."""
        scores = gathering.scores(self.scorer)
        weights = gathering.weights(self.weigh, scores)
        own = self.shared_floats(gathering.peers.model)
        return gathering.exchange.mix(own, weights), weights, scores

    def remembered(
        self, gathering: Gathering, weights: Array, scores: Array, models: Variables
    ) -> Tree:
        """The stack of memories, once `combine` has given these and the peers have new `models`."""
        return gathering.peers.memory

    def working_bytes(self, model: Model) -> int:
        """What `combine` holds for one peer at a time, if that may exceed what training holds."""
        return 0

    def shared_floats(self, variables: Variables) -> Tree:
        return trees.floats(shared_part(self.batch_stats, variables))

    def global_model(self, mean: Callable[[Tree], Tree], per_client: dict[str, Tree]) -> Variables:
        """One model for the federation. `mean` averages a stack over the real clients."""
        return dict(mean(per_client["model"]))

    def resolve(self, facts: RunFacts) -> Self:
        return self

    def bind(self, facts: RunFacts) -> "PeerRound":
        facts.pipeline.refuse_server_stages()
        if not (facts.pipeline.compression.is_on and self.uses_graph):
            copies = None
        else:
            message = shared_part(self.batch_stats, facts.trainer.model.shapes)
            if self.message_bytes(message) != payload(message):
                reason = "the method has a code of its own. Unset method.bits, or choose another."
                facts.pipeline.refuse_tables(reason, "compression")
            copies = PublicCopies.of(facts, message)
        pipeline = facts.pipeline.replace(compression=Compression())
        return PeerRound.of(self, replace(facts, pipeline=pipeline), copies)


class PeerRound(Round[PeerRule]):
    """`copies` takes the place of the pipeline's compression."""

    copies: PublicCopies | None = None

    @property
    def message(self) -> Variables:
        return shared_part(self.rule.batch_stats, self.trainer.model.shapes)

    def first_state(self, key: Array, federation: Federation) -> tuple[Parts, Parts]:
        def equip(key: Array, model: Variables) -> Parts:
            memory = self.rule.new_memory(key, model)
            return {"optimizer": self.trainer.new_optimizer(model), "memory": memory}

        models = self.initial_models(key, federation, self.rule.same_init)
        seeds = keys.per_client(keys.derive(key, "memory"), federation.ids)
        own = {"model": models, **federation.axis.map(equip, seeds, models)}
        if self.copies:
            own["compression"] = self.copies.init(trees.floats(models["params"]), len(seeds))
        return own, {}

    def advance(self, key: Array, state: State, federation: Federation) -> tuple[State, Info]:
        def train(trainer: Trainer, samples: Samples, key: Array, own: Parts) -> Tree:
            client = Client(key, state.round, federation.rounds, trainer, samples, **own)
            client = self.rule.train(client)
            return client.model, {name: getattr(client, name) for name in own}

        rule, copies = self.rule, self.copies
        turn = Turn(key, state.round, federation, federation.ids).attended(self.pipeline.network)
        own = {name: state.per_client[name] for name in ("model", "optimizer", "memory")}
        outgoing, trained = turn.unless_absent(self.trained(train, turn, own), (own["model"], own))
        info: Info = {"bytes_sent": Traffic.of([(0, 0)])}
        if federation.graph is None:
            return state.advanced(trained), info | turn.attendance

        if not self.pipeline.attack.poisons_data:
            outgoing = trained["model"]  # one stack less
        messages, state = self._messages(turn, state, outgoing)
        model, params = trained["model"], trees.floats(trained["model"]["params"])
        if copies:
            judged = copies.judged(turn, state.per_client["compression"], params)
            model = trees.merge({"params": judged}, model)
        gather = partial(self._gathering, own["model"], model, trained["memory"], messages)
        exchange, sent = self._exchange(turn, messages, gather)
        mixed, weights, scores = rule.combine(gathering := gather(turn, exchange))
        if copies:
            mixed = mixed | {"params": copies.stepped(params, judged, mixed["params"])}
        after = {"model": trees.merge(mixed, trained["model"])}
        after["memory"] = rule.remembered(gathering, weights, scores, after["model"])
        after = turn.unless_absent(after, {name: own[name] for name in after})

        info["bytes_sent"], state = self._traffic(state, exchange, sent)
        if rule.selective:
            info["neighbours"], info["scores"] = exchange.neighbours, scores
            info["accepted"] = exchange.mask & (weights != 0)
        return state.advanced(trained | after), info | turn.attendance

    def global_model(self, state: State) -> Variables:
        return self.completed(self.rule.global_model(self.mean_model, state.per_client), state)

    @property
    def gathered_bytes(self) -> int:
        return self.rule.uses_graph * self.clients * trees.nbytes(self.message)

    def training_bytes(self, facts: RunFacts) -> int:
        return max(super().training_bytes(facts), self.rule.working_bytes(self.trainer.model))

    def judging_bytes(self, facts: RunFacts, images: int) -> int:
        if type(self.rule).scorer is PeerRule.scorer or not self.rule.scorer_runs_model:
            return 0
        model, rows = self.trainer.model, min(images, int(facts.validation_sizes.mean()))
        each = trees.nbytes(model.example) + model.activation_bytes // 4  # no gradient is taken
        return trees.nbytes(model.shapes) + rows * each

    def _messages(self, turn: Turn, state: State, outgoing: Variables) -> tuple[Messages, State]:
        rule = self.rule
        before, after = rule.shared_floats(state.per_client["model"]), rule.shared_floats(outgoing)
        messages = turn.messages(rule.outgoing(before, after), before)
        messages, state = self.staged(["privatise", "attack"], turn, state, messages)
        messages = messages.replace(models=rule.encode(messages.models, turn.federation.axis))
        messages, state = self.staged(["compress"], turn, state, messages)
        if self.copies is None:
            return messages, state
        public = state.per_client["compression"]
        messages, public = self.copies.published(turn, public, messages, self.context(turn))
        return messages, state.updated({"compression": public})

    def _exchange(
        self, turn: Turn, messages: Messages, gather: Callable[..., Gathering]
    ) -> tuple[Exchange, Array]:
        """What the peers hear, and [clients, degree] flags of what was sent, if only to be lost."""
        neighbours, offered = turn.links(messages.present)
        exchange = Exchange.on(turn.federation.axis, messages.models, neighbours, offered)
        sent = self.rule.requested(gather(turn, exchange))
        heard = self.pipeline.network.delivered(turn.key, turn.round, neighbours, sent)
        exchange = replace(exchange, mask=heard)
        if self.pipeline.attack.tailors:
            exchange = self._tailored(turn, messages, exchange, gather)
        return exchange, sent

    def _traffic(self, state: State, exchange: Exchange, sent: Array) -> tuple[Traffic, State]:
        size = self.pipeline.message_bytes(self.rule.message_bytes(self.message), self.message)
        if self.copies is None:
            return Traffic.of([(sent.sum(), size)]), state
        public, sizes = state.per_client["compression"], (size, self.message)
        traffic, public = self.copies.traffic(public, exchange, sent, *sizes)
        return traffic, state.updated({"compression": public})

    def _gathering(
        self,
        starts: Variables,
        models: Variables,
        memory: Tree,
        messages: Messages,
        turn: Turn,
        exchange: Exchange,
    ) -> Gathering:
        federation, (neighbours, offered) = turn.federation, turn.links(messages.present)
        common = {"round": turn.round, "rounds": federation.rounds, "trainer": self.trainer}
        peers = Peer(
            **trees.repeat(common, len(federation.ids)),
            model=models,
            start=starts,
            memory=memory,
            validation=cast(Samples, federation.validation),
            size=federation.train.size,
            present=exchange.mask,
            sizes=messages.sizes[neighbours],
            degrees=offered.sum(1)[neighbours],
            honest=turn.honest[neighbours],
        )
        train = cast(Samples, federation.train)
        return Gathering(peers, exchange, train, turn.seeds("rule"), offered)

    def _tailored(
        self, turn: Turn, messages: Messages, exchange: Exchange, gather: Callable[..., Gathering]
    ) -> Exchange:
        def outcome(turn: Turn, exchange: Exchange) -> Tree:
            return self.rule.combine(gather(turn, exchange))[0]

        rule, gathering = self.rule, gather(turn, exchange)
        weights, peers = gathering.each(rule.trusting_weights), gathering.peers
        models, encode = (
            rule.outgoing(peers.start, peers.model),
            partial(rule.encode, axis=exchange.axis),
        )
        return tailoring.for_peers(self, turn, messages, exchange, weights, models, outcome, encode)
