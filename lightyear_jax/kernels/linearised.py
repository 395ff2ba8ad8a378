"""The linearised model, and where its training by the squared loss ends."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from lightyear_jax.compute.lapack import solve_positive, unbatched
from lightyear_jax.core import trees
from lightyear_jax.core.errors import InputError
from lightyear_jax.core.trees import Tree
from lightyear_jax.kernels import targets
from lightyear_jax.kernels.calling import AnyModel
from lightyear_jax.kernels.jacobian import Jacobian
from lightyear_jax.kernels.network_function import as_batch, as_function, warn_unless
from lightyear_jax.kernels.ntk import kernel_of
from lightyear_jax.kernels.structured import DEFAULT_BUDGET, Form


def linearize(model: AnyModel, variables: Tree) -> Callable[[Tree, ArrayLike], Array]:
    """g(other, x) = f(θ, x) + J(x)(θ′ − θ), where θ′ are the parameters in `other` variables.

    >>> g = linearize(lambda w, x: w**2 * x, 3.0)
    >>> g(4.0, jnp.ones(1)).tolist()
    [15.0]
    """
    network, params = as_function(model, variables)
    start = trees.floats(params)

    def linearised(other: Tree, x: ArrayLike) -> Array:
        end, x = trees.floats(as_function(model, other)[1]), as_batch(x)
        if jax.tree.map(jnp.shape, end) != jax.tree.map(jnp.shape, start):
            raise InputError("These variables are another model's. Give some like the first.")
        outputs = network.fast(lambda floats: network(trees.merge(floats, params), x))
        with jax.default_matmul_precision("highest"):
            f, change = jax.jvp(
                outputs, (start,), (trees.subtract(trees.merge(end, start), start),)
            )
        return jnp.asarray(f + change)

    return linearised


def kernel_regression(
    model: AnyModel,
    variables: Tree,
    x: ArrayLike,
    y: ArrayLike,
    x_test: ArrayLike,
    *,
    ridge: Array | float = 0.0,
    trace: bool = True,
    layers: Sequence[str] | str | None = None,
    memory: int = DEFAULT_BUDGET,
) -> Array:
    """f(x_test) + H(x_test, x) (H(x, x) + λI)⁻¹ (y − f(x)): the squared loss at infinite time.

    Args:
      y: targets in the shape of the outputs on `x`, or [N] labels, which become one-hot rows.
      ridge: λ. With 0, directions that rounding hides in H are left unfitted, with a warning.
      trace: false takes the untraced kernel, which gives the linearised model's own limit.
      model, variables, x, layers, memory: as in `empirical_ntk`.

    >>> x, y = jnp.array([[1.0], [2.0]]), jnp.array([3.0, 5.0])
    >>> line = lambda w, x: w[0] * x + w[1]
    >>> kernel_regression(line, jnp.zeros(2), x, y, jnp.array([[4.0]])).round(2).tolist()
    [[9.0]]
    """
    network, params = as_function(model, variables)
    x, y = as_batch(x), jnp.asarray(y)
    x_test = as_batch(x_test, "x_test", like=x)
    if jnp.ndim(ridge) or (not isinstance(ridge, jax.core.Tracer) and not 0 <= ridge < np.inf):
        raise InputError(f"ridge = {ridge} is not valid. Give one number, from 0 up.")
    with jax.default_matmul_precision("highest"):
        f, f_test = (
            Jacobian(network, params, a, layers, int(memory)).outputs() for a in (x, x_test)
        )
        shape = jax.eval_shape(network, params, x).shape
        if y.shape == shape or f.shape[1] == 1:
            y = y.reshape(len(y), -1).astype(f.dtype)
        goal = targets.of(y, f.shape, jnp.ones(len(x), bool), "squared")
        residual = jnp.where(goal.are_valid, goal.values.T - f, jnp.nan)

        def kernel(rows: Array, columns: Array | None) -> Array:
            form: Form = "mean" if trace else "untraced"
            h = kernel_of(network, params, rows, columns, "auto", layers, form, int(memory))
            return h if trace else h.swapaxes(1, 2).reshape(-1, f.size)

        weights = _solved(kernel(x, None), residual if trace else residual.reshape(-1, 1), ridge)
        change = (kernel(x_test, x) @ weights).reshape(f_test.shape)
    return (f_test + change).reshape(-1, *shape[1:])


def _solved(kernel: Array, right: Array, ridge: Array | float) -> Array:
    if isinstance(ridge, jax.core.Tracer) or ridge:
        found = solve_positive(kernel, right, ridge)
        is_broken = ~jnp.isfinite(kernel).all() | ~jnp.isfinite(right).all()
        warn_unless(
            jnp.isfinite(found).all() | is_broken, "The ridge is lost in rounding. Raise it."
        )
        return found
    values, vectors = unbatched(jnp.linalg.eigh, kernel)
    is_hidden = values <= 10 * np.finfo(kernel.dtype).eps * values[-1]
    parts = vectors.T @ right
    warn_unless(
        ~(jnp.linalg.norm(is_hidden[:, None] * parts) > 1e-3 * jnp.linalg.norm(parts)),
        f"The kernel is singular in {kernel.dtype}, so y is fitted by least squares. Give a ridge.",
    )
    return jnp.asarray(vectors @ (parts / jnp.where(is_hidden, jnp.inf, values)[:, None]))
