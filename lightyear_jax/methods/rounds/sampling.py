"""Who takes part in a round."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from lightyear_jax.core import keys

_MOST_SHUFFLED = 100_000  # changing it would change the cohorts of stored runs


class Participants(NamedTuple):
    """The clients `ids`, which are the `rows` of the federation's stacks.

    `joined` flags those that take part, or is None if all always do.
    """

    ids: Array
    rows: Array | slice = slice(None)
    joined: Array | None = None


def fixed_size(key: Array, round: Array, clients: int, size: int) -> Participants:
    """`size` distinct clients, in the order of their ids."""
    if size == clients:
        return Participants(jnp.arange(clients), slice(clients))
    ids = jnp.sort(distinct(keys.derive(key, "cohort", round), clients, size))
    return Participants(ids, ids)


def distinct(key: Array, clients: int, size: int) -> Array:
    """`size` ids, in a random order."""
    if clients <= _MOST_SHUFFLED or 8 * size > clients:
        return keys.shuffled(key, clients, clients)[:size]
    # The first distinct draws, at a cost that follows the cohort. Too few has odds under 1e-50.
    draws = jax.random.randint(key, (2 * size + 64,), 0, clients)
    order = jnp.argsort(draws)
    repeats = jnp.diff(draws[order], prepend=-1) == 0
    return draws[order][jnp.lexsort((order, repeats))[:size]]


def poisson(key: Array, round: Array, clients: int, mean: int, slots: int) -> Participants:
    """Each client joins on its own. An empty slot's id is past the last, so no write reaches it."""
    draws = jax.random.bits(keys.derive(key, "volunteers", round), (clients,), jnp.uint32)
    joins = draws < np.uint32(2**32 * mean // clients)
    if slots == clients:
        return Participants(jnp.arange(clients), slice(clients), joins)
    # Steps of the golden ratio spread the filled slots evenly over any number of devices.
    spread = np.argsort(np.arange(slots) * (5**0.5 - 1) / 2 % 1)
    ids = jnp.flatnonzero(joins, size=slots, fill_value=clients)[spread]
    return Participants(ids, ids, ids < clients)
