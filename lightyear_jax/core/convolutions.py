"""Keeps convolution gradients fast inside loops on a CPU.

Within a loop, XLA's CPU backend has a fast convolution only for NHWC images and HWIO filters.
Gradients of convolutions come in other layouts, and run ten times slower there. Rewriting the
differentiated program cures every model alike, and leaves forward-mode differentiation possible.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from lightyear_jax.core import jaxprs, pooling
from lightyear_jax.core.trees import Tree

_FAST = lax.ConvDimensionNumbers((0, 3, 1, 2), (3, 2, 0, 1), (0, 3, 1, 2))


def with_fast_layouts(fn: Callable[..., Tree], on_cpu: bool | None = None) -> Callable[..., Tree]:
    """`fn`, with NHWC and HWIO convolutions and cheaper pooling if it is to run on a CPU."""
    if not (jax.default_backend() == "cpu" if on_cpu is None else on_cpu):
        return fn

    def rewritten(*args: Tree) -> Tree:
        return jaxprs.trace(fn, *args).run(_handle, *args)

    return rewritten


def _has_convolution(jaxpr: Any) -> bool:
    return any(
        eqn.primitive is lax.conv_general_dilated_p or _has_convolution(eqn.params.get("jaxpr"))
        for eqn in getattr(jaxpr, "eqns", ())
    )


def _handle(eqn: Any, operands: list[Any]) -> Sequence[Any]:
    if _has_convolution(eqn.params.get("jaxpr")):
        return jaxprs.inside_calls(_rewritten)(eqn, operands)
    return _rewritten(eqn, operands)


def _rewritten(eqn: Any, operands: list[Any]) -> Sequence[Any]:
    if pooling.is_plain_gradient(eqn):
        return [pooling.gradient(operands[0], operands[1], eqn.params["window_dimensions"])]
    if eqn.primitive is not lax.conv_general_dilated_p or operands[0].ndim != 4:
        return jaxprs.bind(eqn, operands)
    if eqn.params["dimension_numbers"] == _FAST:
        return jaxprs.bind(eqn, operands)
    image, window, result = eqn.params["dimension_numbers"]
    lhs = lax.transpose(operands[0], (image[0], *image[2:], image[1]))
    rhs = lax.transpose(operands[1], (*window[2:], window[1], window[0]))
    # Without the barriers, XLA folds the transposes back into the convolution.
    barred = lax.optimization_barrier((lhs, rhs))
    output = eqn.primitive.bind(*barred, **{**eqn.params, "dimension_numbers": _FAST})
    order = np.argsort((result[0], *result[2:], result[1])).tolist()
    return [lax.transpose(lax.optimization_barrier(output), order)]
