"""SCAFFOLD (Karimireddy et al., 2020), with its second option for the control variates."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

import jax.numpy as jnp

from lightyear_jax.core import trees
from lightyear_jax.core.trees import Tree, Variables
from lightyear_jax.methods import Client, Cohort, option
from lightyear_jax.methods.parts import plain_sgd
from lightyear_jax.methods.parts.averaging import WEIGHTING_HELP, AveragingRule, Weighting
from lightyear_jax.methods.rounds.rule import RunFacts
from lightyear_jax.methods.rounds.server_step import mean_weights


class Scaffold(AveragingRule):
    """Add c − c_k to each local gradient; then c_k ← c_k − c − Δ_k/(steps × lr)."""

    train_defaults: ClassVar[Mapping[str, Any]] = {"optimizer": "sgd", "lr": 0.01}

    weighting: Weighting = option("uniform", WEIGHTING_HELP)

    def resolve(self, facts: RunFacts) -> Self:
        plain_sgd.require(facts.trainer, "scaffold's control variates")
        return super().resolve(facts)

    def new_server_memory(self, params: Tree, clients: int) -> Tree:
        return trees.zeros_like(params)

    def new_client_memory(self, model: Variables) -> Tree:
        return trees.zeros_like(trees.floats(model["params"]))

    def train(self, client: Client) -> Client:
        correction = trees.subtract(client.broadcast, client.memory)
        trained = client.fit(transform=lambda grads: trees.add(grads, correction))
        span = plain_sgd.span(client.trainer, client.samples, client.round)
        mean_gradient = trees.scale(trees.subtract(client.params, trained.params), 1 / span)
        return trained.replace(memory=trees.subtract(mean_gradient, correction), report=span)

    def update(self, cohort: Cohort, weights: Tree) -> tuple[Tree, Tree]:
        # Each change of a c_k follows from its Δ_k, so an attacker's forgery reaches c too.
        heard = mean_weights(weights) > 0
        drift = trees.weighted_sum(cohort.updates, jnp.where(heard, 1 / cohort.reports, 0))
        changes = trees.add(drift, cohort.memory, heard.sum())
        control = trees.add(cohort.memory, changes, -1 / cohort.population)
        return self.aggregate(cohort.updates, weights), control

    def extra_vectors(self) -> int:
        return 2
