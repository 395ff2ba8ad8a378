"""Matrix factorisations that may run under `vmap`."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import cho_factor, cho_solve

from lightyear_jax.core.trees import Tree


def unbatched(fn: Callable[..., Tree], *matrices: Array) -> Tree:
    """`fn(*matrices)`. On a CPU, `vmap` makes a loop of it, and not one call on a batch.

    JAX deals a batch out to XLA's threads, and waits for them on one of those same threads. Once
    every thread waits so, as two devices on two cores do, the program never ends.
    """
    # The lambda hides `fn`'s default arguments, which JAX would fill in and trace.
    looped = jax.custom_jvp(jax.custom_batching.sequential_vmap(lambda *arrays: fn(*arrays)))
    looped.defjvp(partial(jax.jvp, fn))  # a custom batching rule cannot be transposed
    return lax.platform_dependent(*matrices, cpu=looped, default=fn)


def spectral_norm(matrix: Array) -> Array:
    """The largest singular value. Unlike `jax.numpy`'s, it cannot hang a CPU under `vmap`.

    >>> float(spectral_norm(jnp.diag(jnp.array([2.0, -3.0]))))
    3.0
    """
    return jnp.asarray(unbatched(jnp.linalg.svdvals, matrix)[0])


def solve_positive(matrix: Array, right: Array, ridge: Array | float) -> Array:
    """(matrix + ridge · I)⁻¹ right, for a positive semi-definite matrix."""
    shifted = matrix + ridge * jnp.eye(len(matrix), dtype=matrix.dtype)
    return jnp.asarray(unbatched(lambda a, b: cho_solve(cho_factor(a), b), shifted, right))
