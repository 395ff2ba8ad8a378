"""Which clients take part in a server's round."""

import jax
import jax.numpy as jnp
from jax import Array

from lightyear_jax.core import keys
from lightyear_jax.core.errors import InputError

_MOST_SHUFFLED = 100_000  # changing it would change the cohorts of stored runs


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
