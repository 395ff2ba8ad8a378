"""A layer of a traced program whose parameters each act on a few channels of their own."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from lightyear_jax.core import trees
from lightyear_jax.models.linear import as_rows, windows


@dataclass(frozen=True, eq=False)
class Channelwise:
    """A scale, a shift, or a grouped convolution, whose parameter is used once.

    Attributes:
      weight: the name of its parameter.
      eqn: its product or sum in the program.
      side: which of the two operands is the parameter.
    """

    weight: str
    eqn: Any
    side: int

    def gradient(self, operand: Array, sensitivity: Array) -> Array:
        """Σ_t a_tg ⊗ δ_tg for each group g of channels, flat, in an order of the layer's own.

        Args:
          operand: a, the equation's other operand. For a shift, a is 1.
          sensitivity: δ, the cotangent of the equation's result.
        """
        operand, sensitivity = trees.floats((operand, sensitivity))
        if self.eqn.primitive is lax.conv_general_dilated_p:
            return self._of_filters(operand, sensitivity).ravel()
        terms = sensitivity if self.eqn.primitive is lax.add_p else sensitivity * operand
        shape = self.eqn.invars[self.side].aval.shape or (1,) * terms.ndim
        return jnp.sum(terms, [axis for axis, size in enumerate(shape) if size == 1]).ravel()

    def _of_filters(self, image: Array, sensitivity: Array) -> Array:
        axes, groups = self.eqn.params["dimension_numbers"], self.eqn.params["feature_group_count"]
        delta = as_rows(sensitivity, [axes.out_spec[1]])
        delta = delta.reshape(len(delta), groups, -1)
        depth = image.shape[axes.lhs_spec[1]] // groups
        a = windows(image, self.eqn).reshape(len(delta), -1, groups, depth)
        if depth == 1:  # too thin for a matrix product
            return (a * delta[:, None]).sum(0)
        return jnp.einsum("twgi,tgo->gwio", a, delta)


def acts_by_channel(eqn: Any, parameter: Any) -> bool:
    if eqn.primitive is lax.conv_general_dilated_p and eqn.invars[1] is parameter:
        return bool(eqn.params["feature_group_count"] > eqn.params["batch_group_count"] == 1)
    return eqn.primitive in (lax.mul_p, lax.add_p)
