"""Each of neural-tangents' implementations.

Its fastest, the third, calls JAX internals that have changed. They are replaced here by public
functions that give it the same programs, so only its tracing differs.
"""

import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import flax.linen as nn
import jax
from jax.extend import source_info_util
from jax.interpreters import ad

from lightyear_jax.compute import jaxprs
from lightyear_jax.kernels.neural_tangents_backend import library


def ntk_of(model: nn.Module, implementation: int) -> Callable[[Any, jax.Array], jax.Array]:
    def apply(params: Any, x: jax.Array, *, buffers: Any) -> jax.Array:
        return model.apply({**buffers, "params": params}, x)

    ntk = library().empirical_ntk_fn(apply, vmap_axes=0, implementation=implementation)
    internals = sys.modules["neural_tangents._src.empirical"]
    replaced = {"linearize": _linearize, "source_info_util": source_info_util, "config": jax.config}
    internals.ad = SimpleNamespace(**vars(ad) | replaced)
    internals._eqn_vjp_fn = _transpose
    return lambda variables, x: ntk(x, None, variables["params"], buffers=variables)


def _linearize(fn: Any, *primals: jax.Array, has_aux: bool) -> tuple[Any, ...]:
    outputs, linear = jax.linearize(fn.call_wrapped, *primals)
    program = jaxprs.trace_flat(linear, *primals)
    unknown = SimpleNamespace(is_known=lambda: False)
    return outputs, [unknown] * len(outputs), program.jaxpr, program.consts


def _transpose(eqn: Any, cotangent: Any, *operands: Any) -> list[Any]:
    if eqn is None:
        return [cotangent]
    linear = {i: one.aval for i, one in enumerate(operands) if ad.is_undefined_primal(one)}

    def apply(values: dict[int, jax.Array]) -> Any:
        results = jaxprs.bind(eqn, [values.get(i, one) for i, one in enumerate(operands)])
        return results if eqn.primitive.multiple_results else results[0]

    (found,) = jax.linear_transpose(apply, linear)(jax.tree.map(ad.instantiate_zeros, cotangent))
    return [found.get(i) for i in range(len(operands))]
