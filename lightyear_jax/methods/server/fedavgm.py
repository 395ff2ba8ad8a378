"""FedAvgM (Hsu, Qi and Brown, 2019)."""

import optax

from lightyear_jax.core import trees
from lightyear_jax.core.trees import Tree
from lightyear_jax.methods import Cohort, option
from lightyear_jax.methods.parts.averaging import AveragingRule


class FedAvgM(AveragingRule):
    """FedAvg with server momentum: v ← βv + Σ p_k Δ_k, and θ ← θ + v."""

    reads_each_update = False

    momentum: float = option(0.9, "share of the last step that the server keeps", ge=0, lt=1)

    def new_server_memory(self, params: Tree, clients: int) -> Tree:
        return trees.zeros_like(params)

    def update(self, cohort: Cohort, weights: Tree) -> tuple[Tree, Tree]:
        mean = self.aggregate(cohort.updates, weights)
        step, (velocity,) = optax.trace(self.momentum).update(mean, optax.TraceState(cohort.memory))
        return step, velocity
