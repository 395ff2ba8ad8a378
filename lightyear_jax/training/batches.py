"""A client's shuffled batches."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from lightyear_jax.compute.samples import Samples
from lightyear_jax.core import keys, trees
from lightyear_jax.core.trees import Tree

Step = Callable[[Tree, Array, Array, Array], Tree]
"""(carry, key, [batch] rows, [batch] shares) -> carry."""


def fold(
    step: Step, carry: Tree, key: Array, samples: Samples, size: int, one_batch: bool = False
) -> Tree:
    """`step` over one shuffled pass of the real samples, in batches of `size`.

    A partial batch is filled with the client's own images, so that BatchNorm sees only real ones.
    A row's share is its weight in the batch's mean: zero for the fillers.
    """
    order = keys.shuffled(keys.derive(key, "order"), samples.size, samples.capacity)

    def body(index: Array, carry: Tree) -> Tree:
        places = index * size + jnp.arange(size)
        rows = order[places % jnp.maximum(samples.size, 1)]
        share = trees.normalised((places < samples.size).astype(jnp.float32))
        stepped = step(carry, keys.derive(key, "step", index), rows, share)
        return trees.where(places[0] < samples.size, stepped, carry) if is_fixed else stepped

    is_fixed = samples.lockstep or one_batch
    return lax.fori_loop(0, 1 if one_batch else -(-samples.walked // size), body, carry)
