"""FedPer (Arivazhagan et al., 2019)."""

from typing import Self

from lightyear_jax.methods.parts import layers
from lightyear_jax.methods.parts.averaging import AveragingRule
from lightyear_jax.methods.rounds.rule import RunFacts


class FedPer(AveragingRule):
    """FedAvg of the body. Each client keeps its final layer, and trains both together."""

    personal_leaves = staticmethod(layers.head)

    def resolve(self, facts: RunFacts) -> Self:
        layers.personal_parameters(facts.trainer.model, "fedper")
        return super().resolve(facts)
