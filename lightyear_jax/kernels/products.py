"""What can be known of a kernel without forming it: its products, and its top eigenpairs."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from lightyear_jax.core.errors import InputError
from lightyear_jax.core.trees import Tree
from lightyear_jax.kernels.calling import AnyModel
from lightyear_jax.kernels.jacobian import Jacobian
from lightyear_jax.kernels.network_function import as_batch, as_function, warn_unless
from lightyear_jax.kernels.structured import DEFAULT_BUDGET

_MOST_ITERATIONS = 100


def ntk_vector_product(
    model: AnyModel,
    variables: Tree,
    x: ArrayLike,
    v: ArrayLike,
    x2: ArrayLike | None = None,
    *,
    layers: Sequence[str] | str | None = None,
    memory: int = DEFAULT_BUDGET,
) -> Array:
    """J(x) J(x2)ᵀ v, which is the untraced kernel times v, at the cost of about two gradients.

    Args:
      v: [M, C], or in the shape of the model's outputs on `x2`. The result is [N, ...] likewise.
      model, variables, x, x2, layers, memory: as in `empirical_ntk`.

    >>> x, v = jnp.array([[1.0, 0.0], [1.0, 2.0]]), jnp.array([[1.0], [-1.0]])
    >>> ntk_vector_product(lambda w, x: x @ w, jnp.ones((2, 1)), x, v).tolist()
    [[0.0], [-4.0]]
    """
    network, params = as_function(model, variables)
    x, v = as_batch(x), jnp.asarray(v)
    x2 = x if x2 is None else as_batch(x2, "x2", like=x)
    with jax.default_matmul_precision("highest"):
        left = Jacobian(network, params, x, layers, int(memory))
        right = left if x2 is x else Jacobian(network, params, x2, layers, int(memory))
        shape = jax.eval_shape(network, params, x2).shape
        if v.shape not in (shape, (len(x2), right.classes)):
            raise InputError(f"v has shape {v.shape}. Give one number an output: {shape}.")
        return left.times(right.transposed_times(v.reshape(len(v), -1))).reshape(-1, *v.shape[1:])


def ntk_eigenpairs(
    model: AnyModel,
    variables: Tree,
    x: ArrayLike,
    k: int,
    *,
    trace: bool = True,
    layers: Sequence[str] | str | None = None,
    tolerance: float = 1e-3,
    memory: int = DEFAULT_BUDGET,
) -> tuple[Array, Array]:
    """The k largest eigenvalues of `empirical_ntk`'s kernel, and their vectors, by LOBPCG.

    Args:
      trace: false takes the untraced kernel, as a matrix of N·C rows. A product with that is C
        times cheaper.
      tolerance: the largest ‖H u − λ u‖/λ. A pair that misses it is NaN.
      model, variables, x, layers, memory: as in `empirical_ntk`.

    Returns:
      [k] values, from the largest down, and [N, k] or [N, C, k] vectors of length 1.

    >>> x = jnp.diag(jnp.arange(1.0, 13.0))
    >>> values, vectors = ntk_eigenpairs(lambda w, x: x @ w, jnp.ones((12, 1)), x, 2)
    >>> values.round().tolist(), abs(vectors).argmax(0).tolist()
    ([144.0, 121.0], [11, 10])
    """
    network, params = as_function(model, variables)
    with jax.default_matmul_precision("highest"):
        jacobian = Jacobian(network, params, as_batch(x), layers, int(memory))
        samples, classes = jacobian.samples, jacobian.classes

        def untraced(v: Array) -> Array:
            return jacobian.times(jacobian.transposed_times(v.reshape(samples, classes))).ravel()

        def traced(v: Array) -> Array:
            def of_class(c: Array) -> Array:
                alone = jnp.zeros((samples, classes), v.dtype).at[:, c].set(v)
                return untraced(alone).reshape(samples, classes)[:, c]

            return jnp.mean(lax.map(of_class, jnp.arange(classes)), axis=0)

        shape = (samples,) if trace else (samples, classes)
        side, dtype = int(np.prod(shape)), jax.eval_shape(jacobian.outputs).dtype
        if not isinstance(k, int | np.integer) or not 1 <= k <= side:
            raise InputError(
                f"k = {k!r} is not valid. The kernel has {side:,} rows: give 1 to that."
            )
        product = jax.jit(lambda columns: lax.map(traced if trace else untraced, columns.T).T)
        values, vectors = _top_pairs(product, side, int(k), dtype, tolerance)
    return values, vectors.reshape(*shape, k)


def _top_pairs(
    product: Callable[[Array], Array], side: int, k: int, dtype: np.dtype, tolerance: float
) -> tuple[Array, Array]:
    from jax.experimental.sparse.linalg import lobpcg_standard

    if 5 * k >= side:  # too few rows for LOBPCG, and no more products than it would take
        values, vectors = jnp.linalg.eigh(product(jnp.eye(side, dtype=dtype)))
        return values[::-1][:k], vectors[:, ::-1][:, :k]
    start = jax.random.normal(jax.random.key(0), (side, k), dtype)
    # Its test is ‖H u − λ u‖ < 10 · side · tol · (λ + ‖H u‖).
    values, vectors, _ = lobpcg_standard(product, start, _MOST_ITERATIONS, tolerance / (40 * side))
    errors = jnp.linalg.norm(product(vectors) - values[None] * vectors, axis=0)
    found = errors <= tolerance * values + 30 * np.finfo(dtype).eps * values[0]
    warn_unless(found.all(), "Some eigenpairs did not converge, and are NaN. Raise the tolerance.")
    return jnp.where(found, values, jnp.nan), jnp.where(found[None], vectors, jnp.nan)
