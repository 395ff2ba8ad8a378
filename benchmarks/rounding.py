"""Imitating a GPU's tensor cores on a CPU, by rounding the factors of a program's products."""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend import core


def on_tensor_cores(fn: Callable[..., Any], *example: Any, bits: int = 10) -> Callable[..., Any]:
    """`fn`, compiled. Unless a product asks for all bits, its factors have TF32's 10.

    With fewer `bits`, as bfloat16's 7, its result has only those too.
    """
    with jax.default_matmul_precision(None):
        program, shapes = jax.make_jaxpr(fn, return_shape=True)(*example)
    rounded = jax.jit(core.jaxpr_as_fun(_rounded(program, bits)))
    return lambda *args: jax.tree.structure(shapes).unflatten(rounded(*jax.tree.leaves(args)))


def _rounded(node: Any, bits: int) -> Any:
    if type(node) is tuple:
        return tuple(_rounded(part, bits) for part in node)
    if not isinstance(node, core.Jaxpr):
        is_closed = isinstance(node, core.ClosedJaxpr)
        return node.replace(jaxpr=_rounded(node.jaxpr, bits)) if is_closed else node
    eqns = []
    for eqn in node.eqns:
        params = {name: _rounded(value, bits) for name, value in eqn.params.items()}
        eqns += _with_rounding(eqn.replace(params=params), bits)
    return node.replace(eqns=eqns)


def _with_rounding(eqn: Any, bits: int) -> list[Any]:
    def rounding(old: Any, new: Any, bits: int) -> Any:
        widths = {"exponent_bits": 8, "mantissa_bits": bits}
        return eqn.replace([old], [new], jax.lax.reduce_precision_p, widths)

    is_product = eqn.primitive.name in ("dot_general", "conv_general_dilated")
    is_product |= "Convolution" in str(eqn.params.get("form"))
    if not is_product or "HIGHEST" in str(eqn.params):
        return [eqn]
    factors, result = [core.Var(one.aval) for one in eqn.invars], core.Var(eqn.outvars[0].aval)
    return [
        *(rounding(old, new, bits) for old, new in zip(eqn.invars, factors, strict=True)),
        eqn.replace(factors, [result]),
        rounding(result, eqn.outvars[0], bits if bits < 10 else 23),
    ]
