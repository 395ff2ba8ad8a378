"""LIGHTYEAR with a guard on validation loss, which needs no tuned τ."""

from jax import Array

from lightyear_jax.methods.parts.agreement import AgreementRule
from lightyear_jax.methods.parts.guard import guarded
from lightyear_jax.methods.rounds.gathering import Gathering


class LightyearGuarded(AgreementRule):
    """LIGHTYEAR, keeping only as many of the accepted neighbours as lower the validation loss."""

    copies_a_client = 3
    relies_on_score = False

    def choose(self, gathering: Gathering, scores: Array) -> Array:
        return guarded(gathering, self.damping, super().choose(gathering, scores))

    def least_validation(self, segmentation: bool) -> int:
        return max(1, super().least_validation(segmentation))
