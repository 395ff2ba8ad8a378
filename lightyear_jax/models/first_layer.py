"""A model that starts with a dense layer on the flat image, cut in two after that product."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from lightyear_jax.compute import jaxprs
from lightyear_jax.core import trees
from lightyear_jax.core.trees import Tree, Variables
from lightyear_jax.models.adapter import Model


class AfterFirstLayer(Model):
    """h ↦ the model's outputs for any x with x W = h. It is for training mode, and ignores W.

    Attributes:
      weight: the name of W among the parameters.
    """

    def __init__(self, uncut: Model, weight: str) -> None:
        super().__init__(trees.named_leaves(uncut.shapes["params"])[weight].shape[1:])
        self.uncut, self.weight = uncut, weight
        self.on_cpu, self.precision = uncut.on_cpu, uncut.precision

    @property
    def takes_tokens(self) -> bool:
        return False

    @classmethod
    def of(cls, model: Model, batch: int) -> "AfterFirstLayer | None":
        """None unless the image and W meet in one product, and nothing else reads either."""
        program = _program(model, batch)
        if (product := _first_product(program.jaxpr)) is None:
            return None
        names = trees.named_leaves(model.shapes)
        name = dict(zip(program.jaxpr.invars[2:], names, strict=True))[product.invars[1]]
        collection, _, weight = name.partition("/")
        return cls(model, weight) if collection == "params" else None

    def with_weight(self, params: Tree, value: Array | None) -> Tree:
        """A tree like `params`, with `value` for W and None for the others."""
        names = trees.named_leaves(params)
        return trees.rebuilt(params, (value if name == self.weight else None for name in names))

    def without_weight(self, params: Tree) -> Tree:
        leaves = trees.named_leaves(params) | {self.weight: None}
        return trees.rebuilt(params, leaves.values())

    def forward(self, variables: Variables, x: Array, key: Array | None) -> tuple[Array, Variables]:
        program = _program(self.uncut, len(x))
        product = _first_product(program.jaxpr)

        def handle(eqn: Any, operands: list[Any]) -> Sequence[Any]:
            return [x] if eqn is product else jaxprs.bind(eqn, operands)

        unread = jnp.zeros((len(x), *self.uncut.input_shape), jnp.float32)
        outputs, updated = program.run(handle, unread, key, variables)
        return outputs, {**updated, "params": variables["params"]}


def _program(model: Model, batch: int) -> jaxprs.Program:
    """The training pass, as a function of (images, key, variables)."""

    def forward(x: Array, key: Array, variables: Variables) -> tuple[Array, Variables]:
        outputs, updated = model.forward(variables, x, key)
        return outputs, {**updated, "params": None}

    images = jax.ShapeDtypeStruct((batch, *model.input_shape), jnp.float32)
    return jaxprs.trace_flat(forward, images, jax.eval_shape(jax.random.key, 0), model.shapes)


def _first_product(jaxpr: Any) -> Any:
    def sole_reader(var: Any) -> Any:
        readers = [eqn for eqn in jaxpr.eqns for read in eqn.invars if read is var]
        is_returned = any(result is var for result in jaxpr.outvars)
        return readers[0] if len(readers) == 1 and not is_returned else None

    rows = images = jaxpr.invars[0]
    while (eqn := sole_reader(rows)) and eqn.primitive is lax.reshape_p:
        if eqn.params["dimensions"] is not None:
            return None
        rows = eqn.outvars[0]
    if not eqn or eqn.primitive is not lax.dot_general_p:
        return None
    batch, *image = images.aval.shape
    weight = eqn.invars[1]
    is_plain = (
        rows.aval.shape == (batch, math.prod(image))
        and eqn.params["dimension_numbers"] == (((1,), (0,)), ((), ()))
        and weight.aval.ndim == 2
        and weight.aval.dtype == eqn.outvars[0].aval.dtype == jnp.float32
    )
    is_variable = any(weight is var for var in jaxpr.invars[2:])
    return eqn if is_plain and is_variable and sole_reader(weight) else None
