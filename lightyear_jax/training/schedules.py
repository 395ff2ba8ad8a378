"""The learning rate of a round."""

import jax.numpy as jnp
from jax import Array

from lightyear_jax.host.plugins import Own
from lightyear_jax.training.options import TrainOptions


def learning_rate(options: TrainOptions, round: Array | int, rounds: Array | int | None) -> Array:
    """lr · lr_decay^t · s(t) · min(1, (t + 1)/(w + 1)), in round t from 0, with w of warm-up.

    `cosine` has s = ½(1 + cos(π (t − w)/(T − w))), and `step` s = step_factor^⌊t/step_rounds⌋.
    An own schedule gives lr · s itself.
    """
    schedule, warmup = options.schedule, options.warmup
    rate = schedule.function(round) if isinstance(schedule, Own) else options.lr
    rate *= jnp.power(options.lr_decay, round)
    if schedule == "cosine":
        assert rounds is not None
        done = jnp.maximum(jnp.minimum(round, rounds - 1) - warmup, 0)
        rate *= jnp.cos(jnp.pi / 2 * done / jnp.maximum(rounds - warmup, 1)) ** 2
    elif schedule == "step":
        rate *= jnp.power(options.step_factor, round // options.step_rounds)
    return jnp.asarray(rate * jnp.minimum(1, (round + 1) / (warmup + 1)) if warmup else rate)
