"""Simulated time: what each client is expected to take, and a stopwatch for one round."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from lightyear_jax.core.errors import InputError
from lightyear_jax.links.clock import Clock
from lightyear_jax.methods.rounds.needs import Facts, Needs

SECONDS = "round_seconds"
"""A round's simulated length, in its info."""


class Effort(NamedTuple):
    """What it takes a client to have its say. Each is a number, or has one for each client.

    Attributes:
      samples: its work, in training samples. A forward pass alone is a third of one.
      bytes: the size of its message.

    >>> from lightyear_jax.methods import FedAvg
    >>> class Twice(FedAvg):
    ...     def train(self, client):
    ...         return client.fit().fit()
    ...     def effort(self, facts, usual):
    ...         return Effort(2 * usual.samples, usual.bytes)
    """

    samples: Any
    bytes: Any


def planned(clock: Clock, effort: Effort, download: int, needs: Needs, facts: Facts) -> Clock:
    """With each client's expected times, unless none can meet the deadline."""
    training = np.float32(np.asarray(effort.samples, float) / clock.speed)
    turn = np.float32(2 * clock.latency + (download + effort.bytes + 0.0) / clock.rate + training)
    if clock.deadline is not None and needs.links != "none":
        is_server = needs.links == "server"
        soonest = turn.min() if is_server else _soonest_heard(clock, training, effort.bytes, facts)
        if soonest > np.float32(clock.deadline):
            raise InputError(
                f"Nobody can meet clock.deadline = {clock.deadline:g}: the first message would "
                f"arrive after {soonest:.4g} seconds. Raise it, or the speeds and the rates."
            )
    return clock.replace(training=training, turn=turn)


def _soonest_heard(clock: Clock, training: Any, size: Any, facts: Facts) -> float:
    """On any link of the run's graphs, or the first that is in time. The slow send nothing."""
    assert facts.graph is not None
    soonest, size = np.inf, np.broadcast_to(np.float32(size), training.shape)
    deadline = np.float32(clock.deadline)
    for neighbours, mask in zip(*facts.graph, strict=True):
        is_on = mask & (training <= deadline)[:, None] & (training <= deadline)[neighbours]
        is_on = is_on if is_on.any() else mask
        ends = arrivals(clock, training, neighbours, is_on * size[neighbours])
        ends = np.maximum(np.asarray(ends), training[:, None])[is_on]
        if (soonest := min(soonest, ends.min(initial=np.inf))) <= deadline:
            break
    return float(soonest) if np.isfinite(soonest) else 0


def arrivals(clock: Clock, ready: Array, neighbours: Array, load: Array) -> Array:
    """[n, degree] times, from the [n] at which senders are `ready` and the bytes on each link.

    A client's messages share its rate, so one takes as long as the busier of its two ends.
    """
    sending = jnp.zeros(len(load)).at[neighbours].add(load) / clock.rate
    receiving = load.sum(1) / clock.rate
    transfer = jnp.maximum(sending[neighbours], receiving[:, None])
    return ready[neighbours] + clock.latency + transfer


@dataclass
class Stopwatch:
    """A round is a few exchanges, each of which all wait for, and the work after the last.

    Attributes:
      busy: [n] seconds that each client has spent since the last exchange.
      load: among peers, the [n, degree] bytes that are counted and have not travelled yet.
      least: how long the present exchange lasts, whatever arrives.
    """

    clock: Clock
    busy: Array
    elapsed: Array | float = 0.0
    load: Array | None = None
    least: Array | float = 0.0

    def lap(self, ends: Array, present: Array) -> None:
        """End an exchange once the last of those `present` is done, or at the deadline."""
        last = jnp.maximum(self.least, jnp.where(present, ends, 0).max())
        deadline = self.clock.deadline
        self.elapsed += last if deadline is None else jnp.minimum(last, deadline)
        self.busy, self.load, self.least = jnp.zeros_like(self.busy), None, 0.0

    def total(self, present: Array) -> Array:
        return self.elapsed + jnp.where(present, self.busy, 0).max()
