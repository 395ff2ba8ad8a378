"""The server round: sample, train, corrupt, and let a rule weigh and apply the updates."""

from typing import Self

import jax
import jax.numpy as jnp
from jax import Array

from lightyear_jax.compute.samples import Samples, of_clients
from lightyear_jax.core import keys, trees
from lightyear_jax.core.errors import InputError
from lightyear_jax.core.options import option
from lightyear_jax.core.trees import Tree, Variables
from lightyear_jax.methods.rounds.client import Client, train_clients
from lightyear_jax.methods.rounds.cohort import Cohort
from lightyear_jax.methods.rounds.federation import Federation
from lightyear_jax.methods.rounds.method import Info, State
from lightyear_jax.methods.rounds.rule import Round, Rule, RunFacts, SharingRule
from lightyear_jax.network.traffic import Traffic, payload
from lightyear_jax.training.trainer import Trainer

_MOST_SHUFFLED = 100_000  # changing it would change the cohorts of stored runs


class ServerRule(SharingRule):
    """θ ← θ + Σ_k w_k Δ_k. A rule gives the weights, and may change any other step.

    BatchNorm statistics go through `aggregate` alone, never through `update`.
    """

    clients_per_round: int | None = option(None, "clients sampled a round; unset: all", ge=1)

    def new_server_memory(self, params: Tree, clients: int) -> Tree:
        return None

    def new_client_memory(self, model: Variables) -> Tree:
        return None

    def train(self, client: Client) -> Client:
        return client.fit()

    def weigh(self, cohort: Cohort) -> Tree:
        """[cohort] weights, or a tree with such weights for each parameter tensor. Zero rejects."""
        raise NotImplementedError

    def aggregate(self, stack: Tree, weights: Tree) -> Tree:
        """One tree from a stack of the cohort's."""
        if isinstance(weights, jax.Array):
            return trees.weighted_sum(stack, weights)
        return jax.tree.map(trees.weighted_sum, stack, weights)

    def update(self, cohort: Cohort, weights: Tree) -> tuple[Tree, Tree]:
        """The step that is added to θ, and the server's new memory."""
        return self.aggregate(cohort.updates, weights), cohort.memory

    def personal_model(self, memory: Tree) -> Variables | None:
        """The models that clients are evaluated on, if they are not the server's."""
        return None

    def extra_vectors(self) -> int:
        """How many parameter-sized vectors travel beside the model, both ways together."""
        return 0

    def cohort_size(self, clients: int) -> int:
        return self.clients_per_round or clients

    def resolve(self, facts: RunFacts) -> Self:
        check_cohort(self.cohort_size(facts.clients), facts.clients)
        return self

    def clients_at_once(self, facts: RunFacts) -> int:
        return self.cohort_size(facts.clients)

    def working_copies(self, facts: RunFacts) -> int:
        return 2 * self.cohort_size(facts.clients)

    def bind(self, facts: RunFacts) -> Round[Rule]:
        return ServerRound(facts.clients, self, facts.trainer, facts.attack)


class ServerRound(Round[ServerRule]):
    def init(self, key: Array, federation: Federation) -> State:
        model = self.initial_model(key, federation.pretrained)
        common = self.rule.shared_part(model)
        local = {name: tree for name, tree in model.items() if name not in common}
        own = {"model": local, "memory": self.rule.new_client_memory(model)}
        memory = self.rule.new_server_memory(trees.floats(model["params"]), self.clients)
        per_client = trees.repeat(own, len(federation.ids))
        return State(jnp.zeros((), jnp.int32), per_client, {"model": common, "memory": memory})

    def step(self, key: Array, state: State, federation: Federation) -> tuple[State, Info]:
        rule, axis, server = self.rule, federation.axis, state.shared["model"]
        ids = sample_cohort(key, state.round, self.clients, rule.cohort_size(self.clients))

        def train(trainer: Trainer, samples: Samples, key: Array, own: Tree, shared: Tree) -> Tree:
            model = {**shared["model"], **own["model"]}
            client = Client(
                *(key, state.round, federation.rounds, trainer, samples, model),
                optimizer=trainer.new_optimizer(model),
                memory=own["memory"],
                broadcast=shared["memory"],
            )
            client = rule.train(client)
            kept = {
                "model": {name: client.model[name] for name in own["model"]},
                "memory": client.memory,
            }
            return client.model, (kept, client.report)

        def seeds(purpose: str) -> Array:
            return keys.per_client(keys.derive(key, purpose, state.round), ids)

        rows = slice(self.clients) if len(ids) == self.clients else ids
        own, attackers = trees.take((state.per_client, federation.attackers), rows)
        samples = of_clients(federation.train, rows)
        trained, (kept, reports) = train_clients(
            *(train, self.trainer, self.attack, federation, samples, attackers),
            seeds("train"),
            own,
            shared=(state.shared,),
        )
        start = trees.floats(server)
        starts = trees.repeat(start, len(ids))
        honest_copy = trees.floats(rule.shared_part(trained))
        sent = self.attack.corrupt(
            self.trainer.model, axis, seeds("attack"), starts, honest_copy, attackers, ~attackers
        )
        cohort = Cohort(
            round=state.round,
            trainer=self.trainer,
            ids=ids,
            sizes=samples.size,
            params=start["params"],
            models=trees.merge(sent, trained),
            updates=trees.subtract(sent["params"], starts["params"]),
            reports=reports,
            memory=state.shared["memory"],
            validation=federation.shared_validation,
            population=self.clients,
            axis=axis,
        )
        weights = rule.weigh(cohort)
        step, memory = rule.update(cohort, weights)
        overall = mean_weights(weights)
        buffers = {**start, "params": None}
        averaged = rule.aggregate({**sent, "params": None}, trees.normalised(overall))
        moved = trees.where(overall.any(), averaged, buffers)
        model = trees.merge({**moved, "params": trees.add(start["params"], step)}, server)

        if isinstance(rows, slice):
            per_client = axis.pad(kept)
        else:
            per_client = jax.tree.map(lambda all, new: all.at[ids].set(new), state.per_client, kept)
        traffic = Traffic.of([(len(ids), self._bytes_a_client())])
        info = {"bytes_sent": traffic, "cohort": ids, "weights": overall}
        return State(state.round + 1, per_client, {"model": model, "memory": memory}), info

    def model_parts(self, state: State) -> tuple[Variables, Variables]:
        personal = self.rule.personal_model(state.per_client["memory"])
        return super().model_parts(state) if personal is None else ({}, personal)

    def global_model(self, state: State) -> Variables:
        return {**state.shared["model"], **self.mean_model(state.per_client["model"])}

    def _bytes_a_client(self) -> int:
        model = self.trainer.model.shapes
        down = payload(self.rule.shared_part(model))
        # To score a model, the server needs its statistics even if it does not average them.
        up = payload(model) if self.rule.needs_shared_validation else down
        return down + up + self.rule.extra_vectors() * payload(model["params"])


def sample_cohort(key: Array, round: Array, clients: int, size: int) -> Array:
    """[size] distinct client ids, in order."""
    if size == clients:
        return jnp.arange(clients)
    key = keys.derive(key, "cohort", round)
    if clients <= _MOST_SHUFFLED or 8 * size > clients:
        return jnp.sort(keys.shuffled(key, clients, clients)[:size])
    # The first distinct draws, at a cost that follows the cohort. Too few has odds under 1e-50.
    draws = jax.random.randint(key, (2 * size + 64,), 0, clients)
    order = jnp.argsort(draws)
    repeats = jnp.diff(draws[order], prepend=-1) == 0
    return jnp.sort(draws[order][jnp.lexsort((order, repeats))[:size]])


def check_cohort(size: int, clients: int) -> None:
    if size > clients:
        raise InputError(
            f"A round would sample {size} clients, and there are {clients}. "
            "Lower method.clients_per_round."
        )


def mean_weights(weights: Tree) -> Array:
    """[cohort]: each client's weight, averaged over tensors if they have their own."""
    return jnp.stack(jax.tree.leaves(weights)).astype(jnp.float32).mean(0)
