"""Taking the mesh out of an array's type, so that a closure can carry it onto the devices.

A traced program records its constants' mesh, and could then not be rerun within `shard_map`.
"""

import jax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from lightyear_jax.core.trees import Tree

_unplaced = core.Primitive("unplaced")
_unplaced.def_impl(lambda array: array)
_unplaced.def_abstract_eval(lambda array: jax.core.ShapedArray(array.shape, array.dtype))
mlir.register_lowering(_unplaced, lambda _, array: [array])
batching.defvectorized(_unplaced)
ad.deflinear2(_unplaced, lambda cotangent, _: [cotangent])


def unplaced(constants: Tree) -> Tree:
    """The same arrays, where they are."""
    return jax.tree.map(_unplaced.bind, constants)
