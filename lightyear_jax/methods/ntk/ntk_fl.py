"""NTK-FL (Yue et al., 2022)."""

import operator
from typing import Self

import jax.numpy as jnp
from jax import Array

from lightyear_jax.core import trees
from lightyear_jax.links.traffic import Traffic, payload
from lightyear_jax.methods import Federation, Info, State, option
from lightyear_jax.methods.rounds.kernel_round import KernelRound, Members, NtkRule
from lightyear_jax.methods.rounds.round import Parts
from lightyear_jax.methods.rounds.rule import RunFacts
from lightyear_jax.methods.rounds.turn import Turn, check_cohort


class NtkFl(NtkRule):
    """A server evolves its model by the NTK of a few sampled clients' samples."""

    copies_a_client = 1

    clients_per_round: int | None = option(None, "clients sampled; unset: topology.degree", ge=1)

    @property
    def uses_degree(self) -> bool:
        return self.clients_per_round is None

    def members(self, facts: RunFacts) -> int:
        return self.clients_per_round or max(1, min(facts.degree, facts.clients))

    def resolve(self, facts: RunFacts) -> Self:
        super().resolve(facts)
        reason = "ntk_fl's server takes no mean of updates. Choose a method such as fedavg."
        facts.pipeline.refuse_tables(reason, "privacy", "server")
        facts.pipeline.refuse(
            "ntk_fl's clients send Jacobians and labels, but no weights. "
            "Use label_flip or backdoor, or another method."
        )
        check_cohort(self.members(facts), facts.clients)
        return self.replace(clients_per_round=self.members(facts))

    def bind(self, facts: RunFacts) -> "NtkFlRound":
        return NtkFlRound.sized(self, facts)


class NtkFlRound(KernelRound[NtkFl]):
    @property
    def clients_at_once(self) -> int:
        return 1  # the server does all the work

    def first_state(self, key: Array, federation: Federation) -> tuple[Parts, Parts]:
        return {}, {"model": self.initial_model(key, federation.pretrained)}

    def advance(self, key: Array, state: State, federation: Federation) -> tuple[State, Info]:
        turn = Turn.of_cohort(key, state.round, federation, self.rule.clients_per_round or 1)
        network = self.pipeline.network
        turn = turn.attended(network)
        ids, train = turn.ids, trees.take(federation.train, turn.ids)
        sent, everyone = turn.taking_part, jnp.ones(len(ids), bool)
        heard, counts = network.uploaded(key, state.round, ids, sent), self.samples_used(train)
        members = Members(jnp.arange(len(ids)), counts * heard, everyone, turn.attackers)
        model, chosen = self.evolve(
            self.gather(self.pool(turn, train), members, operator.call),
            state.shared["model"],
            members,
            trees.take(train, 0),
            self.trainer.learning_rate(state.round),
        )
        model = trees.where(heard.any(), model, state.shared["model"])
        weights = (sent.sum(), self.rule.batches * payload(self.message))
        traffic = Traffic.of([weights, *self.jacobian_traffic(sent.sum(), (counts * sent).sum())])
        info: Info = {"bytes_sent": traffic, "best_step": chosen}
        if turn.present is not None:
            info["cohort"] = ids
        return state.advanced(shared={"model": model}), info | turn.attendance
