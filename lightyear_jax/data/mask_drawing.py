"""Saving class indices as a mask that looks like those of the training data."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from lightyear_jax.data.dataset import Rows
from lightyear_jax.data.readers import colours, media, nifti


def values_of(classes: Sequence[str], coding: Mapping[str, Any]) -> Rows:
    """[classes]: what the training masks held for each."""
    if list(classes) == ["background", "foreground"]:
        classes = coding.get("mask_values", ["0", "255"])
    return np.array(list(map(colours.value_of, classes)))


def suffix_for(image: Path, values: Rows) -> str:
    if media.is_nifti(image):
        return media.suffix_of(image)
    return ".tif" if _narrowed(colours.channels(values)).dtype.kind == "f" else ".png"


def save(
    codes: Rows, values: Rows, palette: Mapping[str, str] | None, image: Path, path: Path
) -> None:
    """Write the mask of `image`, whose [..., height, width] `codes` index `values`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if media.is_nifti(image):
        nifti.write_mask(_narrowed(values)[codes], image, path)
        return
    shades = _narrowed(colours.channels(values))
    picture = Image.fromarray((shades[:, 0] if np.all(shades == shades[:, :1]) else shades)[codes])
    if palette and picture.mode == "L":
        table = np.zeros((256, 3), np.uint8)
        shown = np.array(list(map(colours.value_of, palette.values())))
        table[list(map(int, palette))] = colours.channels(shown)
        picture.putpalette(table.tobytes())
    picture.save(path)


def _narrowed(values: Rows) -> Rows:
    is_whole = np.all(values % 1 == 0) and values.min() >= 0 and values.max() < 2**16
    return values.astype(np.min_scalar_type(int(values.max())) if is_whole else np.float32)
