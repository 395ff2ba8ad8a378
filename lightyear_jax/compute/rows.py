"""Walking a padded array in chunks, at a cost that follows its real rows."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from lightyear_jax.core import trees
from lightyear_jax.core.trees import Tree


def even_chunk(rows: int, most: int) -> int:
    """The shortest length that takes `rows` in as few chunks as `most` does."""
    return -(-rows // -(-rows // most))


def chunk_for(image: tuple[int, ...]) -> int:
    """How many images of this shape to work on at once, where nothing is known of the model."""
    pixels = math.prod(image[:-1])
    return max(4, min(128, 2**17 // pixels))


def gradient_chunk(image: tuple[int, ...], rows: int, most: int | None) -> int:
    """The length of even chunks of `rows`, which by default suit a CPU's cache."""
    return even_chunk(rows, most or 2 * chunk_for(image))


def forward_chunk(image: tuple[int, ...], weights: int, results: int) -> int:
    """How many images to evaluate at once: a power of two.

    Few images keep their layers' `results` numbers in the cache, and many share each reading of the
    `weights`. The chunk's results are about four times the weights, within the limits.
    """
    pixels = math.prod(image[:-1])
    chunk = min(max(16, 4 * weights // max(1, results)), 128, max(4, 2**20 // pixels))
    return 1 << (chunk.bit_length() - 1)


def map_rows(fn: Callable[[Tree], Tree], arrays: Tree, size: Array | int, chunk: int) -> Tree:
    """`fn` over batches of the first `size` rows of `arrays`. The results are padded alike."""
    capacity = trees.length(arrays)
    if capacity <= chunk:
        return fn(arrays)
    even = even_chunk(capacity, chunk)  # so that the last chunk repeats few rows
    chunk = min(chunk, even + -even % 8)

    def window(start: Array | int) -> Tree:
        return fn(jax.tree.map(lambda a: lax.dynamic_slice_in_dim(a, start, chunk), arrays))

    def fill(index: Array, results: Tree) -> Tree:
        # Slices and updates both clamp their start, so the last chunk lands where it was read.
        return jax.tree.map(
            lambda whole, part: lax.dynamic_update_slice_in_dim(whole, part, index * chunk, 0),
            results,
            window(index * chunk),
        )

    shapes = jax.eval_shape(window, 0)
    blank = jax.tree.map(lambda s: jnp.zeros((capacity, *s.shape[1:]), s.dtype), shapes)
    return lax.fori_loop(0, -(-size // chunk), fill, blank)
