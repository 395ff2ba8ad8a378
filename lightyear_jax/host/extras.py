"""Libraries that only some users need."""

import importlib
from typing import Any

from lightyear_jax.core.errors import InputError


def library(name: str, extra: str, need: object) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise InputError(f"{need} needs the {extra} extra: pip install '.[{extra}]'.") from None
