"""The steps of a round with a server: broadcast, send, and average or update."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from lightyear_jax.core import keys, trees
from lightyear_jax.core.errors import InputError
from lightyear_jax.core.trees import Tree, Variables
from lightyear_jax.links.traffic import payload
from lightyear_jax.methods.rounds import tailoring
from lightyear_jax.methods.rounds.arrivals import AT_WORK, Jobs
from lightyear_jax.methods.rounds.client import Trained
from lightyear_jax.methods.rounds.cohort import Cohort
from lightyear_jax.methods.rounds.method import Info, Parts, State
from lightyear_jax.methods.rounds.pooling import Pooled, Pooling
from lightyear_jax.methods.rounds.private_mean import PrivateMean
from lightyear_jax.methods.rounds.round import Round
from lightyear_jax.methods.rounds.sampling import Participants
from lightyear_jax.methods.rounds.timing import Stopwatch
from lightyear_jax.stages.stage import Messages


@dataclass
class ServerRound(Round):
    """A round of the sampled clients. One in which the server hears nobody changes nothing there.

    >>> from lightyear_jax import build
    >>> from lightyear_jax.methods import FedAvg
    >>> class Counting(FedAvg):
    ...     def run_round(self, round):
    ...         state, info = super().run_round(round)
    ...         return state, info | {"samples": round.sizes.sum()}
    >>> method, federation = build({}, method=Counting)
    """

    privacy: PrivateMean | None = None
    arrived: Jobs | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._heard: Array | None = None
        self._arriving: Array | None = None  # before `[defence]` has merged any
        self._has_broadcast, self._has_model = False, jnp.zeros(len(self.ids), bool)

    @property
    def heard(self) -> Array:
        """[n] flags of the clients whose messages have arrived."""
        return self.present if self._arriving is None else self._arriving

    @property
    def staleness(self) -> Array:
        """[n] rounds since each client fetched its model, under `needs.concurrency`."""
        return 0 * self.ids if self.arrived is None else self.number - self.arrived.rounds

    @property
    def fetched(self) -> Variables:
        """A stack of the shared `model`, as it was that many rounds ago."""
        if self.arrived is None:
            return dict(trees.repeat(self.shared["model"], len(self.ids)))
        return dict(trees.take(*self._versions))

    @property
    def is_private_sum(self) -> bool:
        """Whether `[privacy]` fixes the weights, so that only a noisy sum may be read."""
        return bool(self.privacy and self.privacy.slots)

    def broadcast(self, tree: Tree) -> Tree:
        """`tree` itself, counted as sent to each client. By default, one model is counted."""
        self._has_broadcast = True
        self.count(self.present & ~self._has_model, payload(tree))
        return tree

    def wait(self, upload: Array | float = 0) -> None:
        """End an exchange, once each client has sent so many bytes. The late miss the round."""
        if watch := self._watch:
            clock = watch.clock
            ends = 2 * clock.latency + watch.busy + upload / clock.rate
            ends = ends if self.arrived is None else clock.turn
            watch.lap(ends, self.present)
            self._drop_late(ends)

    def send(self, trained: Trained, extra_bytes: int = 0, scales: Array | None = None) -> Cohort:
        """What the server hears, after clipping, the attack, compression, losses and `[defence]`.

        `extra_bytes` is the size of whatever a message holds beside the model. The server
        multiplies the updates by their [n] `scales` as they arrive.
        """
        if not self._has_broadcast:
            self.broadcast(self.needs.sent(self.trainer.model.shapes))
        if self.needs.message is None and self.needs.shared_validation:
            # To score a model, the server needs the parts of it that it does not average too.
            extra_bytes += payload(self.trainer.model.shapes) - payload(self._message_shapes)
        size = self.message_bytes + extra_bytes
        self.wait(float(size))
        messages, outgoing = self._messages(trained), self._outgoing(trained)
        if self.pipeline.attack.tailors:
            messages = tailoring.for_server(self, messages, outgoing)
        sent = self._compressed(messages, trained)
        self._traffic.append((sent.present.sum(), size))
        heard = self._delivered(sent)
        if scales is not None:
            heard = heard.with_updates(jax.vmap(trees.scale)(heard.updates, scales))
        self._arriving, heard = heard.present, self._staged(["pre_aggregate"], heard)
        if self.participants.joined is not None or heard.present is not self.present:
            models = trees.where(heard.present, heard.models, heard.starts)
            heard = heard.replace(models=models, sizes=heard.sizes * heard.present)
        if (axis := self.federation.axis).differentiable:
            # XLA aborts on the derivative of a sort along rows that its devices share unevenly.
            heard = jax.tree.map(axis.on_all, heard)
        self._heard = heard.present
        return Cohort(
            round=self.number,
            trainer=self.trainer,
            ids=self.ids,
            sizes=heard.sizes,
            params=trees.take(heard.starts["params"], 0),
            models=heard.models if self.needs.message else trees.merge(heard.models, outgoing),
            updates=heard.updates,
            reports=self.unless_absent(trained.report, trees.zeros_like(trained.report)),
            memory=None,
            validation=self.federation.shared_validation,
            population=self.federation.clients,
            axis=self.federation.axis,
            key=self.key("rule"),
            present=heard.present,
            start=trees.take(outgoing, 0) | self.needs.sent(trees.take(trained.start, 0)),
        )

    def average(self, cohort: Cohort, model: Variables, groups: Array | None = None) -> Variables:
        """θ + Σ p_k Δ_k, by the clients' sizes, or under `[privacy]` by their noisy sum.

        With [n] `groups`, `model` is a stack, and each of its rows takes the mean of one group.
        """
        stack = trees.repeat(model, 1) if groups is None else model
        groups = 0 * self.ids if groups is None else groups
        members = (jnp.arange(trees.length(stack))[:, None] == groups[None]) & self._heard_row
        weights = jax.vmap(cohort.by_size)(members)
        sent = {**trees.floats(self.needs.sent(cohort.models)), "params": None}
        buffers = lax.map(partial(trees.weighted_sum, sent), weights)
        buffers = trees.where(members.any(1), buffers, trees.floats(trees.within(stack, sent)))
        if self.is_private_sum:
            step = self._noisy_sums(cohort, members)
        else:
            step = lax.map(partial(trees.weighted_sum, cohort.updates), weights)
        if stack is not model:
            step, buffers = trees.take((step, buffers), 0)
        return self.update(model, step, buffers)

    def private_mean(self, cohort: Cohort) -> tuple[Cohort, Array]:
        """A cohort of one, whose update is the noisy mean, and the [n] weights of that mean.

        Whatever a rule does with that cohort keeps the ε.
        """
        mean, one = self._noisy_sums(cohort, self._heard_row), jnp.ones(1, jnp.int32)
        models = {"params": trees.add(trees.repeat(cohort.params, 1), mean)}
        hidden = {"ids": 0 * one, "sizes": one, "present": one > 0, "reports": None, "start": None}
        weights = self._fixed_weights(cohort.present)
        return cohort.replace(updates=mean, models=models, **hidden), weights

    def update(self, model: Variables, step: Tree, buffers: Variables | None = None) -> Variables:
        """θ + `step`, through `[server]` and with the noise of `[privacy]`, and new `buffers`."""
        if self.privacy and "privacy" not in self._applied:
            if self.is_private_sum:
                raise InputError(
                    "The method declares a fixed sum, and takes a step of its own. Use "
                    "round.average or round.private_mean, or unset needs.fixed_sum."
                )
            step = self.privacy.noised(self.key("noise"), step)
        params = trees.floats(model["params"])
        if server := self.pipeline.server:
            key, state = keys.derive(self.key("rule"), "optimizer"), self.shared["optimizer"]
            step, self._shared["optimizer"] = server.update(key, step, state, params)
        self._applied |= {"privacy", "server"}
        return dict(trees.merge({**(buffers or {}), "params": trees.add(params, step)}, model))

    def pool(self, pooling: Pooling, fn: Callable[[Pooled], Tree]) -> tuple[Tree, Array]:
        """`fn` of the samples of all clients that are heard, and how many samples they sent."""
        self._applied.add("poison")
        self.wait()
        self._heard = self.pipeline.links.uploaded(self.seed, self.number, self.ids, self.present)
        result = pooling.on_server(self, fn, self._heard)
        return result, jnp.where(self.present, pooling.used(self.sizes), 0).sum()

    def everyone(self, state: State) -> "ServerRound":
        """A round of the same number from `state`, for work that all clients do and never send."""
        state, everyone = state.replace(round=self.number), Participants(self.federation.ids)
        return replace(self, state=state, participants=everyone, arrived=None, _replayed=[])

    def finish(
        self, per_client: Parts | None = None, shared: Parts | None = None, info: Info | None = None
    ) -> tuple[State, Info]:
        shared = dict(shared or {})
        if self.pipeline.server and "optimizer" in self._shared:
            shared["optimizer"] = self._shared["optimizer"]
        own = {"cohort": self.ids} | ({"staleness": self.staleness} if self.arrived else {})
        state, info = super().finish(per_client, shared, own | (info or {}))
        # An empty round changes nothing, not even by momentum; but privacy must hide that too.
        if self._heard is not None and self.privacy is None:
            before = {name: self.state.shared[name] for name in shared}
            state = state.updated(shared=optax.tree.where(self._heard.any(), shared, before))
        return state, info

    def follow(self, polls: list["ServerRound"]) -> None:
        """Begin where these exchanges have ended. Whom they reached has the model already."""
        for poll in polls:
            self._traffic += poll._traffic
            self._has_model |= jnp.isin(self.ids, jnp.where(poll.present, poll.ids, -1))
            if self._watch and poll._watch:
                self._watch.elapsed += poll._watch.elapsed

    @property
    def _versions(self) -> tuple[Tree, Any]:
        if self.arrived is None:
            return None, None
        return self.shared[AT_WORK]["versions"], self.arrived.places

    def _carry(self, watch: Stopwatch, load: Array) -> None:
        watch.busy += (load if load.ndim else load / self.present.sum().clip(1)) / watch.clock.rate

    @property
    def _heard_row(self) -> Array:
        assert self._heard is not None
        return self._heard[None]

    def _delivered(self, sent: Messages) -> Messages:
        present = self.pipeline.links.uploaded(self.seed, self.number, self.ids, sent.present)
        # An attacker does not clip, and compression can lengthen an update.
        if (privacy := self.pipeline.privacy) and self.pipeline.at(["attack", "compress"]):
            sent = privacy.clipped(sent)
        return sent.replace(present=present)

    def _fixed_weights(self, members: Array) -> Array:
        """One over the expected cohort for each member, whoever else came."""
        assert self.privacy is not None
        return self.federation.axis.on_all(members / jnp.float32(self.privacy.expected))

    def _noisy_sums(self, cohort: Cohort, members: Array) -> Tree:
        """A stack, from [groups, n] flags. A client is in one group, so one noise hides it."""
        assert self.privacy is not None
        if "privacy" in self._applied:
            raise InputError(
                "The epsilon covers one noisy sum a round, and the method takes a second. Give "
                "round.average all its groups at once."
            )
        self._applied.add("privacy")
        sums = lax.map(partial(trees.weighted_sum, cohort.updates), self._fixed_weights(members))
        return self.privacy.noised(self.key("noise"), sums)
