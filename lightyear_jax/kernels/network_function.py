"""A model as the kernels see it: a function of its parameters, in evaluation mode."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from lightyear_jax.core import trees
from lightyear_jax.core.errors import InputError, warn
from lightyear_jax.core.trees import Tree
from lightyear_jax.kernels.calling import AnyModel, bind
from lightyear_jax.models.adapter import Model, for_device
from lightyear_jax.models.anatomy import Anatomy


@dataclass(frozen=True, eq=False)
class Network:
    """(parameters, a batch) -> outputs.

    Attributes:
      on_cpu: whether what is derived from it should suit a CPU, or an accelerator.
      precision: of the products in a plain forward pass.
    """

    fn: Callable[[Tree, Any], Array]
    on_cpu: bool
    precision: str | None

    def __call__(self, params: Tree, x: Any) -> Array:
        return self.fn(params, x)

    def with_fn(self, fn: Callable[[Tree, Any], Array]) -> "Network":
        return replace(self, fn=fn)

    def fast(self, fn: Callable[..., Tree]) -> Callable[..., Tree]:
        """A function that calls this network, rewritten for its device."""
        return for_device(fn, self.on_cpu, self.precision)


def as_function(model: AnyModel, variables: Tree) -> tuple[Network, Tree]:
    """The network, and its parameters in float32 or wider."""
    forward, params, *_ = bind(model, variables)

    def network(params: Tree, x: Array) -> Array:
        outputs = forward(params, x)
        if not isinstance(outputs, Array) or outputs.shape[:1] != x.shape[:1]:
            raise InputError(
                f"For inputs of {x.shape}, the model returns {jax.tree.map(jnp.shape, outputs)}. "
                "Give a function f(params, x) that returns one array, with a row for each sample."
            )
        return outputs.astype(jnp.promote_types(outputs.dtype, jnp.float32))

    params = jax.tree.map(jnp.asarray, params)
    params = jax.tree.map(lambda a, b: a if b is None else b, params, trees.floats(params))
    on_cpu, precision = (
        (model.on_cpu, model.precision) if isinstance(model, Model) else (None, None)
    )
    on_cpu = jax.default_backend() == "cpu" if on_cpu is None else on_cpu
    return Network(network, on_cpu, precision), params


def with_params(model: AnyModel, variables: Tree, params: Tree) -> Tree:
    """Undo `as_function`: `variables` with other parameters, in the types of their own."""
    bound = bind(model, variables)
    narrowed = jax.tree.map(lambda new, old: new.astype(jnp.result_type(old)), params, bound.params)
    return bound.with_params(narrowed)


def anatomy_of(
    network: Network, params: Tree, x: Array, layers: Sequence[str] | str | None
) -> tuple[Anatomy, list[str]]:
    """The network's program for one sample, and the names of its parameters within `layers`."""
    anatomy = Anatomy(on_one_sample(network), params, jax.ShapeDtypeStruct(x.shape[1:], x.dtype))
    if not (names := anatomy.parameters([layers] if isinstance(layers, str) else layers)):
        raise InputError("No parameters are chosen. Name at least one layer that has some.")
    return anatomy, names


def on_one_sample(network: Network) -> Network:
    """(parameters, one sample) -> its outputs, flat."""
    return network.with_fn(lambda params, sample: network(params, sample[None]).reshape(-1))


def as_batch(x: ArrayLike, name: str = "x", like: Array | None = None) -> Array:
    """Integers stay integers. The samples must have the shape of those in `like`."""
    x = jnp.asarray(x)
    if not x.ndim or not len(x):
        raise InputError(
            f"{name} has shape {x.shape}. Give at least one sample, as [samples, ...]."
        )
    if like is not None and x.shape[1:] != like.shape[1:]:
        raise InputError(f"{name} has shape {x.shape}, and x has {like.shape}. Give like samples.")
    return x


def warn_unless(holds: Array, message: str) -> None:
    """Under `jit` or `vmap` the value is hidden, and nothing is said."""
    if not isinstance(holds, jax.core.Tracer) and not holds:
        warn(message)


def real_rows(x: ArrayLike, mask: ArrayLike | None) -> tuple[Array, Array]:
    """`x` with its padding zeroed, since padding may hold anything, and the mask as booleans."""
    x = as_batch(x)
    real = jnp.ones(len(x), bool) if mask is None else jnp.asarray(mask, bool)
    if real.shape != x.shape[:1]:
        raise InputError(f"The mask has shape {real.shape}. Give one flag a row: ({len(x)},).")
    return jnp.where(trees.along_rows(real, x), x, jnp.zeros_like(x)), real
