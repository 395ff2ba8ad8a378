"""FedAvg (McMahan et al., 2017) and FedAvgM (Hsu, Qi and Brown, 2019)."""

from lightyear_jax.core import trees
from lightyear_jax.core.options import option
from lightyear_jax.core.trees import Tree
from lightyear_jax.methods.rounds.cohort import Cohort
from lightyear_jax.methods.server.fedvg import BLEND_HELP, AveragingRule


class FedAvg(AveragingRule):
    """θ ← θ + Σ p_k Δ_k."""

    blend: float = option(0.5, BLEND_HELP, ge=0, le=1)


class FedAvgM(AveragingRule):
    """FedAvg with server momentum: v ← βv + Σ p_k Δ_k, and θ ← θ + v."""

    momentum: float = option(0.9, "β", ge=0, lt=1)

    def new_server_memory(self, params: Tree, clients: int) -> Tree:
        return trees.zeros_like(params)

    def update(self, cohort: Cohort, weights: Tree) -> tuple[Tree, Tree]:
        velocity = trees.add(self.aggregate(cohort.updates, weights), cohort.memory, self.momentum)
        return velocity, velocity
