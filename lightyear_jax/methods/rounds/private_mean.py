"""A server's part in differential privacy: whom it samples, its noise, and the ε that holds."""

from typing import Any

import jax
import numpy as np
from flax import struct
from jax import Array

from lightyear_jax.core import accounting, trees
from lightyear_jax.core.errors import InputError, refuse_new, warn
from lightyear_jax.core.trees import Tree, Variables
from lightyear_jax.methods.rounds.needs import Facts, Needs
from lightyear_jax.stages.pipeline import Pipeline
from lightyear_jax.stages.privacy import Privacy

_OVERFLOW = 1e-18  # the chance that more clients join a round than it has room for
_CROWDED = 0.05  # the chance that they overflow its usual room
_LEAST_SPARED = 2**24  # entries of empty slots' models that are worth a second compiled round


class PrivateMean(struct.PyTreeNode):
    """(Σ clip(Δ_k, C) + N(0, z²C²I)) / (qN), where each of N clients is heard with the chance q.

    Attributes:
      noise, rate, expected: z, q and qN.
      slots: a round's room for clients that join independently. None for a rule that takes no
        plain mean: that keeps its cohort and its weights, and the noise is added to its step.
      usual_slots: a smaller room, for the rounds that fit it, where that saves much work.
      gap: why no ε holds, if none does.
    """

    clip: float
    noise: float
    rate: float
    expected: float
    delta: float
    slots: int | None = struct.field(pytree_node=False)
    usual_slots: int | None = struct.field(pytree_node=False)
    gap: str | None = struct.field(pytree_node=False)

    @classmethod
    def plan(cls, privacy: Privacy, facts: Facts, needs: Needs) -> "PrivateMean":
        cohort, message = needs.cohort_of(facts.clients), needs.sent(facts.model.shapes)
        rate = cohort / facts.clients * facts.pipeline.links.arrival
        if not rate:
            raise InputError(
                "No client is ever heard, so [privacy] has no mean to take. Lower network.dropout "
                "and network.link_loss below 1."
            )
        is_mean = needs.fixed_sum and not (needs.message or facts.uses("pre_aggregate"))
        gap, noise = _gap(facts.pipeline, is_mean, message), privacy.noise
        if needs.selection or needs.concurrency:
            cause = "method.selection" if needs.selection else "an asynchronous server"
            gap = f"under {cause}, who takes part is no matter of chance. Sample uniformly instead"
            is_mean = False
        if privacy.epsilon is not None:
            if gap:
                raise InputError(f"privacy.epsilon cannot be met: {gap}. Or give privacy.noise.")
            noise = accounting.noise_for(privacy.epsilon, rate, facts.rounds, privacy.delta)
        elif not noise:
            gap = "privacy.noise is 0"
        elif gap:
            warn(f"The run clips and adds noise, but states no epsilon: {gap}.")
        if not gap and privacy.delta * facts.clients >= 1:
            refuse_new(
                f"privacy.delta = {privacy.delta:g} would allow one of {facts.clients:,} clients "
                f"to be exposed outright. Set it well below {1 / facts.clients:.1g}."
            )
        assert privacy.clip is not None
        assert noise is not None
        slots, usual = (_room(facts.clients, cohort, chance) for chance in (_OVERFLOW, _CROWDED))
        saves = 3 * usual < 2 * slots and (slots - usual) * trees.count(message) >= _LEAST_SPARED
        rooms = (slots if is_mean else None, usual if is_mean and saves else None)
        return cls(privacy.clip, noise, rate, rate * facts.clients, privacy.delta, *rooms, gap)

    def noised(self, key: Array, step: Tree) -> Tree:
        def draw(key: Array, leaf: Array) -> Array:
            return jax.random.normal(key, leaf.shape, leaf.dtype)

        deviation = self.noise * self.clip / self.expected
        return trees.add(step, trees.map_random(draw, key, step), deviation)

    def spent(self, rounds: int) -> dict[str, Any]:
        """For the summary of a run of so many rounds."""
        known = (self.noise, self.rate, rounds, self.delta)
        epsilon = None if self.gap else accounting.epsilon_of(*known)
        return {
            "epsilon": epsilon if epsilon is not None and np.isfinite(epsilon) else None,
            "delta": self.delta,
            "noise": self.noise,
            "sampling_rate": self.rate,
        }


def _gap(pipeline: Pipeline, is_mean: bool, message: Variables) -> str | None:
    for name in pipeline.stages:
        if name not in ("privacy", "compression"):
            return f"[{name}] may mix clients' updates. Remove it"
    if not is_mean:
        return (
            "the analysis covers a plain mean of updates alone. Use a method such as fedavg, or "
            "declare needs.fixed_sum in a plain mean of your own"
        )
    if pipeline.attack.reads_others:
        return "the attackers read other clients' updates. Choose another attack"
    if buffers := [n for n, tree in message.items() if n != "params" and jax.tree.leaves(tree)]:
        return f"the model's {buffers[0]} are sent unclipped. Set method.batch_stats = local"
    return None


def _room(clients: int, cohort: int, overflow: float) -> int:
    from scipy.stats import binom

    counts = np.arange(cohort, min(clients, 2 * cohort + 200) + 1)
    return int(counts[np.argmax(binom.sf(counts, clients, cohort / clients) < overflow)])
