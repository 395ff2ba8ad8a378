"""Saving class indices as a mask that looks like those of the training data."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from lightyear_jax.data.dataset import Rows
from lightyear_jax.data.formats import media, volumes
from lightyear_jax.data.formats.media import Media
from lightyear_jax.data.masks import colours


def values_of(classes: Sequence[str], coding: Mapping[str, Any]) -> Rows:
    """[classes]: what the training masks held for each."""
    otherwise = ["0", "255"] if list(classes) == ["background", "foreground"] else classes
    return np.array(list(map(colours.value_of, coding.get("mask_values", otherwise))))


def suffix_for(image: Media | None, sides: int, values: Rows) -> str:
    if image and image.header.grid:
        return media.suffix_of(image.files[0]) if image.format == "nifti" else ".nii.gz"
    is_plain = sides == 2 and _narrowed(colours.channels(values)).dtype.kind == "u"
    return ".png" if is_plain else ".tif"


def save(
    codes: Rows, values: Rows, palette: Mapping[str, str] | None, image: Media | None, path: Path
) -> None:
    """Write the mask of `image`, whose [..., height, width] `codes` index `values`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if image and (grid := image.header.grid):
        like = image.files[0] if image.format == "nifti" else None
        volumes.write_mask(_narrowed(values)[codes], grid, like, path)
        return
    shades = _narrowed(colours.channels(values))
    painted = (shades[:, 0] if np.all(shades == shades[:, :1]) else shades)[codes]
    picture, *pages = map(Image.fromarray, painted if codes.ndim == 3 else [painted])
    if palette and picture.mode == "L":
        table = np.zeros((256, 3), np.uint8)
        shown = np.array(list(map(colours.value_of, palette.values())))
        table[list(map(int, palette))] = colours.channels(shown)
        picture.putpalette(table.tobytes())
    picture.save(path, save_all=bool(pages), append_images=pages)


def _narrowed(values: Rows) -> Rows:
    is_whole = np.all(values % 1 == 0) and values.min() >= 0 and values.max() < 2**16
    return values.astype(np.min_scalar_type(int(values.max())) if is_whole else np.float32)
