"""The layers that personalised methods keep."""

from lightyear_jax.core.errors import InputError
from lightyear_jax.models import patterns
from lightyear_jax.models.adapter import Model


def head(model: Model) -> frozenset[str]:
    """The names of the final layer's leaves."""
    return frozenset(f"params/{name}" for name in model.whole.final_parameters)


def batch_norms(model: Model) -> frozenset[str]:
    """The names of the scales, shifts and statistics of the layers with a running variance."""
    if not (layers := patterns.batch_norms(model)):
        raise InputError(
            "fedbn keeps BatchNorm layers personal, and the model has none. Choose a model such "
            "as resnet18, or the cnn with model.batch_norm = true."
        )
    return frozenset().union(*layers.values())


def personal_parameters(model: Model, method: str) -> frozenset[str]:
    if names := frozenset(name for name in model.personal if name.startswith("params/")):
        return names
    raise InputError(f"{method} trains a personal head, and model.frozen covers it. Add '!head'.")
