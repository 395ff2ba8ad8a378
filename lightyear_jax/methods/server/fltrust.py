"""FLTrust (Cao et al., 2021)."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from lightyear_jax.core import keys, trees
from lightyear_jax.core.trees import Tree
from lightyear_jax.methods import Cohort, option
from lightyear_jax.methods.parts.median import MedianRule
from lightyear_jax.methods.rounds.cohort import unit_rows


class FlTrust(MedianRule):
    """Weigh by max(0, cos(Δ_k, Δ₀)), each at the length of Δ₀, which the server trains itself."""

    needs_shared_validation = True

    root: int = option(100, "samples of the server's validation set that it trains on", ge=1)
    rate: float = option(1.0, "factor on the step", gt=0)

    def with_own_work(self, cohort: Cohort) -> Cohort:
        """The reports become Δ₀, as a vector. Its samples are the same in every round."""
        assert cohort.validation is not None
        assert cohort.start is not None
        assert cohort.key is not None
        root, trainer = cohort.validation.drawn(jax.random.key(0), self.root), cohort.trainer
        key, fresh = keys.derive(cohort.key, "root"), trainer.new_optimizer(cohort.start)
        trained, _ = trainer.fit(key, cohort.start, fresh, root, cohort.round)
        update = trees.subtract(trees.floats(trained["params"]), cohort.params)
        return cohort.replace(reports=ravel_pytree(update)[0])

    def weigh(self, cohort: Cohort) -> Array:
        cosines = (unit_rows(cohort.vectors.rows) * cohort.reports[None]).sum(1)
        return trees.normalised(jnp.where(cosines > 0, cosines, 0))

    def update(self, cohort: Cohort, weights: Tree) -> tuple[Tree, Tree]:
        direction = trees.weighted_sum(unit_rows(cohort.vectors.rows), weights)
        return cohort.as_params(self.rate * jnp.linalg.norm(cohort.reports) * direction), None
