"""Walking a padded array in chunks, at a cost that follows its real rows."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from lightyear_jax.core.trees import Tree


def chunk_for(image: tuple[int, ...]) -> int:
    """How many images of this shape to evaluate at once."""
    pixels = image[0] * image[1] if len(image) == 3 else 1
    return max(4, min(128, 2**17 // pixels))


def map_rows(fn: Callable[[Tree], Tree], arrays: Tree, size: Array | int, chunk: int) -> Tree:
    """`fn` over batches of the first `size` rows of `arrays`. The results are padded alike."""
    capacity = len(jax.tree.leaves(arrays)[0])
    if capacity <= chunk:
        return fn(arrays)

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
