"""A model cut in two where its frozen weights end, so that the first part need run only once."""

import functools
import math
from collections.abc import Collection, Sequence
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from lightyear_jax.compute import jaxprs
from lightyear_jax.core import trees
from lightyear_jax.core.errors import InputError
from lightyear_jax.core.trees import Variables
from lightyear_jax.models.adapter import Model, for_device, products_in

_LEAST_SHARE = 0.1  # of a pass's multiplications
_LEAST_WORK = 32  # multiplications for each feature, below which reading it is no faster


class _Pass:
    """A traced pass of a batch. Its body is what follows from the batch and frozen leaves alone.

    Attributes:
      features: the body's values that the rest reads.
      body, rest: the equations that lead to those, and from those to the outputs.
    """

    def __init__(
        self, model: Model, frozen: Collection[str], shapes: Variables, batch: int, trains: bool
    ) -> None:
        def forward(x: Array, key: Array, variables: Variables) -> tuple[Array, Variables]:
            outputs, updated = model.forward(variables, x, key if trains else None)
            return outputs, {**updated, "params": None}

        x = jax.ShapeDtypeStruct((batch, *model.input_shape), model.example.dtype)
        key = jax.eval_shape(jax.random.key, 0)
        self.program = jaxprs.trace_flat(forward, x, key, shapes, keeps_remat=True)
        jaxpr, self.batch = self.program.jaxpr, batch
        self._x, self._key, *leaves = jaxpr.invars
        self._leaves = dict(zip(trees.named_leaves(shapes), leaves, strict=True))
        changing = {self._key, *(var for name, var in self._leaves.items() if name not in frozen)}
        fixed = {self._x: None}  # in the program's order
        for eqn in jaxpr.eqns:
            read = jaxprs.variables_in(eqn.invars)
            if changing.intersection(read):
                changing.update(eqn.outvars)
            elif any(var in fixed for var in read):
                fixed.update(dict.fromkeys(eqn.outvars))
        self.rest = jaxprs.leading_to(jaxpr.outvars, jaxpr.eqns, known=fixed)
        wanted = _read_by(self.rest) | set(jaxprs.variables_in(jaxpr.outvars))
        self.features = [var for var in fixed if var in wanted]
        self.body = jaxprs.leading_to(self.features, jaxpr.eqns)

    @property
    def widths(self) -> list[float]:
        return [var.aval.size / self.batch for var in self.features]

    @property
    def fits_a_row(self) -> bool:
        """Whether a row of float32 for each sample can hold the features."""
        return bool(self.features) and all(
            var.aval.dtype in (jnp.float32, jnp.bfloat16, jnp.float16, jnp.bool)
            and math.prod(var.aval.shape[:1]) % self.batch == 0
            for var in self.features
        )

    @property
    def is_worth_keeping(self) -> bool:
        saved, whole = map(jaxprs.multiplications, (self.body, self.program.jaxpr.eqns))
        return saved >= max(_LEAST_SHARE * whole, _LEAST_WORK * self.batch * sum(self.widths))

    def leaves_of(self, eqns: Sequence[Any]) -> frozenset[str]:
        read = _read_by(eqns)
        return frozenset(name for name, var in self._leaves.items() if var in read)

    def run_body(self, variables: Variables, x: Array) -> Array:
        parts = self._run(self.body, self.features, {self._x: x}, variables)
        return jnp.concatenate([part.reshape(len(x), -1).astype(jnp.float32) for part in parts], 1)

    def run_rest(self, variables: Variables, features: Array, key: Array | None) -> Any:
        parts = jnp.split(features, np.cumsum(self.widths[:-1], dtype=int), axis=-1)
        known = {
            var: part.reshape(var.aval.shape).astype(var.aval.dtype)
            for var, part in zip(self.features, parts, strict=True)
        }
        found = self._run(
            self.rest, self.program.jaxpr.outvars, known | {self._key: key}, variables
        )
        return trees.rebuilt(self.program.result, found)

    def has_the_body_of(self, other: "_Pass", shapes: Variables) -> bool:
        ours, theirs = (jaxprs.trace(one.run_body, shapes, one._x.aval) for one in (self, other))
        same_constants = map(np.array_equal, ours.consts, theirs.consts)
        return str(ours.jaxpr) == str(theirs.jaxpr) and all(same_constants)

    def _run(self, eqns: Any, results: Any, known: dict[Any, Any], variables: Variables) -> Any:
        given = trees.named_leaves(variables)
        known = known | {var: given.get(name) for name, var in self._leaves.items()}
        part = SimpleNamespace(
            constvars=self.program.jaxpr.constvars, invars=known, eqns=eqns, outvars=results
        )
        return jaxprs.evaluate(part, self.program.consts, list(known.values()), jaxprs.bind)


class AfterBody(Model):
    """features ↦ the outputs of the model `uncut`. The features are [batch, 1, 1, width].

    Attributes:
      modes: those in which it stands for that model: true for training, false for evaluation.
      needed: the leaves that the body reads.
      skipped: the frozen leaves that nothing else reads, which its variables lack.
    """

    def __init__(self, uncut: Model, fixed: frozenset[str], passes: dict[bool, _Pass]) -> None:
        first, *_ = passes.values()
        super().__init__((1, 1, int(sum(first.widths))))
        self.uncut, self.modes, self._fixed, self._widths = uncut, set(passes), fixed, first.widths
        self.on_cpu, self.precision = uncut.on_cpu, uncut.precision
        self.needed, self.is_worth_keeping = first.leaves_of(first.body), first.is_worth_keeping
        self.skipped = fixed.difference(*(one.leaves_of(one.rest) for one in passes.values()))
        self.shapes = trees.select(uncut.shapes, lambda name: name not in self.skipped)
        self.classes, self.chunk = uncut.classes, uncut.chunk

    @property
    def width(self) -> int:
        return self.input_shape[-1]

    def body(self, variables: Variables, x: Array) -> Array:
        """[batch, width] features of standardised inputs."""

        def run(variables: Variables, x: Array) -> Array:
            with products_in(self.precision):
                return self._pass(variables, len(x), min(self.modes)).run_body(variables, x)

        return jnp.asarray(for_device(run, self.on_cpu, self.precision)(variables, x))

    def forward(self, variables: Variables, x: Array, key: Array | None) -> tuple[Array, Variables]:
        traced = self._pass(variables, len(x), key is not None)
        outputs, updated = traced.run_rest(variables, x, key)
        return outputs, {**updated, "params": variables["params"]}

    def _pass(self, variables: Variables, batch: int, trains: bool) -> _Pass:
        leaves = trees.named_leaves(self.uncut.shapes) | trees.named_leaves(variables)
        shapes = (jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves.values())
        traced = _Pass(
            self.uncut, self._fixed, trees.rebuilt(self.uncut.shapes, shapes), batch, trains
        )
        if traced.widths != self._widths:
            raise InputError(
                f"The model's frozen layers compute something else for a batch of {batch}. "
                "Treat all sizes of batch alike."
            )
        return traced


@functools.lru_cache(maxsize=96)  # compiled rounds are found again by the identity of their model
def cut(model: Model, batch: int | None) -> tuple[AfterBody | None, AfterBody | None]:
    """What follows the body in evaluation, and in training with such a `batch`, if there is any.

    They are one object, unless the body ends sooner in training, as at a dropout.
    """
    if not model.frozen:
        return None, None
    whole, fixed = model.whole, model.frozen - model.head  # LIGHTYEAR reads the head's inputs

    def traced(trains: bool, least: int) -> _Pass | None:
        usual = _Pass(whole, fixed, whole.shapes, whole.chunk, trains)
        if not usual.fits_a_row:
            return None
        # JAX leaves out some rearrangements of a single sample.
        lone = _Pass(whole, fixed, whole.shapes, 1, trains) if least == 1 else usual
        return usual if lone.widths == usual.widths else None

    evaluating, training = traced(False, 1), batch and traced(True, batch)
    if evaluating and training and evaluating.has_the_body_of(training, whole.shapes):
        both = AfterBody(whole, fixed, {False: evaluating, True: training})
        return both, both
    return (
        AfterBody(whole, fixed, {False: evaluating}) if evaluating else None,
        AfterBody(whole, fixed, {True: training}) if training else None,
    )


def _read_by(eqns: Sequence[Any]) -> set[Any]:
    return {var for eqn in eqns for var in jaxprs.variables_in(eqn.invars)}
