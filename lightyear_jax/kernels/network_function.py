"""A model as the kernels see it: a function of its parameters, in evaluation mode."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.core import unfreeze
from jax import Array
from jax.typing import ArrayLike

from lightyear_jax.compute.cpu.rewrite import for_cpu
from lightyear_jax.core import trees
from lightyear_jax.core.errors import InputError
from lightyear_jax.core.trees import Tree, Variables
from lightyear_jax.models.adapter import LinenModel, Model


@dataclass(frozen=True, eq=False)
class Network:
    """(parameters, a batch) -> outputs.

    Attributes:
      on_cpu: whether what is derived from it should suit a CPU, or an accelerator.
      precision: of the products in a plain forward pass. Kernels always take the highest.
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
        return for_cpu(fn, self.on_cpu)


def as_function(model: nn.Module | Model, variables: Variables) -> tuple[Network, Tree]:
    """The network, and its parameters in float32 or wider."""
    variables = dict(unfreeze(nn.meta.unbox(variables)))
    if "params" not in variables:
        raise InputError("The variables have no params. Pass all that the model's init returns.")
    adapted = model if isinstance(model, Model) else LinenModel(model, ())

    def network(params: Tree, x: Array) -> Array:
        return jnp.asarray(
            trees.floats(adapted.forward({**variables, "params": params}, x, None)[0])
        )

    params = jax.tree.map(jnp.asarray, variables["params"])
    params = jax.tree.map(lambda a, b: a if b is None else b, params, trees.floats(params))
    on_cpu = jax.default_backend() == "cpu" if adapted.on_cpu is None else adapted.on_cpu
    return Network(network, on_cpu, adapted.precision), params


def on_one_sample(network: Network) -> Network:
    """(parameters, one sample) -> its outputs, flat."""
    return network.with_fn(lambda params, sample: network(params, sample[None]).reshape(-1))


def real_rows(x: ArrayLike, mask: ArrayLike | None) -> tuple[Array, Array]:
    """`x` with its padding zeroed, since padding may hold anything, and the mask as booleans."""
    x = jnp.asarray(x)
    real = jnp.ones(len(x), bool) if mask is None else jnp.asarray(mask, bool)
    if real.shape != x.shape[:1]:
        raise InputError(f"The mask has shape {real.shape}. Give one flag a row: ({len(x)},).")
    return jnp.where(trees.along_rows(real, x), x, 0), real
