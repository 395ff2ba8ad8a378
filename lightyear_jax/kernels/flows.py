"""How the outputs move under a fixed kernel: df/du = −r(f) G, with G = ηH/N.

Outputs are [classes, N], the faster layout.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from lightyear_jax.compute.lapack import unbatched
from lightyear_jax.kernels.chebyshev import Problem, solve, solve_in_lockstep

Pair = tuple[Array, Array]
_SUMMED_TERMS = 8  # the residual bends most at the start, so its first terms are added one by one


class Flow(NamedTuple):
    """The residuals up to each t in `steps`, as [steps, classes, N].

    Attributes:
      sums: Σ_{u<t} r_u, which moves the weights.
      integrals: gives ∫₀ᵗ r du, which moves the outputs, if that is asked for.
      evaluations: how many products with G an iterative solver took.
    """

    sums: Array
    integrals: Callable[[], Array]
    evaluations: Array | int = 0


def by_steps(
    g: Array,
    f0: Array,
    targets: Array,
    real: Array,
    steps: Sequence[int],
    tolerance: Array | float,
    is_squared: bool,
    on_cpu: bool,
) -> Flow:
    """For r = softmax f − Y, or f − Y. The solver's state is the pair (∫r, ∫r G)."""
    # An accelerator takes a softmax in one kernel if the classes come last.
    axis = int(not on_cpu)

    def turned(values: Array) -> Array:
        return values if on_cpu else values.mT

    f0, targets, real = turned(f0), turned(targets), turned(real[None])

    def times_kernel(values: Array, kernel: Array) -> Array:
        return values @ kernel if on_cpu else kernel @ values

    def derivative(state: Pair) -> Pair:
        f = f0 - state[1]
        residual = jnp.where(real, (f if is_squared else jax.nn.softmax(f, axis)) - targets, 0)
        return residual, times_kernel(residual, g)

    def norm(state: Pair) -> Array:
        """Up to a constant, that of the update Jᵀ∫r."""
        return jnp.sqrt(jnp.abs(jnp.sum(state[0] * state[1])))

    def radius(slope: Pair) -> Array:
        """max_c ‖√d_c G √d_c‖_F, as softmax's Jacobian is at most diag(d), for d = 2p(1 − p)."""
        if is_squared:
            return jnp.asarray(frobenius)
        p = slope[0] + targets
        d = jnp.abs(2 * p * (1 - p))
        return jnp.sqrt((times_kernel(d.astype(squares.dtype), squares) * d).sum(1 - axis).max())

    squares = (g * g).astype(g.dtype if on_cpu else jnp.bfloat16)  # a bound needs few digits
    frobenius = jnp.linalg.norm(g)
    summed = min(_SUMMED_TERMS, steps[0])
    times = np.union1d(np.arange(1, summed + 1), steps)
    # A softmax grows less stiff as it saturates, and the squared loss never does.
    in_lockstep = partial(solve_in_lockstep, stages=30 if is_squared else 12)
    start = (jnp.zeros_like(f0), jnp.zeros_like(f0))
    (integrals, _), (residuals, _), evaluations = (solve if on_cpu else in_lockstep)(
        Problem(derivative, start, jnp.asarray(times, f0.dtype), radius, norm, tolerance)
    )
    first_terms = derivative(start)[0] + residuals[: summed - 1].sum(0)
    # Euler–Maclaurin: Σ_{k≤u<t} r_u ≈ ∫_k^t r du + (r_k − r_t)/2.
    corrected = integrals - residuals / 2
    sums = corrected + (first_terms - corrected[summed - 1])[None]
    asked = np.searchsorted(times, steps)
    return Flow(turned(sums[asked]), lambda: turned(integrals[asked]), evaluations)


def squared_by_eigh(g: Array, residual: Array, steps: Sequence[int]) -> Flow:
    """For r_u = r_0 e^(−uG): a geometric series for each eigenvalue."""
    values, vectors = unbatched(jnp.linalg.eigh, g)
    rates = jnp.maximum(values, 1e-20)[None]
    fitted = -jnp.expm1(-jnp.asarray(steps, g.dtype)[:, None] * rates)

    def scaled(factors: Array) -> Array:
        return jnp.asarray((factors[:, None] * (residual @ vectors)[None]) @ vectors.T)

    return Flow(scaled(fitted / -jnp.expm1(-rates)), lambda: scaled(fitted / rates))


def squared_by_expm(g: Array, residual: Array, steps: Sequence[int]) -> Flow:
    """The same, by repeated products with e^(−G)."""
    decay = _expm(-g)

    carry, found = (residual, jnp.zeros_like(residual)), []
    for count in np.diff(steps, prepend=0).tolist():
        carry = lax.fori_loop(0, count, lambda _, c: (c[0] @ decay, c[1] + c[0]), carry)
        found.append(carry[1])
    sums = jnp.stack(found)

    def integrals() -> Array:
        """The sums times ∫₀¹ e^(−uG) du, which is a corner of exp [[−G, I], [0, 0]]."""
        top = jnp.concatenate([-g, jnp.eye(len(g), dtype=g.dtype)], axis=1)
        whole = _expm(jnp.pad(top, ((0, len(g)), (0, 0))))
        return jnp.matmul(sums, whole[: len(g), len(g) :])

    return Flow(sums, integrals)


@jax.custom_vjp
def _expm(matrix: Array) -> Array:
    return jnp.asarray(unbatched(partial(jax.scipy.linalg.expm, max_squarings=40), matrix))


def _expm_pull_back(matrix: Array, cotangent: Array) -> tuple[Array]:
    """A corner of exp [[Aᵀ, C], [0, Aᵀ]]. JAX's own rule cannot be transposed under `vmap`."""
    scale = jnp.maximum(jnp.abs(cotangent).sum(0).max(), 1e-30)
    block = jnp.block([[matrix.T, cotangent / scale], [jnp.zeros_like(matrix), matrix.T]])
    return (scale * _expm(block)[: len(matrix), len(matrix) :],)


_expm.defvjp(lambda matrix: (_expm(matrix), matrix), _expm_pull_back)
