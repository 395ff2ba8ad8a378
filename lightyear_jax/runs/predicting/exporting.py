"""A finished run's model, as one file."""

from pathlib import Path

import numpy as np

from lightyear_jax.core import trees
from lightyear_jax.core.errors import InputError
from lightyear_jax.data import preprocessing
from lightyear_jax.host import files
from lightyear_jax.models.low_rank import LowRank
from lightyear_jax.models.weights import exported
from lightyear_jax.runs.predicting.result import Result

_FACTS = ("classes", "task", "target_scale", "projection", *preprocessing.KEYS)


def export(result: Result, client: int | None, out: Path) -> None:
    if out.suffix != ".safetensors":
        raise InputError(f"--out {out} must name the file, such as model.safetensors.")
    if out.exists() and exported.about(out) is None:
        raise InputError(f"{out} holds other weights. Choose another --out.")
    variables = result.global_model if client is None else result.client_model(client)
    if not trees.is_finite(variables):
        raise InputError("That model is not finite. Choose another --client, or another run.")
    leaves = {name: np.asarray(leaf) for name, leaf in trees.named_leaves(variables).items()}
    if isinstance(result.model, LowRank):
        leaves = LowRank.merged(leaves)
    description = result._description
    about = {fact: description.get(fact) for fact in _FACTS}
    identity = description["identity"]
    about["model"] = {k.partition(".")[2]: v for k, v in identity.items() if k.startswith("model.")}
    out.parent.mkdir(parents=True, exist_ok=True)
    files.write_atomically(out, exported.as_bytes(leaves, about))
