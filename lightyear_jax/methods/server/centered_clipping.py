"""Centred clipping (Karimireddy, He and Jaggi, 2021)."""

import jax
import jax.numpy as jnp

from lightyear_jax import aggregators
from lightyear_jax.aggregators.vectors import lengths
from lightyear_jax.core import trees
from lightyear_jax.core.trees import Tree
from lightyear_jax.methods import Cohort, option
from lightyear_jax.methods.parts.median import MedianRule


class CenteredClipping(MedianRule):
    """From the last round's v: v ← v + mean clip(Δ_k − v, r). Then θ += v."""

    radius: float | None = option(
        None, "longest difference; unset: the median one", traced=True, gt=0
    )
    steps: int = option(1, "clipping steps a round", ge=1, le=10_000)

    def new_server_memory(self, params: Tree, clients: int) -> Tree:
        return jnp.zeros(trees.count(params), jnp.result_type(*jax.tree.leaves(params)))

    def update(self, cohort: Cohort, weights: Tree) -> tuple[Tree, Tree]:
        rows, kept, last = cohort.vectors.rows, weights > 0, cohort.memory
        median = aggregators.median(lengths(rows - last[None])[:, None], mask=kept)[0]
        radius = median if self.radius is None else self.radius
        centre = aggregators.centered_clipping(
            rows, radius=radius, start=last, steps=self.steps, mask=kept
        )
        return cohort.as_params(jnp.where(kept.any(), centre, 0)), centre
