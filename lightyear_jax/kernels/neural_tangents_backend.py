"""The neural-tangents library as a backend.

Its last release, 0.6.5, imports names that JAX has since moved, and an `experimental` subpackage
that needs TensorFlow. The names are put back, and the subpackage skipped, only when asked for.
"""

import functools
import sys
import types
from collections.abc import Sequence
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
    moved = {
        n: getattr(jax.extend.core, n) for n in ("Jaxpr", "JaxprEqn", "Literal", "Var", "Primitive")
    }
    for name, value in {**moved, "Value": Any, "get_aval": jax.typeof}.items():
        vars(jax.core).setdefault(name, value)
    vars(ad).setdefault("zeros_like_p", jax.extend.core.Primitive("zeros_like"))
    util = types.ModuleType("jax.util")
    vars(util).update(
        safe_map=lambda fn, *lists: [fn(*items) for items in zip(*lists, strict=True)],
        safe_zip=lambda *lists: list(zip(*lists, strict=True)),
    )
    vars(jax).setdefault("util", sys.modules.setdefault("jax.util", util))
    skipped = "neural_tangents.experimental"
    sys.modules.setdefault(skipped, types.ModuleType(skipped))
    try:
        import neural_tangents
    except ImportError as error:
        raise InputError(
            f"The neural_tangents backend cannot be imported ({error}). Install it without "
            "TensorFlow: pip install --no-deps neural-tangents==0.6.5 frozendict scipy"
        ) from error
    return neural_tangents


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
