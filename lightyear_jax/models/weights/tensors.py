"""Opening a safetensors file."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from lightyear_jax.core.errors import InputError


def read(file: Path) -> dict[str, NDArray[Any]]:
    with _opened(file) as stored:
        return {name: stored.get_tensor(name) for name in stored.keys()}  # noqa: SIM118


def shapes(file: Path) -> dict[str, list[int]]:
    """By their `bare` names."""
    with _opened(file) as stored:
        return {bare(name): stored.get_slice(name).get_shape() for name in stored.keys()}  # noqa: SIM118


def bare(name: str) -> str:
    """Without the name that transformers gives a classifier's body."""
    return re.sub(r"^(vit|dinov2|resnet)\.", "", name)


def metadata(file: Path) -> dict[str, str]:
    with _opened(file) as stored:
        return stored.metadata() or {}


@contextmanager
def _opened(file: Path) -> Iterator[Any]:
    try:
        with safe_open(file, "numpy") as stored:
            yield stored
    except (SafetensorError, TypeError) as error:
        raise InputError(f"{file} is not a safetensors file ({error}). Replace it.") from None
