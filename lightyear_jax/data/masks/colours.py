"""A mask's value as one number: a grey is its level, and any other colour is offset + 0xRRGGBB."""

import json
from collections.abc import Sequence

import numpy as np
from PIL import ImageColor

from lightyear_jax.core.errors import InputError
from lightyear_jax.data.dataset import Rows

_OFFSET = 2**40
_PLACES = np.array([65536, 256, 1])


def of_rgb(rgb: Rows) -> Rows:
    """[...] values of [..., 3] bytes."""
    is_grey = (rgb[..., 0] == rgb[..., 1]) & (rgb[..., 0] == rgb[..., 2])
    return rgb[..., 0] if is_grey.all() else np.where(is_grey, rgb[..., 0], _OFFSET + rgb @ _PLACES)


def channels(values: Rows) -> Rows:
    """[k, 3] red, green and blue of [k] values."""
    column = values[:, None]
    return np.where(column >= _OFFSET, (column - _OFFSET) // _PLACES % 256, column)


def in_order(values: Rows) -> Rows:
    """The distinct values, by red, then green, then blue. Black comes first."""
    values = np.unique(values)
    return values[np.lexsort(channels(values).T[::-1])]


def name(value: float) -> str:
    return f"#{int(value) - _OFFSET:06x}" if value >= _OFFSET else f"{value:.10g}"


def value_of(name: str) -> float:
    """Undo `name`."""
    return _OFFSET + int(name[1:], 16) if name.startswith("#") else float(name)


def as_toml(values: Rows) -> str:
    return json.dumps([name(value) if value >= _OFFSET else int(value) for value in values])


def parse(written: Sequence[float | str] | None, key: str) -> Rows:
    """The values of numbers, and of colours such as "#ff0000" or "red"."""

    def parsed(item: float | str) -> float:
        if not isinstance(item, str):
            return item
        try:
            return float(of_rgb(np.array(ImageColor.getrgb(item)[:3])))
        except ValueError:
            raise InputError(
                f'{key}: {item!r} is no value of a mask. Give a number, or a colour as "#ff0000".'
            ) from None

    values = np.array([parsed(item) for item in written or ()], float)
    if len(set(values)) < len(values):
        raise InputError(f"{key} lists a value twice. List each once.")
    return values
