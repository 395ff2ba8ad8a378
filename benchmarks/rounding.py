"""Imitating a GPU's tensor cores on a CPU, by rounding the factors of a program's products."""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend import core

_PRODUCTS = ("dot_general", "conv_general_dilated", "multilinear")


def on_tensor_cores(fn: Callable[..., Any], *example: Any) -> Callable[..., Any]:
    """`fn`, compiled. Unless a product asks for all bits, it takes TF32's 10, or bfloat16's 7."""
    with jax.default_matmul_precision(None):
        program, shapes = jax.make_jaxpr(fn, return_shape=True)(*example)
    rounded = jax.jit(core.jaxpr_as_fun(_rounded(program)))
    return lambda *args: jax.tree.structure(shapes).unflatten(rounded(*jax.tree.leaves(args)))


def _rounded(node: Any) -> Any:
    if type(node) is tuple:
        return tuple(map(_rounded, node))
    if not isinstance(node, core.Jaxpr):
        is_closed = isinstance(node, core.ClosedJaxpr)
        return node.replace(jaxpr=_rounded(node.jaxpr)) if is_closed else node
    eqns = []
    for eqn in node.eqns:
        eqn = eqn.replace(params={name: _rounded(value) for name, value in eqn.params.items()})
        if eqn.primitive.name in _PRODUCTS and "HIGHEST" not in str(eqn.params):
            factors = [core.Var(factor.aval) for factor in eqn.invars]
            bits = 7 if factors[0].aval.dtype == "bfloat16" else 10  # XLA may skip a mere cast
            rounding = {"exponent_bits": 8, "mantissa_bits": bits}
            eqns += [
                eqn.replace([old], [new], jax.lax.reduce_precision_p, rounding)
                for old, new in zip(eqn.invars, factors, strict=True)
            ]
            eqn = eqn.replace(factors)
        eqns.append(eqn)
    return node.replace(eqns=eqns)
