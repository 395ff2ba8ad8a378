"""Doing once the part of a function that depends on its first argument alone."""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import jax

from lightyear_jax.compute import jaxprs
from lightyear_jax.core import trees
from lightyear_jax.core.trees import Tree


class Hoisted:
    """`fn(first, *rest)`, as `finish(prepare(first), first, *rest)`.

    Nothing is hoisted if `prepare` would have to return more than `most_bytes`.
    """

    def __init__(self, fn: Callable[..., Tree], first: Tree, *rest: Tree, most_bytes: int) -> None:
        self._program = jaxprs.trace(fn, first, *rest)
        self.shapes = self._program.result
        jaxpr, count = self._program.jaxpr, len(jax.tree.leaves(first))
        early, late = set(jaxpr.invars[:count]), set(jaxpr.invars[count:])
        read_late, self._early = jaxprs.variables_in(jaxpr.outvars), []
        for eqn in jaxpr.eqns:
            inputs = jaxprs.variables_in(eqn.invars)
            if late.intersection(inputs):
                late.update(eqn.outvars)
                read_late += inputs
            else:
                self._early.append(eqn)
                early.update(eqn.outvars if early.intersection(inputs) else ())
        early.difference_update(jaxpr.invars)
        self._kept = [var for var in dict.fromkeys(read_late) if var in early]
        if trees.nbytes([var.aval for var in self._kept]) > most_bytes:
            self._kept = []

    def prepare(self, first: Tree) -> list[Any]:
        jaxpr, leaves = self._program.jaxpr, jax.tree.leaves(first)
        inputs = jaxpr.invars[: len(leaves)]
        part = SimpleNamespace(
            constvars=jaxpr.constvars, invars=inputs, eqns=self._early, outvars=self._kept
        )
        return jaxprs.evaluate(part, self._program.consts, leaves, jaxprs.bind)

    def finish(self, prepared: list[Any], first: Tree, *rest: Tree) -> Tree:
        known = dict(zip(self._kept, prepared, strict=True))

        def handle(eqn: Any, operands: list[Any]) -> Sequence[Any]:
            results = zip(eqn.outvars, jaxprs.bind(eqn, operands), strict=True)
            return [known.get(var, result) for var, result in results]  # XLA drops the replaced

        return self._program.run(handle, first, *rest)
