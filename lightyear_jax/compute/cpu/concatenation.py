"""Arrays that grow by one concatenation after another, as a DenseNet's do."""

from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from lightyear_jax.compute.cpu.fusion import apart
from lightyear_jax.compute.multilinear import Form


@jax.custom_jvp
def extended(x: Array, more: Array) -> Array:
    """Both, along the last axis. The cotangent of x is stored.

    Otherwise XLA fuses the whole chain of cotangents into each piece that is cut from it.
    """
    return lax.concatenate([x, more], x.ndim - 1)


@extended.defjvp
def _extended_jvp(primals: tuple[Array, Array], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    (x, more), (old, new) = primals, tangents
    after = jnp.pad(new, [(0, 0)] * (x.ndim - 1) + [(x.shape[-1], 0)])
    return extended(x, more), _Padded(more.shape[-1])(old) + after


@dataclass(frozen=True)
class _Padded(Form):
    """Its slots are an array with `width` zeros after its last axis, and that array."""

    width: int
    per_image: ClassVar[tuple[bool, ...]] = (True, True)

    def shape(self, slot: int, *others: tuple[int, ...]) -> tuple[int, ...]:
        *leading, last = others[0]
        return (*leading, last - self.width if slot else last + self.width)

    def compute(self, slot: int, *others: Array) -> Array:
        [x] = others
        if slot:
            return _cut(self.width, x)
        return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, self.width)])


@apart(static=1)
def _cut(width: int, x: Array) -> Array:
    return x[..., : x.shape[-1] - width]
