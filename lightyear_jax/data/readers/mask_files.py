"""What a mask's file means, whether it is 1-bit, grey, a palette, RGB or alpha alone."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from lightyear_jax.data.dataset import Rows
from lightyear_jax.data.options import DataOptions
from lightyear_jax.data.readers import colours
from lightyear_jax.data.readers.masks import Mask
from lightyear_jax.data.readers.targets import Targets


class MaskFile(NamedTuple):
    """A mask as its file alone tells it.

    Attributes:
      palette: [k] colours, if the mask's values are indices.
      alpha: the lowest opacity, if the file has that channel and nothing but black is drawn.
    """

    mask: Mask
    palette: Rows | None = None
    alpha: int | None = None

    @classmethod
    def of(cls, name: str, image: Image.Image, stored: Rows, size: tuple[int, ...]) -> "MaskFile":
        """`stored` has the numbers of `image`, as [height, width, channels]."""
        if image.mode in ("1", "P"):
            mask = Mask.of(
                name, np.asarray(image, np.uint8).clip(0, 255 if image.mode == "P" else 1), size
            )
            return cls(mask, _palette(image, mask.values.astype(np.uint8)))
        is_deep = stored.dtype != np.uint8
        if stored.shape[2] == 1 or (is_deep and np.all(stored[..., :3] == stored[..., :1])):
            return cls(Mask.of(name, stored[..., 0], size))
        rgba = np.asarray(image.convert("RGBA"))
        is_black = image.has_transparency_data and not rgba[rgba[..., 3] > 0, :3].any()
        alpha = int(rgba[..., 3].min()) if is_black else None
        return cls(Mask.of(name, _painted(rgba), size), alpha=alpha)


def settle(files: Sequence[MaskFile], options: DataOptions) -> list[Mask]:
    """The masks, with values that mean the same in every file."""
    if any(0 < file.mask.values.max() <= 255 for file in files):
        files = [file._replace(mask=_in_bytes(file.mask)) for file in files]
    by_index = _keeps_indices(files, options)
    masks = [
        file.mask if by_index or file.palette is None else file.mask._replace(values=file.palette)
        for file in files
    ]
    opacities = [file.alpha for file in files]
    if None not in opacities and any(mask.values.any() for mask in masks):
        # Among masks that are drawn in black on nothing, an opaque one is full, not empty.
        return [
            mask._replace(values=mask.values + 255) if alpha == 255 else mask
            for mask, alpha in zip(masks, opacities, strict=True)
        ]
    return masks


def appearance(
    files: Sequence[MaskFile], masks: Sequence[Mask], labels: Targets, options: DataOptions
) -> dict[str, Any]:
    """What drawing a mask like these needs, beside the classes' names."""
    found: dict[str, Any] = {}
    if options.mask_threshold is not None:
        counts = [Counter[float](), Counter[float]()]
        for mask, codes in zip(masks[:100], labels[0], strict=False):
            for code, count in enumerate(counts):
                values, times = np.unique(
                    mask.values[mask.places[codes == code]], return_counts=True
                )
                count.update(dict(zip(values.tolist(), times.tolist(), strict=True)))
        commonest = (
            max(count, key=count.__getitem__, default=255 * bool(code))
            for code, count in enumerate(counts)
        )
        found["mask_values"] = list(map(colours.name, commonest))
    if _keeps_indices(files, options):
        found["palette"] = {
            colours.name(index): colours.name(colour)
            for file in files
            if file.palette is not None
            for index, colour in zip(file.mask.values, file.palette, strict=True)
        }
    return found


def _painted(rgba: Rows) -> Rows:
    """Transparent pixels are 0. If all others are black or all are white, opacity is the value."""
    values, alpha = colours.of_rgb(rgba[..., :3]), rgba[..., 3]
    visible = values[alpha > 0]
    if alpha.min() == 255 or (not len(visible) and np.ptp(values)):  # the channel is unused
        return values
    if np.all(visible == 0) or np.all(visible == 255):
        return alpha
    return np.where(alpha > 0, values, 0)


def _palette(image: Image.Image, indices: Rows) -> Rows:
    if image.mode == "1":
        return 255.0 * indices
    swatch = image.crop((0, 0, len(indices), 1))  # which keeps the palette and its transparency
    swatch.putdata(indices.tolist())
    return _painted(np.asarray(swatch.convert("RGBA"))).ravel().astype(float)


def _keeps_indices(files: Sequence[MaskFile], options: DataOptions) -> bool:
    """Whether an index has one colour in all files, and indices fit the rest as well as colours."""
    pairs = {
        pair
        for file in files
        if file.palette is not None
        for pair in zip(file.mask.values.tolist(), file.palette.tolist(), strict=True)
    }
    colour_of = dict(pairs)
    if not pairs or len(colour_of) < len(pairs):
        return False
    shown = set(colour_of.values())
    if 0 in shown and colour_of[min(colour_of)]:  # black is the background
        return False
    if (options.mask_threshold or 0) >= 1 and len(shown) > 1:  # it is a brightness
        return False
    others = {value for file in files if file.palette is None for value in file.mask.values}
    others.update(colours.parse(options.classes, "data.classes"))
    others.update(colours.parse(options.ignore, "data.ignore"))
    return len(others & colour_of.keys()) >= len(others & shown)


def _in_bytes(mask: Mask) -> Mask:
    """A 16-bit mask's greys, such as white at 65,535, as an 8-bit file has them."""
    is_scaled = mask.values.max() < 2**16 and not np.any(mask.values % 257)
    return mask._replace(values=mask.values / 257) if is_scaled else mask
