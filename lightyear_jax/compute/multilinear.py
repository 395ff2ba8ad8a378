"""Operations that are linear in each operand, with a hand-written program for each transpose.

A convolution and its two gradients are three views of one sum, T(y, x, w) = ⟨y, x ⊛ w⟩: each is its
derivative in one *slot*. Differentiating any of them gives only those three again. So one primitive
serves forward mode, reverse mode and every order, which `custom_vjp` would not.
"""

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core
from jax.interpreters import ad, batching, mlir


class Form:
    """A sum that is linear in each of its float slots. It must be hashable.

    Attributes:
      per_image: for each slot, whether its leading axis is a batch of independent images.
    """

    per_image: ClassVar[tuple[bool, ...]]

    def compute(self, slot: int, *others: Array) -> Array:
        """The derivative in `slot`, from the other slots in their order."""
        raise NotImplementedError

    def shape(self, slot: int, *others: tuple[int, ...]) -> tuple[int, ...]:
        """The shape of that derivative, from theirs."""
        raise NotImplementedError

    def batched(
        self, slot: int, size: int, others: Sequence[Array], are_mapped: Sequence[bool]
    ) -> Array:
        """A stack of `size` results, from operands of which some are such stacks.

        Mapped images join the batch. Mapped filters, or their gradients, take turns.
        """
        pairs = zip(others, are_mapped, strict=True)
        stacks = [one if is_mapped else lax.broadcast(one, (size,)) for one, is_mapped in pairs]
        images = [flag for index, flag in enumerate(self.per_image) if index != slot][: len(others)]
        if any(map(operator.gt, are_mapped, images)) or not self.per_image[slot]:
            return _Looped(self)(*stacks, slot=slot)
        joined = [
            lax.collapse(stack, 0, 2) if image else other
            for other, stack, image in zip(others, stacks, images, strict=True)
        ]
        result = self(*joined, slot=slot)
        return result.reshape(size, -1, *result.shape[1:])

    def __call__(self, *others: Array, slot: int = 0) -> Array:
        return _primitive.bind(*others, form=self, slot=slot)  # type: ignore[no-any-return]


@dataclass(frozen=True)
class _Looped(Form):
    """`form`, for each index of a leading axis that every slot has."""

    form: Form
    per_image: ClassVar[tuple[bool, ...]] = (True, True, True)

    def compute(self, slot: int, *others: Array) -> Array:
        return jnp.asarray(lax.map(lambda rows: self.form.compute(slot, *rows), others))

    def shape(self, slot: int, *others: tuple[int, ...]) -> tuple[int, ...]:
        return (others[0][0], *self.form.shape(slot, *(shape[1:] for shape in others)))


def _compute(*others: Array, form: Form, slot: int) -> Array:
    return form.compute(slot, *others)


def _abstract(*others: Any, form: Form, slot: int) -> Any:
    shape = form.shape(slot, *(other.shape for other in others))
    unsharded = others[0].sharding.update(spec=jax.P())
    return others[0].update(shape=shape, sharding=unsharded, weak_type=False)


def _jvp(others: tuple[Array, ...], tangents: tuple[Any, ...], *, form: Form, slot: int) -> Any:
    terms = [
        form(*others[:place], tangent, *others[place + 1 :], slot=slot)
        for place, tangent in enumerate(tangents)
        if type(tangent) is not ad.Zero
    ]
    return form(*others, slot=slot), functools.reduce(jnp.add, terms)


def _transpose(cotangent: Any, *others: Any, form: Form, slot: int) -> list[Array | None]:
    slots = [*others[:slot], ad.instantiate_zeros(cotangent), *others[slot:]]
    [wanted] = (index for index, one in enumerate(slots) if ad.is_undefined_primal(one))
    result = form(*slots[:wanted], *slots[wanted + 1 :], slot=wanted)
    return [result if ad.is_undefined_primal(other) else None for other in others]


def _batch(others: Any, axes: Any, *, form: Form, slot: int) -> tuple[Array, int]:
    pairs = list(zip(others, axes, strict=True))
    size = next(one.shape[axis] for one, axis in pairs if axis is not None)
    leading = [one if axis is None else jnp.moveaxis(one, axis, 0) for one, axis in pairs]
    return form.batched(slot, size, leading, [axis is not None for axis in axes]), 0


_primitive = core.Primitive("multilinear")
_primitive.def_impl(jax.jit(_compute, static_argnames=("form", "slot")))
_primitive.def_abstract_eval(_abstract)
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
batching.primitive_batchers[_primitive] = _batch
mlir.register_lowering(_primitive, mlir.lower_fun(_compute, multiple_results=False))
