"""What the keys of a stored config mean, from where they are declared."""

import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any

from lightyear_jax.config import parsing
from lightyear_jax.config.sections import RunOptions
from lightyear_jax.core import options
from lightyear_jax.methods.catalogue import METHODS
from lightyear_jax.models.catalogue import MODELS
from lightyear_jax.stages.attacks.catalogue import ATTACKS

CATALOGUES: dict[str, Mapping[str, type]] = {"method": METHODS, "attack": ATTACKS, "model": MODELS}


def field_of(key: str, settings: Mapping[str, Any]) -> dataclasses.Field[Any] | None:
    """None for an option of the user's own part, whose code is not run to find out."""
    section, _, name = key.rpartition(".")
    chosen = CATALOGUES.get(section, {}).get(settings.get(f"{section}.name", ""))
    owners = filter(None, [parsing.SECTIONS.get(section) if section else RunOptions, chosen])
    return next((found[name] for found in map(options.declared, owners) if name in found), None)


def summary_of(section: str, name: str) -> str | None:
    """A built-in method, attack or model in one line."""
    cls = CATALOGUES[section].get(name)
    return (inspect.getdoc(cls) or "").partition("\n")[0] if cls else None
