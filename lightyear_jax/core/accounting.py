"""ε and the noise of the Poisson-sampled Gaussian mechanism, by Rényi accounting."""

import functools
import logging
from typing import Any

from lightyear_jax.core.errors import InputError

LEAST_NOISE, MOST_NOISE = 0.01, 1e6


@functools.lru_cache(maxsize=96)
def epsilon_of(noise: float, rate: float, rounds: int, delta: float) -> float:
    """For adding or removing one client, which joins each round with the chance `rate`."""
    if not rounds:
        return 0.0
    import dp_accounting as dp

    logging.getLogger("absl").setLevel(logging.CRITICAL)  # it reports each order that it skips
    one: Any = dp.PoissonSampledDpEvent(rate, dp.GaussianDpEvent(noise))
    accountant = dp.rdp.RdpAccountant().compose(dp.SelfComposedDpEvent(one, rounds))
    return float(accountant.get_epsilon(delta))


def noise_for(epsilon: float, rate: float, rounds: int, delta: float) -> float:
    """The least noise, to a part in ten thousand, whose ε is at most `epsilon`."""
    low, high = LEAST_NOISE, MOST_NOISE
    if epsilon_of(high, rate, rounds, delta) > epsilon:
        raise InputError(f"No noise reaches privacy.epsilon = {epsilon:g}. Raise it, or the delta.")
    while high > 1.0001 * low:
        middle = (low * high) ** 0.5
        is_enough = epsilon_of(middle, rate, rounds, delta) <= epsilon
        low, high = (low, middle) if is_enough else (middle, high)
    return high
