"""FedDyn (Acar et al., 2021)."""

from collections.abc import Mapping
from typing import Any, ClassVar

from lightyear_jax.core import trees
from lightyear_jax.core.trees import Tree, Variables
from lightyear_jax.methods import Client, Cohort, option
from lightyear_jax.methods.parts.averaging import WEIGHTING_HELP, AveragingRule, Weighting
from lightyear_jax.methods.rounds.server_step import mean_weights
from lightyear_jax.training.losses import proximal


class FedDyn(AveragingRule):
    """Train on loss − ⟨h_k, w⟩ + (a/2)‖w − θ‖²; h_k −= aΔ_k; θ ← mean θ_k − (mean of all h_k)/a."""

    train_defaults: ClassVar[Mapping[str, Any]] = {"optimizer": "sgd", "lr": 0.01}

    weighting: Weighting = option("uniform", WEIGHTING_HELP)
    alpha: float = option(0.1, "the strength of the regulariser", gt=0)

    def new_server_memory(self, params: Tree, clients: int) -> Tree:
        return trees.zeros_like(params)

    def new_client_memory(self, model: Variables) -> Tree:
        return trees.zeros_like(trees.floats(model["params"]))

    def train(self, client: Client) -> Client:
        pull = proximal(client.params, self.alpha)
        trained = client.fit(penalty=lambda params: pull(params) - trees.dot(client.memory, params))
        update = trees.subtract(trained.params, client.params)
        return trained.replace(memory=trees.add(client.memory, update, -self.alpha))

    def update(self, cohort: Cohort, weights: Tree) -> tuple[Tree, Tree]:
        total = trees.weighted_sum(cohort.updates, mean_weights(weights) > 0)
        mean_h = trees.add(cohort.memory, total, -self.alpha / cohort.population)
        return trees.add(self.aggregate(cohort.updates, weights), mean_h, -1 / self.alpha), mean_h
