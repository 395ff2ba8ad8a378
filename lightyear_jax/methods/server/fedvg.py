"""FedVG (Devkota et al., 2026)."""

from lightyear_jax.methods import option
from lightyear_jax.methods.parts.averaging import WEIGHTING_HELP, AveragingRule, Weighting


class FedVg(AveragingRule):
    """Weigh each client by the inverse norm of its gradient on shared validation data."""

    weighting: Weighting = option("fedvg", WEIGHTING_HELP)
