"""The neural-tangents library as a backend.

Its last release, 0.6.5, imports names that JAX has since moved, and an `experimental` subpackage
that needs TensorFlow. The subpackage is skipped, and the names are lent for the import alone.
"""

import functools
import sys
import types
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import jax
import jax.extend.core
import jax.numpy as jnp
from jax import Array
from jax.interpreters import ad

from lightyear_jax.core import trees
from lightyear_jax.core.errors import InputError
from lightyear_jax.core.trees import Tree
from lightyear_jax.kernels.blocks import blockwise
from lightyear_jax.kernels.network_function import Network
from lightyear_jax.kernels.structured import Form


@functools.cache
def library() -> Any:
    names = ("Jaxpr", "JaxprEqn", "Literal", "Var", "Primitive")
    moved = {name: vars(jax.extend.core)[name] for name in names}
    moved |= {"Value": Any, "get_aval": jax.typeof, "DShapedArray": None}
    util = types.ModuleType("jax.util")
    vars(util).update(
        safe_map=lambda fn, *lists: [fn(*items) for items in zip(*lists, strict=True)],
        safe_zip=lambda *lists: list(zip(*lists, strict=True)),
    )
    skipped = "neural_tangents.experimental"
    sys.modules.setdefault(skipped, types.ModuleType(skipped))
    zeros = {"zeros_like_p": jax.extend.core.Primitive("zeros_like")}
    with (
        _lent(vars(jax.core), moved),
        _lent(vars(ad), zeros),
        _lent(sys.modules, {"jax.util": util}),
    ):
        try:
            import neural_tangents
        except ImportError as error:
            raise InputError(
                f"The neural_tangents backend cannot be imported ({error}). Install it without "
                "TensorFlow: pip install --no-deps neural-tangents==0.6.5 frozendict scipy"
            ) from error
        own_core = types.SimpleNamespace(**vars(jax.core))
    vars(sys.modules["neural_tangents._src.empirical"])["core"] = own_core
    return neural_tangents


@contextmanager
def _lent(namespace: dict[str, Any], names: dict[str, Any]) -> Iterator[None]:
    missing = names.keys() - namespace.keys()
    namespace.update({name: names[name] for name in missing})
    try:
        yield
    finally:
        for name in missing:
            del namespace[name]


def kernel(
    network: Network,
    params: Tree,
    names: Sequence[str],
    x: Array,
    x2: Array | None,
    form: Form,
    block: int,
) -> Array:
    """By the library's Jacobian contraction, on at most `block` samples a side at once."""
    leaves = trees.named_leaves(params)

    def outputs(chosen: dict[str, Array], x: Array) -> Array:
        whole = trees.rebuilt(params, {**leaves, **chosen}.values())
        return network(whole, x).reshape(len(x), -1)

    axes = {
        "trace_axes": (-1,) if form == "mean" else (),
        "diagonal_axes": (-1,) if form == "per_class" else (),
    }
    ntk = library().empirical_ntk_fn(network.fast(outputs), vmap_axes=0, implementation=1, **axes)
    between = functools.partial(ntk, params={name: leaves[name] for name in names})
    matrix = blockwise(lambda _, rows: functools.partial(between, rows), x, x2, block, terms=1)
    return jnp.moveaxis(matrix, -1, 0) if form == "per_class" else matrix
