"""The layers that personalised methods keep."""

from lightyear_jax.core import trees
from lightyear_jax.core.errors import InputError
from lightyear_jax.models.adapter import Model


def head(model: Model) -> frozenset[str]:
    """The names of the final layer's leaves."""
    return frozenset(f"params/{name}" for name in model.whole.final_parameters)


def batch_norms(model: Model) -> frozenset[str]:
    """The names of the scales, shifts and statistics of the layers with a running variance."""
    places = {name: name.split("/") for name in trees.named_leaves(model.shapes)}
    layers = [at[1:-1] for at in places.values() if at[0] != "params" and at[-1] == "var"]
    if not layers:
        raise InputError(
            "fedbn keeps BatchNorm layers personal, and the model has none. Choose a model such "
            "as resnet18, or the cnn with model.batch_norm = true."
        )
    return frozenset(name for name, at in places.items() if at[1:-1] in layers)


def personal_parameters(model: Model, method: str) -> frozenset[str]:
    if names := frozenset(name for name in model.personal if name.startswith("params/")):
        return names
    raise InputError(f"{method} trains a personal head, and model.frozen covers it. Add '!head'.")
