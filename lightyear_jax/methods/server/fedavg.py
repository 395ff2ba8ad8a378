"""FedAvg (McMahan et al., 2017)."""

from lightyear_jax.methods import option
from lightyear_jax.methods.parts.averaging import BLEND_HELP, AveragingRule


class FedAvg(AveragingRule):
    """θ ← θ + Σ p_k Δ_k."""

    blend: float = option(0.5, BLEND_HELP, ge=0, le=1)
