"""Randomness derives from (seed, purpose, round, client), so no draw disturbs another.

>>> per_client(derive(jax.random.key(0), "noise"), jnp.arange(3)).shape
(3,)
"""

import zlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


def derive(key: Array, purpose: str, *indices: Array | int) -> Array:
    for index in (zlib.crc32(purpose.encode()), *indices):
        key = jax.random.fold_in(key, index)
    return key


def is_key(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def per_client(key: Array, clients: Array) -> Array:
    """A key for each id in `clients`."""
    return jax.vmap(jax.random.fold_in, (None, 0))(key, clients)


def host_rng(seed: int, purpose: str, *indices: int) -> np.random.Generator:
    return np.random.default_rng([seed, zlib.crc32(purpose.encode()), *indices])


def shuffled(key: Array, size: Array | int, capacity: int) -> Array:
    """[capacity] indices that start with a permutation of range(size), whatever the capacity."""
    slots = jnp.arange(capacity)
    ranks = jax.random.bits(key, (capacity,)) >> 1
    return jnp.argsort(jnp.where(slots < size, ranks, np.uint32(2**31)))
