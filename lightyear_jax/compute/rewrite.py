"""Replacing the operations that XLA runs slowly on a CPU, in any model's traced program."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array, lax

from lightyear_jax.compute import dense, narrowing, normalisation, pooling, stems
from lightyear_jax.compute.convolutions import general
from lightyear_jax.core import jaxprs
from lightyear_jax.core.trees import Tree

_WORTH_ENTERING = {
    lax.conv_general_dilated_p,
    lax.dot_general_p,
    lax.reduce_window_max_p,
    lax.reduce_window_sum_p,
    lax.rsqrt_p,  # which marks a normalisation
}


def for_cpu(fn: Callable[..., Tree], on_cpu: bool | None = None) -> Callable[..., Tree]:
    """`fn`, made fast for a CPU if it is to run on one. Differentiate the result, not `fn`."""
    if not (jax.default_backend() == "cpu" if on_cpu is None else on_cpu):
        return fn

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
            case lax.mul_p:
                origin, terms = self._origins.get(id(eqn.invars[0]), (eqn, []))
                if origin.primitive is lax.sub_p:
                    return normalisation.scaled(terms[0], terms[1], operands[1])
        return None

    def _pooled(self, pool: Any, var: Any, x: Array) -> Array:
        """Pooling goes before a bias or a ReLU where it can, which leaves them fewer pixels."""
        origin, terms = self._origins.get(id(var), (pool, []))
        if self._reads[id(var)] > 1 or not terms:
            return pooling.replacement(pool, x)
        if pooling.commutes_with(pool, origin):
            earlier = self._pooled(pool, origin.invars[0], terms[0])
            return lax.add(earlier, terms[1]) if terms[1:] else jax.nn.relu(earlier)
        is_convolution = origin.primitive is lax.conv_general_dilated_p
        fused = stems.pooled_convolution(origin, pool, *terms) if is_convolution else None
        return pooling.replacement(pool, x) if fused is None else fused
