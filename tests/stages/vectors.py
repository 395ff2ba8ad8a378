"""Stages on plain vectors, which are updates from zero. The last `f` rows are the attackers'."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from lightyear_jax.compute.mapping import AXIS, ClientAxis
from lightyear_jax.stages import Context, Messages


def one_device():
    return ClientAxis(Mesh(np.array(jax.devices()[:1]), (AXIS,)))


def messages_of(x, present=None):
    n = len(x)
    present = jnp.ones(n, bool) if present is None else present
    starts = {"params": jnp.zeros_like(x)}
    return Messages({"params": x}, starts, jnp.arange(n), jnp.arange(1, n + 1), present)


@jax.jit
def applied(stage, messages, f, state, seed):
    attackers = messages.senders >= len(messages.senders) - f
    context = Context(0, 1, attackers, ~attackers, None, one_device())
    return stage.apply(jax.random.key(seed), state, messages, context)


def on_vectors(stage, x, f, state=None, present=None):
    """What is sent, and the stage's next state."""
    state = state or stage.init(None, {"params": x[0]})
    messages, state = applied(stage, messages_of(x, present), f, state, 0)
    return np.asarray(messages.models["params"]), state
