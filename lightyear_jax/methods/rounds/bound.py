"""An algorithm bound to one run's model, training and stages: the method that `build` returns."""

from collections.abc import Mapping
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from lightyear_jax.compute.mapping import ClientAxis
from lightyear_jax.compute.unplaced import unplaced
from lightyear_jax.core import keys, options, trees
from lightyear_jax.core.errors import InputError, suggest
from lightyear_jax.core.trees import Tree, Variables
from lightyear_jax.links.traffic import payload
from lightyear_jax.methods.rounds import arrivals, choosing, sampling, timing
from lightyear_jax.methods.rounds.algorithm import Algorithm, Start
from lightyear_jax.methods.rounds.federation import Federation
from lightyear_jax.methods.rounds.method import Info, Method, Parts, State, check_stacks, layout
from lightyear_jax.methods.rounds.needs import Facts, Needs
from lightyear_jax.methods.rounds.peer_round import PeerRound
from lightyear_jax.methods.rounds.private_mean import PrivateMean
from lightyear_jax.methods.rounds.public_copies import PublicCopies
from lightyear_jax.methods.rounds.round import Round
from lightyear_jax.methods.rounds.server_round import ServerRound
from lightyear_jax.methods.selection import Selection
from lightyear_jax.models.divided import PERSONAL, Divided
from lightyear_jax.stages.compression import Compression
from lightyear_jax.stages.pipeline import PLAN, Pipeline
from lightyear_jax.training.trainer import Trainer


class BoundMethod(Method):
    """`privacy` is a server's part of `[privacy]`, and `copies` the peers' of `[compression]`."""

    algorithm: Algorithm
    trainer: Trainer
    pipeline: Pipeline
    privacy: PrivateMean | None = None
    copies: PublicCopies | None = None

    @classmethod
    def of(cls, algorithm: Algorithm, facts: Facts) -> Self:
        """From an algorithm that has resolved these `facts`."""
        needs, pipeline = algorithm.needs, facts.pipeline
        if needs.links != "server":
            reason = "peers have no server. Choose a server method."
            facts.refuse(reason, "pre_aggregate", "privacy", "server")
        else:
            _check_cohort(needs, facts.clients)
        if not needs.trains:
            facts.refuse("it needs clients that train by gradients. Use backdoor.", "plan")
        if code := options.table(needs.presets, "compression"):
            reason = "the method has a code of its own. Unset method.bits, or choose another."
            facts.refuse(reason, "compression")
            pipeline = pipeline.with_stage("compression", Compression(**code))
        if clock := pipeline.clock:
            message = needs.sent(facts.model.shapes)
            size = 0 if needs.message else pipeline.message_bytes(message)
            trainer = facts.trainer.replace(amount=pipeline.amounts)
            effort = algorithm.effort(facts, timing.Effort(trainer.visits(facts.train_sizes), size))
            clock = timing.planned(clock, effort, payload(message), needs, facts)
            pipeline = pipeline.replace(clock=clock)
        privacy = PrivateMean.plan(pipeline.privacy, facts, needs) if pipeline.privacy else None
        compression, copies = pipeline.compression, None
        if compression and compression.reads_updates and needs.links != "server":
            copies = PublicCopies.of(compression, facts) if needs.links == "graph" else None
            pipeline = pipeline.with_stage("compression", None)
        return cls(facts.clients, algorithm, facts.trainer, pipeline, privacy, copies)._preset()

    @property
    def needs(self) -> Needs:
        return self.algorithm.needs

    def with_options(self, values: Mapping[str, Any]) -> Self:
        """With other values for float keys of `[method]`, `[train]`, `[server]` and `[attack]`.

        They may be traced, so `jax.grad` and `jax.vmap` reach them.
        """
        tables = {"method": self.algorithm, "train": self.trainer.options}
        tables |= {"server": self.pipeline.server_options, "attack": self.pipeline.attack}
        known = [f"{name}.{key}" for name, one in tables.items() for key in options.traced(one)]
        for key in values.keys() - known:
            raise InputError(f"{key} is no float option of this method. {suggest(key, known)}")
        return self._with(values)

    def init(self, key: Array, federation: Federation) -> State:
        start = Start(key, federation, self.trainer)
        state = self.algorithm.first_state(start)
        if not isinstance(state, State):
            raise InputError("first_state must return State(0, per_client, shared).")
        state = jax.tree.map(jnp.asarray, state.replace(round=jnp.zeros((), jnp.int32)))
        check_stacks(state, federation)
        own, shared = self._of_settings(state, start)
        for name in (own.keys() & state.per_client) | (shared.keys() & state.shared):
            raise InputError(
                f"The run's settings keep a state called {name!r}. Rename the method's."
            )
        return _placed(state.updated(own, shared), federation.axis)

    def step(self, key: Array, state: State, federation: Federation) -> tuple[State, Info]:
        # Its options reach the devices in closures.
        method = self.replace(algorithm=unplaced(self.algorithm))._preset().holding(state)
        state, info = method._sampled(key, state, federation)
        return _placed(state, federation.axis), info

    def holding(self, state: State) -> Self:
        """With a model that takes its frozen parameters from `state`."""
        if not isinstance(model := self.trainer.model, Divided) or not model.frozen:
            return self
        held = model.holding(unplaced(lax.stop_gradient(state.shared["frozen"])))
        return self.replace(trainer=self.trainer.replace(model=held))

    def global_model(self, state: State) -> Variables:
        """Beside an ε, what stays with the clients is NaN in it, as that has no noise."""
        if self.states_epsilon:
            state = state.replace(per_client=jax.tree.map(_blank, state.per_client))
        return self._completed(self.algorithm.global_model(state, self._mean), state)

    def model_parts(self, state: State) -> tuple[Variables, Variables]:
        common, own = self.algorithm.model_parts(state)
        return self._completed(common, state), self.trainer.model.join(own)

    @property
    def states_epsilon(self) -> bool:
        return self.privacy is not None and self.privacy.gap is None

    @property
    def has_global_score(self) -> bool:
        """Beside an ε, a score must be of what the server could publish."""
        shapes = self.trainer.model.shapes
        return (
            trees.count(self.needs.sent(shapes)) == trees.count(shapes) or not self.states_epsilon
        )

    @property
    def clients_at_once(self) -> int:
        """How many clients it works on side by side, and so how many devices it can use."""
        if not self.needs.parallel:
            return 1
        return (self.privacy and self.privacy.slots) or self.needs.cohort_of(self.clients)

    def _of_settings(self, state: State, start: Start) -> tuple[Parts, Parts]:
        """The entries that the stages, `[server]` and `model.frozen` add to a first state."""
        key, federation, model = start.key, start.federation, self.trainer.model
        if model.personal and PERSONAL not in state.per_client.get("model", {}):
            raise InputError(
                'model.personal has no meaning here: the method keeps no "model" for each client. '
                "Unset it."
            )
        message = partial(self._message, federation=federation)
        shapes = (self.needs.sent(model.shapes), jax.eval_shape(message, model.shapes))
        own, shared = self.pipeline.init(key, *shapes, federation.ids, federation.axis)
        if (attack := self.pipeline.attack).plans:
            shared[PLAN] = jax.tree.map(jnp.asarray, attack.first_plan(model))
        if self.copies:
            first = federation.axis.map(message, self.algorithm.model_parts(state)[1])
            own["compression"] = self.copies.init(trees.floats(first["params"]))
        if server := self.pipeline.server:
            if "model" not in state.shared:
                raise InputError(
                    '[server] has no meaning here: the method shares no single "model". Unset it.'
                )
            shared["optimizer"] = server.init(trees.floats(state.shared["model"]["params"]))
        if (self.needs.concurrency or self._selection) and "model" not in state.shared:
            raise InputError('For a selection or a concurrency, share a single "model".')
        if self._selection:
            shared[choosing.HISTORY] = choosing.first(self._selection, self.clients)
        if (count := self.needs.concurrency) and (clock := self.pipeline.clock):
            shared[arrivals.AT_WORK] = arrivals.first(key, clock, count, state.shared["model"])
        if isinstance(model, Divided) and model.frozen:
            shared["frozen"] = model.frozen_part(start.whole_model(key, federation.pretrained))
        return own, shared

    def _sampled(self, key: Array, state: State, federation: Federation) -> tuple[State, Info]:
        def play(invited: sampling.Participants) -> tuple[State, Info]:
            return self.algorithm.run_round(round_of(invited))

        round_of, privacy = partial(self._round, key, state, federation), self.privacy
        size = self.needs.cohort_of(self.clients)
        draw = (key, state.round, self.clients, size)
        if self.needs.links != "server":
            return play(sampling.Participants(federation.ids))
        if self._selection:
            return choosing.Choosing(self._selection, round_of).played(
                size, self.algorithm.run_round
            )
        if self.needs.concurrency and (clock := self.pipeline.clock):
            stored = state.shared[arrivals.AT_WORK]
            found = arrivals.upcoming(key, state.round, clock, stored, size)
            ids = found.ended.clients
            after, info = self.algorithm.run_round(
                round_of(sampling.Participants(ids, ids), arrived=found.ended)
            )
            stored = arrivals.stored_with(found, stored, after.shared["model"])
            return after.updated(shared={arrivals.AT_WORK: stored}), info | {
                timing.SECONDS: found.seconds
            }
        if not (privacy and privacy.slots and size < self.clients):
            return play(sampling.fixed_size(*draw))
        slots, usual = privacy.slots, privacy.usual_slots
        everyone = sampling.poisson(*draw, slots)
        if usual is None:
            return play(everyone)

        def in_usual_room() -> tuple[State, Info]:
            def padded(rows: Array, fill: int = 0) -> Array:
                widths = [(0, slots - usual)] + [(0, 0)] * (rows.ndim - 1)
                return jnp.pad(rows, widths, constant_values=fill) if rows.ndim else rows

            after, info = play(sampling.poisson(*draw, usual))
            own = {"bytes_sent": info.pop("bytes_sent")}
            own["cohort"] = padded(info.pop("cohort"), self.clients)
            return after, jax.tree.map(padded, info) | own

        fits = jnp.asarray(everyone.joined).sum() <= usual
        return lax.cond(fits, in_usual_room, lambda: play(everyone))  # type: ignore[no-any-return]

    def _round(
        self,
        key: Array,
        state: State,
        federation: Federation,
        invited: sampling.Participants,
        **more: Any,
    ) -> Any:
        if (attending := self.pipeline.links.attending(key, state.round, invited.ids)) is not None:
            joined = invited.ids < self.clients if invited.joined is None else invited.joined
            invited = invited._replace(joined=federation.axis.on_all(joined & attending))
        parts = (self.needs, self.trainer, self.pipeline, key, state, federation, invited)
        if self.needs.links == "server":
            return ServerRound(*parts, self._outcome, privacy=self.privacy, **more)
        return PeerRound(*parts, self._outcome, copies=self.copies)

    @property
    def _selection(self) -> Selection | None:
        chosen = self.needs.selection
        return chosen if isinstance(chosen, Selection | None) else choosing.OfFunction(chosen)

    def _outcome(self, round: Round) -> Variables:
        """A stack of the receivers' models after a rehearsal: the peers', or the server's one."""
        state, _ = self.algorithm.run_round(round)
        if self.needs.links == "server":
            return dict(trees.repeat(self.algorithm.global_model(state, self._mean), 1))
        return self.algorithm.model_parts(state)[1]

    def _message(self, model: Variables, federation: Federation) -> Variables:
        if self.needs.message is None:
            return self.needs.sent(model)
        return {"params": self.needs.message(self.trainer, model, federation.shared_validation)}

    def _preset(self) -> Self:
        """Each step does this anew, so that a gradient reaches the options that are presets."""
        return self._with(self.needs.presets)

    def _with(self, values: Mapping[str, Any]) -> Self:
        method, train = options.table(values, "method"), options.table(values, "train")
        return self.replace(
            algorithm=self.algorithm.replace(**method),
            trainer=self.trainer.with_options(**train),
            pipeline=self.pipeline.with_options(values),
        )

    def _mean(self, stack: Tree) -> Tree:
        """Of the real clients' rows of a padded stack."""
        if not jax.tree.leaves(stack):
            return stack
        real = jnp.arange(trees.length(stack)) < self.clients
        mean = trees.weighted_sum(trees.floats(stack), real / self.clients)
        return trees.merge(mean, trees.take(stack, 0))

    def _completed(self, variables: Variables, state: State) -> Variables:
        """With the personal and the frozen parameters where the model's author put them."""
        return dict(trees.joined(self.trainer.model.join(variables), state.shared.get("frozen")))


def _check_cohort(needs: Needs, clients: int) -> None:
    cohort, working = needs.cohort_of(clients), needs.concurrency
    if cohort > clients:
        raise InputError(
            f"A round would sample {cohort} clients, and there are {clients}. "
            "Lower method.clients_per_round."
        )
    if working and not cohort <= working <= clients:
        raise InputError(
            f"method.concurrency = {working} is not valid. Give at least the {cohort} that a round "
            f"hears, and at most the {clients} clients that there are."
        )
    if needs.selection and working:
        raise InputError(
            "method.selection chooses a cohort, and an asynchronous server hears whoever comes "
            "next. Unset one of the two."
        )
    if needs.selection and cohort == clients:
        raise InputError(
            f"method.selection has no choice, as all {clients} clients take part. Set "
            "method.clients_per_round to fewer."
        )


def _placed(state: State, axis: ClientAxis) -> State:
    """`init` and `step` give one layout and no weak type, or a second step would compile anew."""
    strong = jax.tree.map(lambda a: a if keys.is_key(a) else jnp.asarray(a, a.dtype), state)
    return lax.with_sharding_constraint(strong, layout(axis))  # type: ignore[no-any-return]


def _blank(leaf: Array) -> Array:
    is_float = jnp.issubdtype(leaf.dtype, jnp.floating)
    return jnp.full_like(leaf, jnp.nan) if is_float else jnp.zeros_like(leaf)
