"""Computing only the rows that a later slice reads, such as a transformer's class token."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax import lax

from lightyear_jax.compute import jaxprs
from lightyear_jax.core.trees import Tree


class _Rows(NamedTuple):
    axis: int
    start: int
    stop: int


def narrowed(program: jaxprs.Program, *args: Tree) -> jaxprs.Program:
    """`program`, with each slice moved as early as it can go, if that shrinks any product."""
    plans = _plans(program.jaxpr)
    narrow = {
        id(eqn.outvars[0]) for eqn, _, _ in plans.values() if eqn.primitive is not lax.slice_p
    }
    if not any(eqn.primitive is lax.dot_general_p for eqn, _, _ in plans.values()):
        return program

    def handle(eqn: Any, operands: list[Any]) -> Sequence[Any]:
        if id(eqn) not in plans:
            return jaxprs.bind(eqn, operands)
        _, rows, axes = plans[id(eqn)]
        operands = [
            x if axis is None or id(var) in narrow else lax.slice_in_dim(x, *rows[1:], axis=axis)
            for var, x, axis in zip(eqn.invars, operands, axes, strict=True)
        ]
        if eqn.primitive is lax.slice_p:
            return operands
        if eqn.primitive is lax.broadcast_in_dim_p:
            shape = list(eqn.params["shape"])
            shape[rows.axis] = rows.stop - rows.start
            eqn = eqn.replace(params={**eqn.params, "shape": tuple(shape)})
        return jaxprs.bind(eqn, operands)

    return jaxprs.trace(lambda *args: program.run(handle, *args), *args)


def _plans(jaxpr: Any) -> dict[int, tuple[Any, _Rows, list[int | None]]]:
    """Each equation whose result is read in part: those rows, and their axis in each operand."""
    read: dict[int, set[_Rows | None]] = defaultdict(set, {id(v): {None} for v in jaxpr.outvars})
    plans = {}
    for eqn in reversed(jaxpr.eqns):
        wanted = {rows for var in eqn.outvars for rows in read[id(var)]}
        rows = wanted.pop() if len(wanted) == 1 else None
        rows = _sliced(eqn) if eqn.primitive is lax.slice_p else rows
        if rows is None or (axes := _operand_axes(eqn, rows.axis)) is None:
            for var in eqn.invars:
                read[id(var)].add(None)
            continue
        plans[id(eqn)] = eqn, rows, axes
        for var, axis in zip(eqn.invars, axes, strict=True):
            read[id(var)].add(None if axis is None else rows._replace(axis=axis))
    return plans


def _sliced(eqn: Any) -> _Rows | None:
    """The rows that a slice takes, if it cuts one axis alone."""
    ends = zip(eqn.params["start_indices"], eqn.params["limit_indices"], strict=True)
    shape = eqn.invars[0].aval.shape
    cuts = [_Rows(axis, *pair) for axis, pair in enumerate(ends) if pair != (0, shape[axis])]
    return cuts[0] if len(cuts) == 1 and set(eqn.params["strides"] or [1]) == {1} else None


def _operand_axes(eqn: Any, axis: int) -> list[int | None] | None:
    """Where a result's `axis` lies in each operand that has it. None if the rows may mix."""
    name, params, shapes = eqn.primitive.name, eqn.params, [var.aval.shape for var in eqn.invars]

    def others(operand: int, *used: Sequence[int]) -> list[int]:
        return [a for a in range(len(shapes[operand])) if not any(a in axes for axes in used)]

    if name in jaxprs.ELEMENTWISE or name in ("select_n", "convert_element_type", "stop_gradient"):
        size = eqn.outvars[0].aval.shape[axis]
        return [axis if shape and shape[axis] == size else None for shape in shapes]
    if name == "broadcast_in_dim":
        size, places = params["shape"][axis], enumerate(params["broadcast_dimensions"])
        return [next((a for a, to in places if to == axis and shapes[0][a] == size), None)]
    if name == "dot_general":
        summed, batch = params["dimension_numbers"]
        sources = [
            *zip(*batch, strict=True),
            *((a, None) for a in others(0, summed[0], batch[0])),
            *((None, a) for a in others(1, summed[1], batch[1])),
        ]
        return list(sources[axis])
    if name in ("reduce_sum", "reduce_max"):
        return [others(0, params["axes"])[axis]]
    if name == "transpose":
        return [params["permutation"][axis]]
    return [axis] if name == "slice" else None
