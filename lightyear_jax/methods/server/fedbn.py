"""FedBN (Li et al., 2021)."""

from lightyear_jax.methods.parts import layers
from lightyear_jax.methods.parts.averaging import AveragingRule


class FedBn(AveragingRule):
    """FedAvg of all but the BatchNorm layers, whose scales, shifts and statistics stay personal."""

    personal_leaves = staticmethod(layers.batch_norms)

    @property
    def unused(self) -> set[str]:
        return super().unused | {"batch_stats"}
