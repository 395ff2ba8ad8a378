"""NTK-DFL (Thompson, Yue, Wong and Dai, 2025)."""

from typing import ClassVar, Literal, Self

import jax.numpy as jnp
from jax import Array

from lightyear_jax.compute.samples import Samples
from lightyear_jax.core import keys, trees
from lightyear_jax.core.errors import InputError
from lightyear_jax.core.options import option
from lightyear_jax.core.trees import Tree, Variables
from lightyear_jax.methods.rounds.federation import Federation
from lightyear_jax.methods.rounds.kernel_round import KernelRound, Members, NtkRule
from lightyear_jax.methods.rounds.method import Info, State
from lightyear_jax.methods.rounds.rule import Round, Rule, RunFacts
from lightyear_jax.network.attacks import ModelAttack
from lightyear_jax.network.exchange import Exchange
from lightyear_jax.network.traffic import Traffic, payload


class NtkDfl(NtkRule):
    """Average with the neighbours, then evolve by the NTK of the whole neighbourhood's samples."""

    uses_graph: ClassVar[bool] = True

    average: bool = option(True, "average the weights over the neighbourhood each round")
    weighting: Literal["size", "uniform"] = option("size", "the paper's weights, or its code's")
    momentum: float | None = option(
        None, "β: Nesterov momentum on the round's update", traced=True, ge=0, lt=1
    )
    same_init: bool = option(True, "all clients start from the same weights")

    def members(self, facts: RunFacts) -> int:
        return facts.degree + 1

    def resolve(self, facts: RunFacts) -> Self:
        if not self.average and isinstance(facts.attack, ModelAttack):
            raise InputError(
                "With method.average = false nobody averages, so forged weights reach no one. "
                "Unset it, or use label_flip or backdoor."
            )
        return super().resolve(facts)

    def bind(self, facts: RunFacts) -> Round[Rule]:
        shape = (self.kernel_side(facts), self.part_sizes(facts)[0])
        rule = self.replace(momentum=self.momentum or None)
        return NtkDflRound(facts.clients, rule, facts.trainer, facts.attack, *shape)


class NtkDflRound(KernelRound[NtkDfl]):
    """With d the evolution's update and v̄ the mean velocity: v ← βv̄ + d, and w ← w̄ + d + βv."""

    def init(self, key: Array, federation: Federation) -> State:
        models = self.initial_models(key, federation, self.rule.same_init)
        params = trees.floats(models["params"])
        per_client = {
            "model": models,
            "velocity": None if self.rule.momentum is None else trees.zeros_like(params),
            "start": params if self.attack.reads_updates else None,
        }
        return State(jnp.zeros((), jnp.int32), per_client, {})

    def step(self, key: Array, state: State, federation: Federation) -> tuple[State, Info]:
        assert federation.graph is not None
        rule, models = self.rule, state.per_client["model"]
        neighbours, mask = federation.graph.at(state.round)
        start, velocity = self._averaged(key, state, federation, neighbours, mask)
        evolved, chosen = self._evolved(
            key, state.round, federation, trees.merge({"params": start}, models)
        )
        if rule.momentum is not None:
            params = trees.floats(evolved["params"])
            velocity = trees.add(trees.subtract(params, start), velocity, rule.momentum)
            evolved = trees.merge({"params": trees.add(params, velocity, rule.momentum)}, evolved)

        # Weights and velocities go out to be averaged. Then each part needs the current weights.
        vectors = rule.average * (1 + (rule.momentum is not None)) + rule.batches
        links = mask.sum()
        samples = jnp.where(mask, self.samples_used(federation.train)[neighbours], 0).sum()
        weights = (links, vectors * payload(self.trainer.model.shapes["params"]))
        traffic = Traffic.of([weights, *self.jacobian_traffic(links, samples)])
        kept_start = start if self.attack.reads_updates else None
        per_client = {"model": evolved, "velocity": velocity, "start": kept_start}
        return State(state.round + 1, per_client, {}), {"bytes_sent": traffic, "best_step": chosen}

    def global_model(self, state: State) -> Variables:
        return self.mean_model(state.per_client["model"])

    def _evolved(
        self, key: Array, round: Array, federation: Federation, models: Variables
    ) -> tuple[Variables, Array]:
        assert federation.graph is not None
        axis, train, (neighbours, mask) = (
            federation.axis,
            federation.train,
            federation.graph.at(round),
        )
        assert isinstance(train, Samples)
        ids = jnp.column_stack([federation.ids, neighbours])
        present = jnp.pad(mask, [(0, 0), (1, 0)], constant_values=True)
        foreign = trees.repeat(jnp.arange(ids.shape[1]) > 0, len(ids))
        counts = jnp.where(present, self.samples_used(train)[ids], 0)
        members = Members(ids, counts, foreign, federation.attackers[ids])
        rates = jnp.full(len(ids), self.trainer.learning_rate(round))
        return axis.map_fetching(  # type: ignore[no-any-return]
            lambda pool, model, members, *_: self.gather(pool, members, axis.fetch),
            self.evolve,
            self.pool(key, round, axis, federation.ids, train),
            *(models, members, train.replace(x=None, y=None), rates),
        )

    def _averaged(
        self, key: Array, state: State, federation: Federation, neighbours: Array, mask: Array
    ) -> tuple[Tree, Tree]:
        """w̄ and v̄."""
        params = trees.floats(state.per_client["model"]["params"])
        velocity = state.per_client["velocity"]
        if not self.rule.average:
            return params, velocity
        sent = self.attack.corrupt(
            self.trainer.model,
            federation.axis,
            keys.per_client(keys.derive(key, "attack", state.round), federation.ids),
            {"params": state.per_client["start"]},
            {"params": params},
            federation.attackers,
            federation.honest,
        )
        sizes = federation.train.size
        sizes = sizes if self.rule.weighting == "size" else jnp.ones_like(sizes)
        theirs = jnp.where(mask, sizes[neighbours], 0)
        weights = theirs / jnp.maximum(sizes + theirs.sum(1), 1)[:, None]
        exchange = Exchange.on(federation.axis, (sent["params"], velocity), neighbours, mask)
        start, velocity = exchange.mix((params, velocity), weights)
        return start, velocity
