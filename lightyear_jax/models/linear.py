"""A dense or convolution layer of a traced program, as one matrix product."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from lightyear_jax.compute import jaxprs
from lightyear_jax.compute.accelerator import patches
from lightyear_jax.core import trees


@dataclass(frozen=True, eq=False)
class Linear:
    """A dense or convolution layer whose weight is used once: [positions, fan_in] @ weight + bias.

    Attributes:
      weight, bias: the names of its parameters.
      eqn: its product in the program.
      side: which of the product's two operands is the weight.
      result: the program's variable for its result, after the bias.
      is_output: whether the network returns this layer's result as it is.
      moves: for the weight and any bias, the equations that rearrange it on its way in.
    """

    weight: str
    bias: str | None
    eqn: Any
    side: int
    result: Any
    is_output: bool
    moves: Sequence[Sequence[Any]]

    @property
    def names(self) -> list[str]:
        return [self.weight, self.bias] if self.bias else [self.weight]

    @property
    def fan_out(self) -> int:
        return _fan_out(self.eqn, self.side)

    @property
    def fan_in(self) -> int:
        return int(self.eqn.invars[self.side].aval.size) // self.fan_out

    @property
    def positions(self) -> int:
        return int(self.eqn.outvars[0].aval.size) // self.fan_out

    def input_rows(self, operand: Array, with_ones: bool = True) -> Array:
        """The product's other operand as [positions, fan_in], and a column of ones for a bias."""
        if self.eqn.primitive is lax.dot_general_p:
            contracted = self.eqn.params["dimension_numbers"][0][1 - self.side]
            rows = as_rows(operand, contracted)
        else:
            rows = windows(operand, self.eqn)
        rows = trees.floats(rows)
        is_padded = self.bias and with_ones
        return jnp.pad(rows, ((0, 0), (0, 1)), constant_values=1) if is_padded else rows

    def output_rows(self, result: Array) -> Array:
        """The product's result, or its cotangent, as [positions, fan_out]."""
        return jnp.asarray(trees.floats(as_rows(result, feature_axes(self.eqn, self.side))))

    def matrix(self, *parameters: Array) -> Array:
        """The parameters `names` as the one matrix that `input_rows` is multiplied by."""
        weight, *bias = map(_moved, parameters, self.moves)
        if self.eqn.primitive is lax.dot_general_p:
            contracted = self.eqn.params["dimension_numbers"][0][self.side]
            weight = as_rows(weight, contracted).T
        else:
            out, channels, *window = self.eqn.params["dimension_numbers"].rhs_spec
            weight = weight.transpose(*window[::-1], channels, out).reshape(-1, self.fan_out)
        return jnp.concatenate([weight, *(one.reshape(1, -1) for one in bias)])


def _moved(parameter: Array, moves: Sequence[Any]) -> Array:
    for eqn in moves:
        if eqn.primitive is not lax.convert_element_type_p:
            (parameter,) = jaxprs.bind(eqn, [parameter])
    return parameter


def feature_axes(eqn: Any, side: int) -> Sequence[int]:
    """The axes of a product's result that come from its weight."""
    if eqn.primitive is lax.conv_general_dilated_p:
        return [eqn.params["dimension_numbers"].out_spec[1]]
    free = eqn.invars[side].aval.ndim - len(eqn.params["dimension_numbers"][0][side])
    rank = eqn.outvars[0].aval.ndim
    return range(rank - free, rank) if side else range(free)


def _fan_out(eqn: Any, side: int) -> int:
    return int(math.prod(eqn.outvars[0].aval.shape[axis] for axis in feature_axes(eqn, side)))


def as_rows(array: Array, column_axes: Sequence[int]) -> Array:
    columns = math.prod(array.shape[axis] for axis in column_axes)
    return jnp.moveaxis(array, list(column_axes), range(-len(column_axes), 0)).reshape(-1, columns)


def windows(image: Array, eqn: Any) -> Array:
    """Those under a convolution's outputs: [positions, window × channels]."""
    shape, axes = eqn.invars[1].aval.shape, eqn.params["dimension_numbers"].rhs_spec[2:]
    found = patches(image, eqn.params, [shape[axis] for axis in axes])
    return lax.collapse(found, 0, found.ndim - 1)
