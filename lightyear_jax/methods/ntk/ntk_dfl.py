"""NTK-DFL (Thompson, Yue, Wong and Dai, 2025)."""

import dataclasses
from typing import Literal, Self

import jax.numpy as jnp
import optax
from jax import Array

from lightyear_jax.compute.samples import Samples
from lightyear_jax.core import trees
from lightyear_jax.core.trees import Tree, Variables
from lightyear_jax.links.exchange import Exchange
from lightyear_jax.links.traffic import Traffic, payload
from lightyear_jax.methods import Federation, Info, State, option
from lightyear_jax.methods.rounds import tailoring
from lightyear_jax.methods.rounds.kernel_round import KernelRound, Members, NtkRule
from lightyear_jax.methods.rounds.round import Parts
from lightyear_jax.methods.rounds.rule import RunFacts
from lightyear_jax.methods.rounds.turn import Turn
from lightyear_jax.stages import Messages
from lightyear_jax.stages.pipeline import SENDING


class NtkDfl(NtkRule):
    """Average with the neighbours, then evolve by the NTK of the whole neighbourhood's samples."""

    uses_graph = True

    average: bool = option(True, "average the weights over the neighbourhood each round")
    weighting: Literal["size", "uniform"] = option("size", "the paper's weights, or its code's")
    momentum: float | None = option(
        None, "Nesterov momentum on the round's update", traced=True, ge=0, lt=1
    )
    same_init: bool = option(True, "all clients start from the same weights")

    def members(self, facts: RunFacts) -> int:
        return facts.degree + 1

    def resolve(self, facts: RunFacts) -> Self:
        facts.pipeline.refuse_server_stages()
        super().resolve(facts)
        if not self.average:
            facts.pipeline.refuse(
                "with method.average = false, weights that are sent reach no one. "
                "Unset it, or use label_flip or backdoor."
            )
        return self

    def bind(self, facts: RunFacts) -> "NtkDflRound":
        return NtkDflRound.sized(self.replace(momentum=self.momentum or None), facts)


class NtkDflRound(KernelRound[NtkDfl]):
    """With d the evolution's update and v̄ the mean velocity: v ← βv̄ + d, and w ← w̄ + d + βv."""

    def busy_devices(self, facts: RunFacts) -> int:
        costs = self.rule.real_sides(facts).astype(float) ** 2
        return round(float(costs.sum() / costs.max(1).sum()))

    def first_state(self, key: Array, federation: Federation) -> tuple[Parts, Parts]:
        models = self.initial_models(key, federation, self.rule.same_init)
        params = trees.floats(models["params"])
        velocity = None if self.rule.momentum is None else trees.zeros_like(params)
        return {"model": models, "velocity": velocity, "start": self._kept(params)}, {}

    def advance(self, key: Array, state: State, federation: Federation) -> tuple[State, Info]:
        rule, own, network = self.rule, state.per_client, self.pipeline.network
        turn = Turn(key, state.round, federation, federation.ids).attended(network)
        start, velocity = trees.floats(own["model"]["params"]), own["velocity"]
        messages = turn.messages({"params": start}, {"params": own["start"]})
        messages, state = self.staged(SENDING, turn, state, messages)
        neighbours, used = turn.links(messages.present)
        mask = network.delivered(key, state.round, neighbours, used)
        if rule.average:
            sent = Exchange.on(federation.axis, messages.models, neighbours, mask)
            start, velocity = self._averaged(turn, messages, sent, own["model"], velocity)
        models = trees.merge({"params": start}, own["model"])
        evolved, chosen = self._evolved(turn, models, neighbours, mask)
        if rule.momentum is not None:
            update = trees.subtract(trees.floats(evolved["params"]), start)
            nesterov = optax.trace(rule.momentum, nesterov=True)
            update, (velocity,) = nesterov.update(update, optax.TraceState(velocity))
            evolved = trees.merge({"params": trees.add(start, update)}, evolved)

        # Weights and velocities go out to be averaged. Then each part needs the current weights.
        links, plain = used.sum(), payload(self.message)
        averaged = self.pipeline.message_bytes(plain, self.message) + plain * (velocity is not None)
        samples = jnp.where(used, self.samples_used(federation.train)[neighbours], 0).sum()
        weights = (links, rule.average * averaged + rule.batches * plain)
        traffic = Traffic.of([weights, *self.jacobian_traffic(links, samples)])
        after = {"model": evolved, "velocity": velocity, "start": self._kept(start)}
        after = turn.unless_absent(after, {name: own[name] for name in after})
        info: Info = {"bytes_sent": traffic, "best_step": chosen}
        return state.advanced(after), info | turn.attendance

    def _kept(self, start: Tree) -> Tree:
        """A round opens by sending the last one's result, so its update needs that one's start."""
        return start if any(stage.reads_updates for stage in self.pipeline.at().values()) else None

    def _averaged(
        self, turn: Turn, messages: Messages, sent: Exchange, models: Variables, velocity: Tree
    ) -> tuple[Tree, Tree]:
        sizes = messages.sizes if self.rule.weighting == "size" else jnp.ones_like(messages.sizes)
        theirs = jnp.where(sent.mask, sizes[sent.neighbours], 0)
        weights = theirs / jnp.maximum(sizes + theirs.sum(1), 1)[:, None]

        def mixed(turn: Turn, exchange: Exchange) -> Tree:
            return exchange.mix({"params": trees.floats(models["params"])}, weights)

        if velocity is not None:
            velocity = dataclasses.replace(sent, sent=velocity).mix(velocity, weights)
        if self.pipeline.attack.tailors:
            sent = tailoring.for_peers(self, turn, messages, sent, weights, models, mixed)
        return mixed(turn, sent)["params"], velocity

    def _evolved(self, turn: Turn, models: Variables, neighbours: Array, mask: Array) -> Tree:
        axis, train = turn.federation.axis, turn.federation.train
        assert isinstance(train, Samples)
        ids = jnp.column_stack([turn.ids, neighbours])
        present = jnp.pad(mask, [(0, 0), (1, 0)], constant_values=True)
        foreign = trees.repeat(jnp.arange(ids.shape[1]) > 0, len(ids))
        counts = jnp.where(present, self.samples_used(train)[ids], 0)
        members = Members(ids, counts, foreign, turn.attackers[ids])
        rates = jnp.full(len(ids), self.trainer.learning_rate(turn.round))
        return axis.map_fetching(
            lambda pool, model, members, *_: self.gather(pool, members, axis.fetch),
            self.evolve_unpadded if axis.chunk == 1 and not axis.lockstep else self.evolve,
            self.pool(turn, train),
            *(models, members, train.replace(x=None, y=None), rates),
        )
