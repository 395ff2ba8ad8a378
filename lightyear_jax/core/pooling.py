"""The gradient of max-pooling without overlap, in a form cheaper on a CPU than XLA's own."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def is_plain_gradient(eqn: Any) -> bool:
    """Whether `eqn` differentiates a max-pooling whose windows tile its input without padding."""
    return (
        eqn.primitive.name == "select_and_scatter_add"
        and eqn.params["select_prim"] is lax.ge_p
        and eqn.params["window_strides"] == eqn.params["window_dimensions"]
        and not np.any(eqn.params["padding"])
        and math.prod(eqn.params["window_dimensions"]) <= 16
    )


def gradient(cotangent: Array, x: Array, window: tuple[int, ...]) -> Array:
    """Each window's cotangent, placed at the window's first largest entry of `x`."""
    covered = np.multiply(cotangent.shape, window)
    entries = [lax.slice(x, start, covered.tolist(), window) for start in np.ndindex(window)]
    best, winner = entries[0], jnp.zeros(cotangent.shape, jnp.int32)
    for index, entry in enumerate(entries[1:], 1):
        best, winner = jnp.maximum(best, entry), jnp.where(entry > best, index, winner)
    # Each axis is split in two: which window, and where within it.
    outer, inner = range(0, 2 * x.ndim, 2), range(1, 2 * x.ndim, 2)
    places = np.expand_dims(np.arange(len(entries), dtype=np.int32).reshape(window), tuple(outer))
    winner, cotangent = (
        jnp.expand_dims(a, inner) for a in lax.optimization_barrier((winner, cotangent))
    )
    spread = jnp.where(winner == places, cotangent, 0).reshape(covered)
    return jnp.pad(spread, [(0, rest) for rest in np.subtract(x.shape, covered)])
