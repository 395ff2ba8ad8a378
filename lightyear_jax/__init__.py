"""Robust, personalised and decentralised federated learning, simulated in compiled JAX."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightyear_jax.core.errors import InputError
    from lightyear_jax.reporting.write import report
    from lightyear_jax.runs.predicting.result import load
    from lightyear_jax.runs.preparing.experiment import build
    from lightyear_jax.runs.preparing.extracting import features
    from lightyear_jax.runs.running.runner import run
    from lightyear_jax.study import sweep

__version__ = "0.1.0"
__all__ = ["InputError", "build", "features", "load", "report", "run", "sweep"]

_HOMES = {
    "InputError": "core.errors",
    "build": "runs.preparing.experiment",
    "features": "runs.preparing.extracting",
    "load": "runs.predicting.result",
    "report": "reporting.write",
    "run": "runs.running.runner",
    "sweep": "study",
}


def __getattr__(name: str) -> Any:
    # Importing JAX takes seconds, which `lightyear --help` should not pay.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
