"""Random flips, turns and shifts. A mask moves with its image, and a slice with its volume."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax


def augment(key: Array, x: Array, y: Array, names: Sequence[str]) -> tuple[Array, Array]:
    def transform(key: Array, image: Array) -> Array:
        for index, name in enumerate(names):
            image = _TRANSFORMS[name](jax.random.fold_in(key, index), image)
        return image

    keys = jax.random.split(key, len(x))
    of_batch = jax.vmap(jax.vmap(transform, (None, 0)) if x.ndim == 5 else transform)
    return of_batch(keys, x), of_batch(keys, y) if y.ndim > 2 else y


def _flip(key: Array, image: Array) -> Array:
    return jnp.where(jax.random.bernoulli(key), image[:, ::-1], image)


def _vflip(key: Array, image: Array) -> Array:
    return jnp.where(jax.random.bernoulli(key), image[::-1], image)


def _rotate(key: Array, image: Array) -> Array:
    """By quarter turns, or by half turns if the image is not square."""
    step = 1 if image.shape[0] == image.shape[1] else 2
    turns = jnp.stack([jnp.rot90(image, quarters) for quarters in range(0, 4, step)])
    return jax.random.choice(key, turns)


def _crop(key: Array, image: Array) -> Array:
    """Shift by up to an eighth of the side, mirroring at the edges."""
    reach = min(image.shape[:2]) // 8
    padded = jnp.pad(image, [(reach, reach)] * 2 + [(0, 0)] * (image.ndim - 2), "reflect")
    top, left = jax.random.randint(key, (2,), 0, 2 * reach + 1)
    return lax.dynamic_slice(padded, (top, left, 0)[: image.ndim], image.shape)


_TRANSFORMS = {"flip": _flip, "vflip": _vflip, "rotate": _rotate, "crop": _crop}
