"""The geometric median (Pillutla, Kakade and Harchaoui, 2022)."""

from lightyear_jax import aggregators
from lightyear_jax.core.trees import Tree
from lightyear_jax.methods import Cohort, option
from lightyear_jax.methods.parts.median import MedianRule


class GeometricMedian(MedianRule):
    """A few Weiszfeld steps towards the point of least summed distance to the updates."""

    steps: int = option(3, "Weiszfeld steps, from the median of each coordinate", ge=1, le=10_000)
    smoothing: float = option(1e-6, "the least distance that divides a weight", gt=0)

    def update(self, cohort: Cohort, weights: Tree) -> tuple[Tree, Tree]:
        step = aggregators.geometric_median(
            cohort.vectors.rows, steps=self.steps, smoothing=self.smoothing, mask=weights > 0
        )
        return cohort.as_params(step), None
