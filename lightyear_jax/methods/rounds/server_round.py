"""The server round: sample, train, pass the stages, and let a rule weigh and apply the updates."""

from functools import partial
from typing import Self

import chex
import jax
import jax.numpy as jnp
import optax
from jax import Array

from lightyear_jax.compute.samples import Samples
from lightyear_jax.core import keys, trees
from lightyear_jax.core.errors import refusing
from lightyear_jax.core.options import Options, option
from lightyear_jax.core.trees import Tree, Variables
from lightyear_jax.methods.rounds import tailoring
from lightyear_jax.methods.rounds.client import Client
from lightyear_jax.methods.rounds.cohort import Cohort
from lightyear_jax.methods.rounds.federation import Federation
from lightyear_jax.methods.rounds.method import Info, State
from lightyear_jax.methods.rounds.round import Parts, Round
from lightyear_jax.methods.rounds.rule import (
    BatchStats,
    RunFacts,
    Traits,
    batch_stats_option,
    shared_part,
)
from lightyear_jax.methods.rounds.turn import Turn, check_cohort
from lightyear_jax.network.traffic import Traffic, payload
from lightyear_jax.stages import Messages
from lightyear_jax.training.trainer import Trainer, gradient_chunk


class ServerRule(Options):
    """θ ← θ + Σ_k w_k Δ_k. A rule gives the weights, and may change any other step.

    BatchNorm statistics go through `aggregate` alone, never through `update`.

    >>> class Lottery(ServerRule):
    ...     def weigh(self, cohort):
    ...         return jax.random.dirichlet(cohort.key, 1.0 * cohort.sizes)
    >>> from lightyear_jax import build
    >>> method, federation = build({"method.clients_per_round": 3}, method=Lottery)
    >>> key = jax.random.key(0)
    >>> state = jax.eval_shape(method.init, key, federation)
    >>> jax.eval_shape(method.step, key, state, federation)[1]["weights"].shape
    (3,)
    """

    batch_stats: BatchStats = batch_stats_option()
    clients_per_round: int | None = option(None, "clients sampled a round; unset: all", ge=1)

    def new_server_memory(self, params: Tree, clients: int) -> Tree:
        return None

    def new_client_memory(self, model: Variables) -> Tree:
        return None

    def train(self, client: Client) -> Client:
        return client.fit()

    def with_own_work(self, cohort: Cohort) -> Cohort:
        """The cohort that `weigh` and `update` get, for work that both need."""
        return cohort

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

    def bind(self, facts: RunFacts) -> "ServerRound":
        return ServerRound.of(self, facts)


class ServerRound(Round[ServerRule]):
    reads_listings = True

    @property
    def message(self) -> Variables:
        return shared_part(self.rule.batch_stats, self.trainer.model.shapes)

    @property
    def clients_at_once(self) -> int:
        return self.rule.cohort_size(self.clients)

    def first_state(self, key: Array, federation: Federation) -> tuple[Parts, Parts]:
        model = self.initial_model(key, federation.pretrained)
        common = shared_part(self.rule.batch_stats, model)
        local = {name: tree for name, tree in model.items() if name not in common}
        own = {"model": local, "memory": self.rule.new_client_memory(model)}
        memory = self.rule.new_server_memory(trees.floats(model["params"]), self.clients)
        return trees.repeat(own, len(federation.ids)), {"model": common, "memory": memory}

    def step(self, key: Array, state: State, federation: Federation) -> tuple[State, Info]:
        def train(trainer: Trainer, samples: Samples, key: Array, own: Tree, shared: Tree) -> Tree:
            model = {**shared["model"], **own["model"]}
            start = (key, state.round, federation.rounds, trainer, samples, model)
            fresh = trainer.new_optimizer(model)
            client = self.rule.train(Client(*start, fresh, own["memory"], shared["memory"]))
            local = {name: client.model[name] for name in own["model"]}
            return client.model, ({"model": local, "memory": client.memory}, client.report)

        turn = Turn.of_cohort(key, state.round, federation, self.clients_at_once)
        own = {name: state.per_client[name] for name in ("model", "memory")}
        server = {name: state.shared[name] for name in own}
        trained, (kept, reports) = self.trained(train, turn, own, server)

        models = trees.floats(shared_part(self.rule.batch_stats, trained))
        everyone = turn.messages(models, trees.repeat(trees.floats(server["model"]), len(turn.ids)))
        decide = partial(self._decided, everyone, trained, reports)
        sent, state = self.staged(["privatise", "attack"], turn, state, everyone)
        if self.pipeline.attack.tailors:

            def outcome(turn: Turn, messages: Messages) -> Tree:
                return trees.floats(decide(turn, state, messages)[0].shared["model"])

            sent = tailoring.for_server(self, turn, sent, trained, outcome)
        state, info = decide(turn, state, sent)
        return state.advanced(federation.axis.put(own, turn.rows, kept)), info

    def model_parts(self, state: State) -> tuple[Variables, Variables]:
        personal = self.rule.personal_model(state.per_client["memory"])
        return super().model_parts(state) if personal is None else ({}, personal)

    def judging_bytes(self, facts: RunFacts, images: int) -> int:
        if not Traits.of(self.rule).needs_shared_validation:
            return 0
        model, size = self.trainer.model, facts.shared_validation
        chunk = gradient_chunk(model.input_shape, size, None if model.on_cpu else images)
        return 2 * trees.nbytes(model.shapes) + chunk * model.activation_bytes

    def _decided(
        self,
        everyone: Messages,
        trained: Variables,
        reports: Tree,
        turn: Turn,
        state: State,
        messages: Messages,
    ) -> tuple[State, Info]:
        """The rest of the round, once attackers have had their say."""
        sent, state = self.staged(["compress"], turn, state, messages)
        heard, state = self.staged(["pre_aggregate"], turn, state, sent)
        if may_lack := heard.present is not everyone.present:
            models = trees.where(heard.present, heard.models, heard.starts)
            heard = heard.replace(models=models, sizes=heard.sizes * heard.present)

        server = {name: state.shared[name] for name in ("model", "memory")}
        cohort = Cohort(
            round=state.round,
            trainer=self.trainer,
            ids=turn.ids,
            sizes=heard.sizes,
            params=trees.floats(server["model"]["params"]),
            models=trees.merge(heard.models, trained),
            updates=heard.updates,
            reports=reports,
            memory=server["memory"],
            validation=turn.federation.shared_validation,
            population=self.clients,
            axis=turn.federation.axis,
            key=keys.derive(turn.key, "rule", state.round),
            present=heard.present,
            start={**trees.take(trained, 0), **server["model"]},
        )
        cohort = self.rule.with_own_work(cohort)
        weights = self.rule.weigh(cohort)
        with refusing("A server rule's weigh must return [cohort] weights, or a tree of such."):
            chex.assert_shape(jax.tree.leaves(weights), turn.ids.shape)
        if may_lack:
            weights = jax.tree.map(lambda one: _renormalised(one, heard.present), weights)
        shared = self._applied(cohort, weights, heard.models, server["model"])
        if may_lack:  # an empty round changes nothing, not even by momentum
            shared = optax.tree.where(heard.present.any(), shared, server)

        traffic = self._traffic(len(turn.ids), sent.present.sum())
        info: Info = {"bytes_sent": traffic, "cohort": turn.ids, "weights": mean_weights(weights)}
        return state.updated(shared=shared), info

    def _applied(self, cohort: Cohort, weights: Tree, heard: Variables, server: Variables) -> Parts:
        """The server's next model and memory."""
        step, memory = self.rule.update(cohort, weights)
        overall = mean_weights(weights)
        averaged = self.rule.aggregate({**heard, "params": None}, trees.normalised(overall))
        buffers = trees.where(overall.any(), averaged, trees.floats({**server, "params": None}))
        model = trees.merge({**buffers, "params": trees.add(cohort.params, step)}, server)
        return {"model": model, "memory": memory}

    def _traffic(self, sampled: int, senders: Array) -> Traffic:
        model, down = self.trainer.model.shapes, payload(self.message)
        up = self.pipeline.message_bytes(down, self.message)
        # To score a model, the server needs its statistics even if it does not average them.
        up += payload(model) - down if Traits.of(self.rule).needs_shared_validation else 0
        up += self.rule.extra_vectors() * payload(model["params"])
        return Traffic.of([(sampled, down), (senders, up)])


def _renormalised(weights: Array, present: Array) -> Array:
    """The same total, among those present."""
    kept = jnp.where(present, weights, 0)
    total = jnp.where(jnp.isfinite(weights), weights, kept).sum()
    return kept * jnp.where(kept.sum() != 0, total / kept.sum(), 1)


def mean_weights(weights: Tree) -> Array:
    """[cohort]: each client's weight, averaged over tensors if they have their own."""
    return jnp.stack(jax.tree.leaves(weights)).astype(jnp.float32).mean(0)
