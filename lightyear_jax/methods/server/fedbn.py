"""FedBN (Li et al., 2021)."""

from typing import Self

from lightyear_jax.core.errors import InputError
from lightyear_jax.methods.parts import layers
from lightyear_jax.methods.parts.averaging import AveragingRule
from lightyear_jax.methods.rounds.rule import RunFacts


class FedBn(AveragingRule):
    """FedAvg of all but the BatchNorm layers, whose scales, shifts and statistics stay personal."""

    personal_leaves = staticmethod(layers.batch_norms)

    def resolve(self, facts: RunFacts) -> Self:
        model = facts.trainer.model
        if layers.batch_norms(model.whole) <= model.frozen:
            raise InputError(
                "fedbn keeps BatchNorm layers personal, and model.frozen covers them all. Leave "
                "them out of it, or add '!*/var' to let only their statistics follow each client."
            )
        return super().resolve(facts)

    @property
    def unused(self) -> set[str]:
        return super().unused | {"batch_stats"}
