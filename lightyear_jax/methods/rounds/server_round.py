"""The server round: sample, train, pass the stages, and let a rule weigh and apply the updates."""

from functools import partial
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from lightyear_jax.compute.rows import gradient_chunk
from lightyear_jax.compute.samples import Samples, map_clients
from lightyear_jax.core import trees
from lightyear_jax.core.options import Options, option
from lightyear_jax.core.trees import Tree, Variables
from lightyear_jax.links.traffic import Traffic, payload
from lightyear_jax.methods.rounds import server_step, tailoring
from lightyear_jax.methods.rounds.client import Client
from lightyear_jax.methods.rounds.cohort import Cohort
from lightyear_jax.methods.rounds.federation import Federation
from lightyear_jax.methods.rounds.method import Info, Method, State
from lightyear_jax.methods.rounds.private_mean import PrivateMean
from lightyear_jax.methods.rounds.round import Parts, Round
from lightyear_jax.methods.rounds.rule import (
    BatchStats,
    RunFacts,
    Traits,
    batch_stats_option,
    shared_part,
)
from lightyear_jax.methods.rounds.turn import Turn, check_cohort
from lightyear_jax.stages import Messages
from lightyear_jax.training.trainer import Trainer

_SERVERS_OWN = {"model", "memory", "optimizer"}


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

    fine_tunes: ClassVar[bool] = False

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

    def fine_tuned(self, client: Client) -> Tree:
        """A client's memory for an evaluation, from the server's new model, if `fine_tunes`."""
        raise NotImplementedError

    @property
    def takes_plain_mean(self) -> bool:
        """Whether it reads nothing of a cohort but a mean of its updates, with fixed weights."""
        return False

    def extra_vectors(self) -> int:
        """How many parameter-sized vectors travel beside the model, both ways together."""
        return 0

    def cohort_size(self, clients: int) -> int:
        return self.clients_per_round or clients

    def resolve(self, facts: RunFacts) -> Self:
        check_cohort(self.cohort_size(facts.clients), facts.clients)
        return self

    def bind(self, facts: RunFacts) -> "ServerRound":
        pipeline, privacy = facts.pipeline, None
        if pipeline.privacy.is_on:
            message = shared_part(self.batch_stats, facts.trainer.model.shapes)
            cohort = self.cohort_size(facts.clients)
            privacy = PrivateMean.plan(facts, cohort, self.takes_plain_mean, message)
        return ServerRound.of(self, facts, privacy, facts.eval_every if self.fine_tunes else None)


class ServerRound(Round[ServerRule]):
    """`fine_tuning` is the number of rounds between two, for a rule that does any."""

    reads_listings = True

    privacy: PrivateMean | None = None
    fine_tuning: int | None = None

    @property
    def message(self) -> Variables:
        return shared_part(self.rule.batch_stats, self.trainer.model.shapes)

    @property
    def clients_at_once(self) -> int:
        return (self.privacy and self.privacy.slots) or self.rule.cohort_size(self.clients)

    def first_state(self, key: Array, federation: Federation) -> tuple[Parts, Parts]:
        model = self.initial_model(key, federation.pretrained)
        common, params = shared_part(self.rule.batch_stats, model), trees.floats(model["params"])
        local = {name: tree for name, tree in model.items() if name not in common}
        own = {"model": local, "memory": self.rule.new_client_memory(model)}
        server = {"model": common, "memory": self.rule.new_server_memory(params, self.clients)}
        if self.pipeline.server:
            server["optimizer"] = self.pipeline.server.init(params)
        return trees.repeat(own, len(federation.ids)), server

    def advance(self, key: Array, state: State, federation: Federation) -> tuple[State, Info]:
        size, privacy = self.rule.cohort_size(self.clients), self.privacy
        if not (privacy and privacy.slots and size < self.clients):
            return self._played(Turn.of_cohort(key, state.round, federation, size), state)
        invite = partial(Turn.of_volunteers, key, state.round, federation, size)
        slots, usual = privacy.slots, privacy.usual_slots
        if usual is None:
            return self._played(invite(slots), state)

        def in_usual_room() -> tuple[State, Info]:
            after, info = self._played(invite(usual), state)
            empty = (0, slots - usual)
            info["cohort"] = jnp.pad(info["cohort"], empty, constant_values=self.clients)
            info["weights"] = jnp.pad(info["weights"], empty)
            info["present"] = jnp.pad(info["present"], empty)
            return after, info

        fits = invite(slots).taking_part.sum() <= usual
        return lax.cond(fits, in_usual_room, lambda: self._played(invite(slots), state))  # type: ignore[no-any-return]

    def _played(self, invited: Turn, state: State) -> tuple[State, Info]:
        def train(trainer: Trainer, samples: Samples, key: Array, own: Tree, shared: Tree) -> Tree:
            client = self.rule.train(_client(turn, trainer, samples, key, own, shared))
            local = {name: client.model[name] for name in own["model"]}
            return client.model, ({"model": local, "memory": client.memory}, client.report)

        turn, federation = invited.attended(self.pipeline.network), invited.federation
        own = {name: state.per_client[name] for name in ("model", "memory")}
        server = {name: state.shared[name] for name in own}
        trained, (kept, reports) = self.trained(train, turn, own, server)
        starts, before = trees.repeat(server["model"], len(turn.ids)), trees.take(own, turn.rows)
        trained = turn.unless_absent(trained, starts | before["model"])
        kept = turn.unless_absent(kept, before)
        reports = turn.unless_absent(reports, trees.zeros_like(reports))

        models = trees.floats(shared_part(self.rule.batch_stats, trained))
        everyone = turn.messages(models, trees.floats(starts))
        decide = partial(self._decided, everyone, trained, reports)
        sent, state = self.staged(["privatise", "attack"], turn, state, everyone)
        if self.pipeline.attack.tailors:

            def outcome(turn: Turn, messages: Messages) -> Tree:
                return trees.floats(decide(turn, state, messages)[0].shared["model"])

            sent = tailoring.for_server(self, turn, sent, trained, outcome)
        state, info = decide(turn, state, sent)
        state = state.updated(federation.axis.put(own, turn.rows, kept))
        if self.fine_tuning is not None:
            state = self._fine_tuned(Turn(turn.key, state.round, federation, federation.ids), state)
        return state.advanced(), info

    @property
    def states_epsilon(self) -> bool:
        return self.privacy is not None and self.privacy.gap is None

    def without_epsilon(self, reason: str) -> Self:
        return self.replace(privacy=self.privacy and self.privacy.replace(gap=reason))

    @property
    def has_global_score(self) -> bool:
        """Beside an ε, a score must be of what the server could publish."""
        is_whole = trees.count(self.message) == trees.count(self.trainer.model.shapes)
        return is_whole or not self.states_epsilon

    def global_model(self, state: State) -> Variables:
        """Beside an ε, what stays with the clients is NaN in it, as their mean has no noise."""
        if self.has_global_score:
            return super().global_model(state)
        common, own = Method.model_parts(self, state)
        blank = jax.tree.map(lambda a: jnp.full(a.shape[1:], jnp.nan).astype(a.dtype), own)
        return self.completed({**common, **blank}, state)

    def stored_parts(self, state: State) -> tuple[Variables, Variables]:
        personal = self.rule.personal_model(state.per_client["memory"])
        return super().stored_parts(state) if personal is None else ({}, personal)

    def summary(self, rounds: int) -> tuple[dict[str, Any], dict[str, str]]:
        if self.privacy is None:
            return {}, {}
        spent, reason = self.privacy.spent(rounds), self.privacy.gap or "the noise is too small"
        return spent, {} if spent["epsilon"] is not None else {"epsilon": reason}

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
        heard, state = self.staged(["pre_aggregate"], turn, state, self._delivered(turn, sent))
        if may_lack := turn.present is not None or heard.present is not everyone.present:
            models = trees.where(heard.present, heard.models, heard.starts)
            heard = heard.replace(models=models, sizes=heard.sizes * heard.present)

        server = {name: state.shared[name] for name in state.shared if name in _SERVERS_OWN}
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
            key=turn.derived("rule"),
            present=heard.present,
            start={**trees.take(trained, 0), **server["model"]},
        )
        weights, step, memory = self._stepped(turn, cohort, may_lack)
        decided = (self.rule, self.pipeline.server, cohort, weights, step, heard.models, server)
        shared = server_step.applied(*decided) | {"memory": memory}
        # An empty round changes nothing, not even by momentum; but privacy must hide that too.
        if may_lack and self.privacy is None:
            shared = optax.tree.where(heard.present.any(), shared, server)

        info: Info = {
            "bytes_sent": self._traffic(everyone.present.sum(), sent.present.sum()),
            "cohort": turn.ids,
            "weights": server_step.mean_weights(weights),
        }
        return state.updated(shared=shared), info | turn.attendance

    def _delivered(self, turn: Turn, sent: Messages) -> Messages:
        network, privacy = self.pipeline.network, self.pipeline.privacy
        present = network.uploaded(turn.key, turn.round, turn.ids, sent.present)
        # An attacker does not clip, and compression can lengthen an update.
        if privacy.is_on and self.pipeline.at(["attack", "compress"]):
            sent = privacy.clipped(sent)
        return sent.replace(present=present)

    def _stepped(self, turn: Turn, cohort: Cohort, may_lack: bool) -> tuple[Tree, Tree, Tree]:
        """The weights, the step that the rule takes with them, and its next memory."""
        rule, privacy = self.rule, self.privacy
        if privacy and privacy.slots:
            key, axis = turn.derived("noise"), turn.federation.axis
            weights = axis.on_all(cohort.present / jnp.float32(privacy.expected))
            return weights, *server_step.private_update(rule, privacy, key, cohort, weights)
        cohort = rule.with_own_work(cohort)
        weights = server_step.weights_of(rule, cohort, may_lack)
        step, memory = rule.update(cohort, weights)
        return weights, privacy.noised(turn.derived("noise"), step) if privacy else step, memory

    def _fine_tuned(self, turn: Turn, state: State) -> State:
        def fine_tune(*arguments: Tree) -> Tree:
            return self.rule.fine_tuned(_client(turn, self.trainer, *arguments))

        def of_all() -> Tree:
            stacks = (federation.train, turn.seeds("fine-tuning"), own)
            return map_clients(federation.axis, fine_tune, *stacks, shared=(server,))

        federation, done = turn.federation, turn.round + 1
        own = {name: state.per_client[name] for name in ("model", "memory")}
        server = {name: state.shared[name] for name in own}
        assert self.fine_tuning is not None
        is_due = (done % self.fine_tuning == 0) | (done == federation.rounds)
        return state.updated({"memory": lax.cond(is_due, of_all, lambda: own["memory"])})

    def _traffic(self, receivers: Array, senders: Array) -> Traffic:
        model, down = self.trainer.model.shapes, payload(self.message)
        up = self.pipeline.message_bytes(down, self.message)
        # To score a model, the server needs the parts of it that it does not average too.
        up += payload(model) - down if Traits.of(self.rule).needs_shared_validation else 0
        up += self.rule.extra_vectors() * payload(model["params"])
        return Traffic.of([(receivers, down), (senders, up)])


def _client(
    turn: Turn, trainer: Trainer, samples: Samples, key: Array, own: Parts, server: Parts
) -> Client:
    model = {**server["model"], **own["model"]}
    start = (key, turn.round, turn.federation.rounds, trainer, samples, model)
    return Client(*start, trainer.new_optimizer(model), own["memory"], server["memory"])
