"""The three ways to give a model: a linen module, an NNX module, or a function f(params, x)."""

import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.core import unfreeze
from jax import Array

from lightyear_jax.core import trees
from lightyear_jax.core.errors import InputError, warn
from lightyear_jax.core.trees import Tree
from lightyear_jax.models.adapter import LinenModel, Model

AnyModel: TypeAlias = Any
"""A linen module, an NNX module, a function f(params, x), or a run's `model`."""


class Bound(NamedTuple):
    """A model in evaluation mode, with its parameters taken out.

    Attributes:
      forward: (parameters, a batch) -> outputs.
      arrays: the parameters, and any buffers.
      with_params: other parameters -> the caller's variables, with those in them.
    """

    forward: Callable[[Tree, Array], Array]
    params: Tree
    arrays: Tree
    with_params: Callable[[Tree], Tree]


def bind(model: AnyModel, variables: Tree) -> Bound:
    nnx = sys.modules.get("flax.nnx")  # slow to import, and loaded already if the model uses it
    if nnx and isinstance(model, nnx.Module):
        return _of_nnx(model, variables)
    if isinstance(model, type) or not (isinstance(model, Model) or callable(model)):
        raise InputError(
            f"{getattr(model, '__name__', type(model).__name__)} is no model. Give an instance of "
            "a linen or NNX module, or a function f(params, x)."
        )
    if isinstance(model, nn.Module):
        return _of_collections(LinenModel(model, ()), variables)
    if isinstance(model, Model):
        return _of_run(model, variables)
    return _of_function(model, variables)


def _of_collections(model: Model, variables: Tree) -> Bound:
    if not isinstance(variables, Mapping) or "params" not in variables:
        raise InputError("The variables have no params. Pass all that the model's init returns.")
    plain = dict(unfreeze(nn.meta.unbox(variables)))

    def with_params(params: Tree) -> Tree:
        given = variables["params"]  # frozen or boxed, perhaps
        return {**variables, "params": trees.rebuilt(given, jax.tree.leaves(params))}

    def forward(params: Tree, x: Array) -> Array:
        return model.forward({**plain, "params": params}, x, None)[0]

    return Bound(forward, plain["params"], plain, with_params)


def _of_run(model: Model, variables: Tree) -> Bound:
    bound = _of_collections(model, variables)

    def forward(params: Tree, x: Array) -> Array:
        if x.dtype in (jnp.uint8, jnp.uint16):
            warn("These look like raw pixels. A run's model takes result.standardised(images).")
        return bound.forward(params, x)

    return bound._replace(forward=forward)


def _of_nnx(module: Any, variables: Tree) -> Bound:
    """`variables` are None, another such module, an `nnx.State`, or the collections of a run."""
    from flax import nnx

    from lightyear_jax.models import nnx_adapter

    module = nnx.clone(variables if isinstance(variables, nnx.Module) else module)
    model = nnx_adapter.NnxModel(lambda _: nnx.clone(module), ())
    if isinstance(variables, nnx.State):
        nnx.update(module, variables)
    elif variables is not None and not isinstance(variables, nnx.Module):
        return _of_collections(model, variables)
    bound = _of_collections(model, {"params": {}} | nnx_adapter.variables_of(module))
    return bound._replace(with_params=lambda params: nnx_adapter.with_params(module, params))


def _of_function(fn: Callable[[Tree, Array], Array], given: Tree) -> Bound:
    """Its parameters are the float leaves of any tree. They go by their paths, as in `0/1`."""
    leaves = trees.named_leaves(given)
    params = {name: leaf for name, leaf in leaves.items() if _is_float(leaf)}
    if not params:
        raise InputError(
            "The variables hold no floats. Give the params that the function f(params, x) takes."
        )

    def with_params(params: Tree) -> Tree:
        return trees.rebuilt(given, (leaves | params).values())

    return Bound(lambda params, x: fn(with_params(params), x), params, params, with_params)


def _is_float(leaf: Any) -> bool:
    return isinstance(leaf, float) or jnp.issubdtype(getattr(leaf, "dtype", int), jnp.floating)
