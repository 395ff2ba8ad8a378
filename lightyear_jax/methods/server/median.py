"""The coordinate-wise median and trimmed mean (Yin et al., 2018)."""

from typing import Self

import jax
import jax.numpy as jnp
from jax import Array

from lightyear_jax.core import trees
from lightyear_jax.core.trees import Tree
from lightyear_jax.methods.rounds.cohort import Cohort
from lightyear_jax.methods.rounds.rule import RunFacts
from lightyear_jax.methods.rounds.server_round import ServerRule
from lightyear_jax.methods.server.krum import TolerantRule


class Median(ServerRule):
    """The median of each coordinate, over the finite models."""

    def weigh(self, cohort: Cohort) -> Array:
        return trees.normalised(cohort.finite)

    def aggregate(self, stack: Tree, weights: Tree) -> Tree:
        return _trimmed(stack, weights > 0, len(weights))


class TrimmedMean(TolerantRule):
    """The mean of each coordinate over the finite models, without its f largest and f smallest."""

    def resolve(self, facts: RunFacts) -> Self:
        return super().resolve(facts).replace(f=self.tolerated(facts, spare=0))

    def weigh(self, cohort: Cohort) -> Array:
        return trees.normalised(cohort.finite)

    def aggregate(self, stack: Tree, weights: Tree) -> Tree:
        assert self.f is not None
        return _trimmed(stack, weights > 0, self.f)


def _trimmed(stack: Tree, kept: Array, trim: Array | int) -> Tree:
    """Trimming stops at the middle one or two of the rows `kept`, which is their median."""
    count, places = kept.sum(), jnp.arange(len(kept))
    trim = jnp.clip(trim, 0, jnp.maximum(count - 1, 0) // 2)
    middle = trees.normalised((places >= trim) & (places < count - trim))

    def ordered(leaf: Array) -> Array:
        return jnp.sort(
            jnp.where(trees.along_rows(kept, leaf), leaf, jnp.inf), axis=0, stable=False
        )

    return trees.weighted_sum(jax.tree.map(ordered, stack), middle)
