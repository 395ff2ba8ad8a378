"""How the outputs move under a fixed kernel: df/du = −r(f) G, with G = ηH/N.

Outputs are [classes, N], the faster layout. Each flow returns Σ_{u<t} r_u for each t in `steps`,
as [steps, classes, N].
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from lightyear_jax.kernels.chebyshev import Problem

_SUMMED_TERMS = 8  # the residual bends most at the start, so its first terms are added one by one


def cross_entropy(
    g: Array,
    f0: Array,
    targets: Array,
    real: Array,
    steps: Sequence[int],
    tolerance: Array | float,
    solve: Callable[[Problem], tuple[Array, Array, Array]],
) -> tuple[Array, Array]:
    """The sums for r = softmax f − Y, and how many products with G they took."""

    def derivative(state: Array) -> Array:
        residual = jnp.where(real[None], jax.nn.softmax(f0 - state[1], axis=0) - targets, 0)
        return jnp.stack([residual, residual @ g])

    def norm(state: Array) -> Array:
        """The state is (∫r, ∫r G), so up to a constant this is the norm of the update Jᵀ∫r."""
        return jnp.sqrt(jnp.abs(jnp.sum(state[0] * state[1])))

    def radius(state: Array) -> Array:
        """max_c ‖√d_c G √d_c‖_F, as softmax's Jacobian is at most diag(d), for d = 2p(1 − p)."""
        p = jax.nn.softmax(f0 - state[1], axis=0)
        d = 2 * p * (1 - p)
        return jnp.sqrt(((d @ squares) * d).sum(1).max())

    squares = g * g
    summed = min(_SUMMED_TERMS, steps[0])
    times = np.union1d(np.arange(1, summed + 1), steps)
    start = jnp.zeros((2, *f0.shape), f0.dtype)
    states, slopes, evaluations = solve(
        Problem(derivative, start, jnp.asarray(times, f0.dtype), radius, norm, tolerance)
    )
    integrals, residuals = states[:, 0], slopes[:, 0]
    first_terms = derivative(start)[0] + residuals[: summed - 1].sum(0)
    # Euler–Maclaurin: Σ_{k≤u<t} r_u ≈ ∫_k^t r du + (r_k − r_t)/2.
    corrected = integrals - residuals / 2
    sums = corrected + (first_terms - corrected[summed - 1])[None]
    return sums[np.searchsorted(times, steps)], evaluations


def squared_by_eigh(g: Array, residual: Array, steps: Sequence[int]) -> Array:
    """The sums for r_u = r_0 e^(−uG): a geometric series for each eigenvalue."""
    values, vectors = jnp.linalg.eigh(g)
    rates = jnp.maximum(values, 1e-20)[None]
    series = jnp.expm1(-jnp.asarray(steps, g.dtype)[:, None] * rates) / jnp.expm1(-rates)
    return jnp.asarray((series[:, None] * (residual @ vectors)[None]) @ vectors.T)


def squared_by_expm(g: Array, residual: Array, steps: Sequence[int]) -> Array:
    """The same sums, by repeated products with e^(−G)."""
    decay = jax.scipy.linalg.expm(-g, max_squarings=40)

    carry, sums = (residual, jnp.zeros_like(residual)), []
    for count in np.diff(steps, prepend=0).tolist():
        carry = lax.fori_loop(0, count, lambda _, c: (c[0] @ decay, c[1] + c[0]), carry)
        sums.append(carry[1])
    return jnp.stack(sums)
