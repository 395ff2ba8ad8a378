"""Replacing the operations that XLA runs slowly on a CPU, in any model's traced program."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from lightyear_jax.compute import jaxprs
from lightyear_jax.compute.cpu import concatenation, dense, narrowing, normalisation, pooling, stems
from lightyear_jax.compute.cpu.convolutions import general
from lightyear_jax.core.trees import Tree

_WORTH_ENTERING = {
    lax.conv_general_dilated_p,
    lax.dot_general_p,
    lax.reduce_window_max_p,
    lax.reduce_window_sum_p,
    lax.rsqrt_p,  # which marks a normalisation
}


def for_cpu(fn: Callable[..., Tree]) -> Callable[..., Tree]:
    """`fn`, made fast for a CPU. Differentiate the result, not `fn`."""

    def rewritten(*args: Tree) -> Tree:
        program = narrowing.narrowed(jaxprs.trace(fn, *args), *args)
        return program.run(_Rewriter(program.jaxpr), *args)

    return rewritten


class _Rewriter:
    """The handler for one run of a program. XLA drops the results that end up unread."""

    def __init__(self, jaxpr: Any) -> None:
        self._reads = Counter(id(var) for eqn in jaxpr.eqns for var in eqn.invars)
        self._reads.update(map(id, jaxpr.outvars))
        self._origins: dict[int, tuple[Any, list[Any]]] = {}

    def __call__(self, eqn: Any, operands: list[Any]) -> Sequence[Any]:
        self._origins.update((id(var), (eqn, operands)) for var in eqn.outvars)
        if (result := self._replacement(eqn, operands)) is not None:
            return [result]
        if jaxprs.contains(eqn, _WORTH_ENTERING):
            eqn = jaxprs.with_inner_handler(eqn, _Rewriter)
        return jaxprs.bind(eqn, operands)

    def _replacement(self, eqn: Any, operands: list[Any]) -> Array | None:
        match eqn.primitive:
            case lax.conv_general_dilated_p if general.is_supported(eqn):
                return general.replacement(eqn, *operands)
            case lax.dot_general_p:
                return dense.replacement(eqn, *operands)
            case lax.reduce_window_max_p | lax.reduce_window_sum_p if pooling.is_supported(eqn):
                return self._pooled(eqn, eqn.invars[0], *operands)
            case lax.concatenate_p if self._extends_a_chain(eqn):
                return concatenation.extended(*operands)
            case lax.mul_p:
                origin, terms = self._origins.get(id(eqn.invars[0]), (eqn, []))
                if origin.primitive is lax.sub_p:
                    return normalisation.scaled(terms[0], terms[1], operands[1])
        return None

    def _extends_a_chain(self, eqn: Any) -> bool:
        origin, _ = self._origins.get(id(eqn.invars[0]), (None, []))
        result = eqn.outvars[0].aval
        is_plain = len(eqn.invars) == 2 and 0 < eqn.params["dimension"] == result.ndim - 1
        is_chain = origin is not None and origin.primitive is lax.concatenate_p
        return is_plain and is_chain and jnp.issubdtype(result.dtype, jnp.floating)

    def _sole_origin(self, var: Any) -> tuple[Any, list[Any]]:
        """The equation that made `var` and its operands, which are none if others read `var`."""
        origin, terms = self._origins.get(id(var), (None, []))
        return origin, terms if self._reads[id(var)] == 1 else []

    def _pooled(self, pool: Any, var: Any, x: Array) -> Array:
        """Pooling goes before a bias or a ReLU where it can, which leaves them fewer pixels."""
        origin, terms = self._sole_origin(var)
        if terms and pooling.commutes_with(pool, origin):
            earlier = self._pooled(pool, origin.invars[0], terms[0])
            return lax.add(earlier, terms[1]) if terms[1:] else jax.nn.relu(earlier)
        fused = self._pooled_stem(pool, origin, terms) if terms else None
        return pooling.replacement(pool, x) if fused is None else fused

    def _pooled_stem(self, pool: Any, origin: Any, terms: list[Any]) -> Array | None:
        """A convolution, alone or with (y − mean) · scale from known statistics."""
        if origin.primitive is lax.conv_general_dilated_p:
            return stems.pooled_convolution(origin, pool, *terms)
        if origin.primitive is not lax.mul_p:
            return None
        centring, centred = self._sole_origin(origin.invars[0])
        if not centred or centring.primitive is not lax.sub_p:
            return None
        convolution, operands = self._sole_origin(centring.invars[0])
        if not operands or convolution.primitive is not lax.conv_general_dilated_p:
            return None
        x, w = operands
        return stems.pooled_normalised(convolution, pool, x, w, centred[1], terms[1])
