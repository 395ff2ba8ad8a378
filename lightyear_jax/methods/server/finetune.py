"""FedAvg with local fine-tuning (Wang et al., 2019)."""

from typing import Literal, Self

from lightyear_jax.core.errors import InputError
from lightyear_jax.core.trees import Tree, Variables
from lightyear_jax.methods import Client, option
from lightyear_jax.methods.parts.averaging import AveragingRule
from lightyear_jax.methods.parts.layers import head
from lightyear_jax.methods.rounds.rule import RunFacts


class FineTune(AveragingRule):
    """FedAvg. Each client is scored on a copy of the new θ that it trains on, and never sends."""

    fine_tunes = True

    epochs: int = option(1, "passes of fine-tuning", ge=1, le=1_000_000)
    layers: Literal["all", "head"] = option("all", "what is fine-tuned")

    def resolve(self, facts: RunFacts) -> Self:
        model = facts.trainer.model
        if self.layers == "head" and head(model) <= model.frozen:
            raise InputError("method.layers = head, and model.frozen covers it. Add '!head'.")
        return super().resolve(facts)

    def new_client_memory(self, model: Variables) -> Tree:
        return model

    def fine_tuned(self, client: Client) -> Tree:
        trainer = client.trainer.with_options(epochs=self.epochs, proximal=None)
        if self.layers == "all":
            return client.replace(trainer=trainer).fit().model
        arguments = (client.key, client.model, client.samples, client.round)
        return trainer.fit_only(head(trainer.model), *arguments)

    def personal_model(self, memory: Tree) -> Variables | None:
        return dict(memory)
