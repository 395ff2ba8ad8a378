"""The keys that take a user's function."""

import re
from typing import Any

from lightyear_jax.core.errors import InputError
from lightyear_jax.host import plugins
from lightyear_jax.host.plugins import Own
from lightyear_jax.training import optimizers

_SCORES = ["logits, labels", "logits, labels, real"]
SIGNATURES = {
    "train.optimizer": ["learning_rate"],
    "server.optimizer": ["learning_rate"],
    "train.schedule": ["round"],
    "train.loss": ["logits, labels"],
    "eval.metric": _SCORES,
    "eval.also": _SCORES,
    "method.selection": ["key, clients"],
    "data.partition": ["labels, clients, rng"],
}


def is_named(value: str) -> bool:
    """Whether it reads as `file.py:name` or `package.module:name`, and not as a path."""
    return bool(re.fullmatch(r".*\.py(:[^/\\]*)?|[\w.]+:\w+", value))


def loaded(key: str, value: Any) -> Any:
    """`value`, with each function in it loaded, and its arguments checked."""
    if type(value) in (list, tuple):
        return [loaded(key, item) for item in value]
    is_object = callable(value) or isinstance(value, tuple)  # an optax optimiser is a named tuple
    if not (is_object or (isinstance(value, str) and is_named(value))):
        return value
    own, forms = Own.of(value, key), SIGNATURES[key]
    if key.endswith(".optimizer") and optimizers.is_built(own):
        return own
    if any(plugins.accepts(own.function, form.split(",")) for form in forms):
        return own
    raise InputError(f"{key}: {own} must be a function of ({') or of ('.join(forms)}). Change it.")
