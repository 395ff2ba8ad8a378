"""NTK-FL (Yue et al., 2022)."""

import operator
from typing import Self

import jax.numpy as jnp
from jax import Array

from lightyear_jax.core import trees
from lightyear_jax.core.errors import InputError
from lightyear_jax.core.options import option
from lightyear_jax.core.trees import Variables
from lightyear_jax.methods.rounds.federation import Federation
from lightyear_jax.methods.rounds.kernel_round import KernelRound, Members, NtkRule
from lightyear_jax.methods.rounds.method import Info, State
from lightyear_jax.methods.rounds.rule import Round, Rule, RunFacts
from lightyear_jax.methods.rounds.server_round import check_cohort, sample_cohort
from lightyear_jax.network.attacks import ModelAttack
from lightyear_jax.network.traffic import Traffic, payload


class NtkFl(NtkRule):
    """A server evolves its model by the NTK of a few sampled clients' samples."""

    clients_per_round: int | None = option(None, "clients sampled; unset: topology.degree", ge=1)

    def members(self, facts: RunFacts) -> int:
        return self.clients_per_round or max(1, min(facts.degree, facts.clients))

    def resolve(self, facts: RunFacts) -> Self:
        if isinstance(facts.attack, ModelAttack):
            raise InputError(
                "ntk_fl's clients send Jacobians and labels but no weights, so an attack on "
                "weights has no meaning. Use label_flip or backdoor."
            )
        check_cohort(self.members(facts), facts.clients)
        return super().resolve(facts).replace(clients_per_round=self.members(facts))

    def clients_at_once(self, facts: RunFacts) -> int:
        return 1  # the server does all the work

    def working_copies(self, facts: RunFacts) -> int:
        return 1

    def bind(self, facts: RunFacts) -> Round[Rule]:
        shape = (self.kernel_side(facts), self.part_sizes(facts)[0])
        return NtkFlRound(facts.clients, self, facts.trainer, facts.attack, *shape)


class NtkFlRound(KernelRound[NtkFl]):
    def init(self, key: Array, federation: Federation) -> State:
        return State(
            jnp.zeros((), jnp.int32), {}, {"model": self.initial_model(key, federation.pretrained)}
        )

    def step(self, key: Array, state: State, federation: Federation) -> tuple[State, Info]:
        ids = sample_cohort(key, state.round, self.clients, self.rule.clients_per_round or 1)
        train = trees.take(federation.train, ids)
        counts, everyone = self.samples_used(train), jnp.ones(len(ids), bool)
        members = Members(jnp.arange(len(ids)), counts, everyone, federation.attackers[ids])
        pool = self.pool(key, state.round, federation.axis, ids, train)
        model, chosen = self.evolve(
            self.gather(pool, members, operator.call),
            state.shared["model"],
            members,
            trees.take(train, 0),
            self.trainer.learning_rate(state.round),
        )
        weights = (len(ids), self.rule.batches * payload(self.trainer.model.shapes["params"]))
        traffic = Traffic.of([weights, *self.jacobian_traffic(len(ids), counts.sum())])
        return State(state.round + 1, {}, {"model": model}), {
            "bytes_sent": traffic,
            "best_step": chosen,
        }

    def global_model(self, state: State) -> Variables:
        return dict(state.shared["model"])
