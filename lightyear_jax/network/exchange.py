"""What neighbours sent, read one model at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from lightyear_jax.core import trees
from lightyear_jax.core.hoisting import Hoisted
from lightyear_jax.core.mapping import ClientAxis, Visit
from lightyear_jax.core.trees import Tree


@dataclass(frozen=True)
class Exchange:
    """A round's messages on its graph. Arrays of [clients, degree] have a slot a neighbour.

    Attributes:
      sent: a stack of float trees, one from each client.
      neighbours, mask: [clients, degree] ids, and which slots are real.
    """

    axis: ClientAxis
    sent: Tree
    neighbours: Array
    mask: Array

    def scores(
        self,
        scorer: Callable[[Tree], Callable[[Tree], Array]],
        own: Tree,
        among: Array | None = None,
    ) -> Array:
        """[clients, degree]: `scorer(own[i])(sent[j])` in the slots `among`, and NaN elsewhere."""

        def score(own: Tree, theirs: Tree) -> Array:
            return jnp.asarray(scorer(own)(theirs), jnp.float32)

        # Every device's block is visited apart, and would repeat what a scorer does beforehand.
        rows = jax.eval_shape(partial(trees.take, index=0), (own, self.sent))
        room = trees.nbytes(rows[1]) if self.axis.mesh.size > 1 else 0
        hoisted = Hoisted(score, *rows, most_bytes=room)
        prepared = self.axis.map(hoisted.prepare, own)

        def visitor(own: Tree) -> Visit:
            return lambda row, slot, theirs: row.at[slot].set(hoisted.finish(*own, theirs))

        blank = jnp.full(self.mask.shape[1], jnp.nan, jnp.float32)
        active = self.mask if among is None else self.mask & among
        scores = self.axis.fold_neighbours(
            lambda _: blank,
            visitor,
            (prepared, own),
            self.sent,
            self.neighbours,
            active,
            costly=True,
        )
        return jnp.asarray(scores)

    def add(self, base: Tree, weights: Array, base_weight: Array | None = None) -> Tree:
        """base_weight_i · base_i + Σ_j w_ij sent_j. A neighbour of weight zero is never read."""

        def start(own: Tree) -> Tree:
            return own[0] if base_weight is None else trees.scale(own[0], own[2])

        def visitor(own: Tree) -> Visit:
            return lambda total, slot, theirs: trees.add(total, theirs, own[1][slot])

        own, active = (base, weights, base_weight), self.mask & (weights != 0)
        return self.axis.fold_neighbours(start, visitor, own, self.sent, self.neighbours, active)

    def mix(self, base: Tree, weights: Array) -> Tree:
        """base_i + Σ_j w_ij (sent_j − base_i)."""
        return self.add(base, weights, 1 - jnp.where(self.mask, weights, 0).sum(1))
