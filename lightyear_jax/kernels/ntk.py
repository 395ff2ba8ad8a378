"""The empirical neural tangent kernel."""

from collections.abc import Sequence
from typing import Literal, get_args

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from lightyear_jax.core import trees
from lightyear_jax.core.errors import InputError, suggest
from lightyear_jax.core.trees import Tree, Variables
from lightyear_jax.kernels import neural_tangents_backend
from lightyear_jax.kernels.network_function import Network, as_function, on_one_sample
from lightyear_jax.kernels.structured import DEFAULT_BUDGET, TangentKernel
from lightyear_jax.models.adapter import Model

Backend = Literal["auto", "structured", "jacrev", "neural_tangents"]


def empirical_ntk(
    model: nn.Module | Model,
    variables: Variables,
    x: ArrayLike,
    x2: ArrayLike | None = None,
    *,
    backend: Backend = "auto",
    layers: Sequence[str] | str | None = None,
    per_class: bool = False,
    memory: int = DEFAULT_BUDGET,
) -> Array:
    """H[m, n] = (1/C) Σ_c ⟨∂f_c(x_m)/∂θ, ∂f_c(x2_n)/∂θ⟩, in evaluation mode.

    Args:
      model: any linen module with C outputs a sample.
      variables: what its `init` returns. θ is their `params`.
      x, x2: [m, ...] and [n, ...] inputs; `x2` is `x` by default.
      backend: all are exact. `auto` is `structured`, which takes each layer's cheapest path.
      layers: restrict θ to these submodules, such as `"Dense_0"` or `"encoder/norm"`.
      per_class: return each class's term, [C, m, n], instead of their mean, [m, n].
      memory: about how many bytes of Jacobians and sensitivities to hold at once.

    A dense layer's kernel is x·x′ + 1:

    >>> model, x = nn.Dense(3), jnp.array([[1.0, 0.0], [1.0, 2.0]])
    >>> empirical_ntk(model, model.init(jax.random.key(0), x), x).round(4).tolist()
    [[2.0, 2.0], [2.0, 6.0]]
    """
    network, params = as_function(model, variables)
    others = None if x2 is None else jnp.asarray(x2)
    return kernel_of(network, params, jnp.asarray(x), others, backend, layers, per_class, memory)


def ntk_paths(
    model: nn.Module | Model,
    variables: Variables,
    x: ArrayLike,
    *,
    backend: Backend = "auto",
    layers: Sequence[str] | str | None = None,
) -> dict[str, str]:
    """The path that `empirical_ntk` takes for each parameter. Nothing is computed.

    The paths are `output`, `factored`, `contracted`, `jacrev` and `neural_tangents`.

    >>> model, x = nn.Dense(3), jnp.ones((2, 4))
    >>> ntk_paths(model, model.init(jax.random.key(0), x), x, backend="jacrev")
    {'bias': 'jacrev', 'kernel': 'jacrev'}
    """
    paths = _plan(*as_function(model, variables), jnp.asarray(x), backend, layers).paths
    return dict.fromkeys(paths, backend) if backend == "neural_tangents" else paths


def kernel_of(
    network: Network,
    params: Tree,
    x: Array,
    x2: Array | None = None,
    backend: Backend = "auto",
    layers: Sequence[str] | str | None = None,
    per_class: bool = False,
    budget: int = DEFAULT_BUDGET,
) -> Array:
    with jax.default_matmul_precision("highest"):  # GPUs would round float32 products to TF32
        plan = _plan(network, params, x, backend, layers)
        if backend == "neural_tangents":
            each = plan.classes * (trees.nbytes(params) + plan.anatomy.program.activation_bytes())
            return neural_tangents_backend.kernel(
                network, params, list(plan.paths), x, x2, per_class, int(budget) // (2 * each)
            )
        return plan(x, x2, per_class, int(budget))


def _plan(
    network: Network, params: Tree, x: Array, backend: Backend, layers: Sequence[str] | str | None
) -> TangentKernel:
    if backend not in get_args(Backend):
        raise InputError(f"Unknown backend {backend!r}. {suggest(backend, get_args(Backend))}")
    layers = [layers] if isinstance(layers, str) else layers
    plan = TangentKernel(on_one_sample(network), params, x[0], layers, backend != "jacrev")
    if not plan.paths:
        raise InputError("No parameters are chosen. Name at least one layer that has some.")
    return plan
