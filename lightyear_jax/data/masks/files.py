"""What a mask's file means, whether it is 1-bit, grey, a palette, RGB or alpha alone."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps

from lightyear_jax.core.errors import InputError, warn
from lightyear_jax.data import pixels
from lightyear_jax.data.dataset import Rows
from lightyear_jax.data.formats import media, pictures, volumes
from lightyear_jax.data.formats.media import Media
from lightyear_jax.data.masks import classes, colours
from lightyear_jax.data.masks.classes import Mask
from lightyear_jax.data.options import DataOptions
from lightyear_jax.data.pixels import written
from lightyear_jax.data.table import Table
from lightyear_jax.data.targets import Targets


class MaskFile(NamedTuple):
    """A mask as its file alone tells it.

    Attributes:
      palette: [k] colours, if the mask's values are indices.
      alpha: the lowest opacity, if the file has that channel and nothing but black is drawn.
      is_unturned: whether it lacks its image's EXIF rotation, and its size cannot tell.
    """

    mask: Mask
    palette: Rows | None = None
    alpha: int | None = None
    is_unturned: bool = False


def read(mask: Media, image: Media, size: tuple[int, ...]) -> MaskFile:
    """The mask as it lies on the upright `image`, resized to `size`."""
    own, wanted = mask.header, image.header
    if own.grid and wanted.grid:
        return MaskFile(Mask.of(str(mask), _registered(mask, image), size))
    if (mask.format == "nifti") != (image.format == "nifti"):
        raise InputError(
            f"{image} and {mask} must both state their place, as NIfTI does, or neither."
        )
    values, palette, alpha = _values(mask)
    lacks_turn = wanted.orientation != own.orientation == 1
    if lacks_turn and wanted.orientation > 4 and own.size == wanted.size[::-1] != wanted.size:
        values = pictures.turned(values, wanted.orientation)
    if values.shape != wanted.size:
        raise InputError(
            f"The mask {mask} is {written(*values.shape)}, but its image is "
            f"{written(*wanted.size)}. Give a mask of the image's size."
        )
    found = Mask.of(str(mask), values, size)
    is_unturned = lacks_turn and (wanted.orientation < 5 or wanted.size == wanted.size[::-1])
    shown = None if palette is None else _palette(palette, found.values.astype(np.uint8))
    return MaskFile(found, shown, alpha, is_unturned)


def encode(
    files: Sequence[MaskFile], size: tuple[int, ...], options: DataOptions, table: Table
) -> tuple[Targets, dict[str, Any]]:
    """The classes of all masks, and what drawing one like them needs."""
    if unturned := [file.mask.name for file in files if file.is_unturned]:
        warn(
            f"{len(unturned)} masks, such as {unturned[0]}, lack their image's EXIF rotation. "
            "They are taken as drawn on the upright image. If not, strip the images' EXIF."
        )
    masks, named = _settled(files, options), table.names.get("mask", {})
    y, values = classes.encode(masks, options, table.origin, size, named)
    appearance = _appearance(files, masks, y, options)
    names = tuple(named.get(value, value) for value in values)
    return (y, names), appearance | ({"mask_values": list(values)} if names != values else {})


def _registered(mask: Media, image: Media) -> Rows:
    values, own, onto = mask.read("none"), mask.header.grid, image.header.grid
    assert own
    assert onto
    if values.shape[-1] > 1:
        raise InputError(f"{mask} has several channels. Give a class a voxel.")
    if volumes.are_alike(own, onto):
        return values[..., 0]
    states_none = np.array_equal(np.abs(own.affine[:3, :3]), np.eye(3)[::-1]) and (
        np.abs(own.affine @ [*np.subtract(own.size, 1) * [0, 1, 1], 1])[:3].max() == 0
    )
    if (states_none and own.size == onto.size) or volumes.share_inside(
        values != 0, own, onto
    ) < 0.99:
        raise InputError(
            f"By their affines, the mask {mask} does not lie on {image}. If it was drawn voxel for "
            "voxel, save it with the image's affine."
        )
    return volumes.moved(values[..., 0], own, onto, order=0)


def _values(mask: Media) -> tuple[Rows, Image.Image | None, int | None]:
    """A number a pixel; the picture, if those are its indices; and `MaskFile.alpha`."""
    header = mask.header
    if header.dtype != "u1" or len(header.size) > 2:
        values = mask.read("none")
        if np.all(values == values[..., :1]):
            return values[..., 0], None, None
        return (
            colours.of_rgb(np.rint(values / (header.white or 255) * 255).astype("u1")),
            None,
            None,
        )
    with media.reading(mask.path), pictures.opened(mask.files[0]) as file:
        picture = ImageOps.exif_transpose(file)
    if picture.mode in ("1", "P"):
        return (
            np.asarray(picture, np.uint8).clip(0, 255 if picture.mode == "P" else 1),
            picture,
            None,
        )
    if picture.mode == "L":
        return np.asarray(picture), None, None
    rgba = np.asarray(picture.convert("RGBA"))
    is_black = picture.has_transparency_data and not rgba[rgba[..., 3] > 0, :3].any()
    return _painted(rgba), None, int(rgba[..., 3].min()) if is_black else None


def _settled(files: Sequence[MaskFile], options: DataOptions) -> list[Mask]:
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


def _appearance(
    files: Sequence[MaskFile], masks: Sequence[Mask], y: Rows, options: DataOptions
) -> dict[str, Any]:
    """What drawing a mask like these needs, beside the classes' names."""
    found: dict[str, Any] = {}
    if options.mask_threshold is not None:
        counts = [Counter[float](), Counter[float]()]
        for mask, codes in zip(masks[:100], y, strict=False):
            for code, count in enumerate(counts):
                values, times = np.unique(
                    mask.values[pixels.framed(mask.places, codes.shape, 0)[codes == code]],
                    return_counts=True,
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
