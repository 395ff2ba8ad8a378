"""FedRep (Collins et al., 2021)."""

from typing import Self

from lightyear_jax.core import keys, trees
from lightyear_jax.methods import Client, option
from lightyear_jax.methods.parts import layers
from lightyear_jax.methods.parts.averaging import AveragingRule
from lightyear_jax.methods.rounds.rule import RunFacts


class FedRep(AveragingRule):
    """FedAvg of the body. Each client trains its own final layer alone, and then the body alone."""

    personal_leaves = staticmethod(layers.head)

    head_epochs: int = option(10, "passes that train the head", ge=1, le=1_000_000)

    def resolve(self, facts: RunFacts) -> Self:
        layers.personal_parameters(facts.trainer.model, "fedrep")
        return super().resolve(facts)

    def train(self, client: Client) -> Client:
        trainer, data = client.trainer, (client.samples, client.round)
        of_head = trainer.with_options(epochs=self.head_epochs, proximal=None)
        head = layers.personal_parameters(trainer.model, "fedrep")
        model = of_head.fit_only(head, keys.derive(client.key, "head"), client.model, *data)
        body = frozenset(trees.named_leaves({"params": model["params"]}))
        return client.replace(model=trainer.fit_only(body, client.key, model, *data))
