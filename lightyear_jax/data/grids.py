"""The one grid of a federation's images: its sides, its channels and its voxels' spacing."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lightyear_jax.core.errors import InputError, warn
from lightyear_jax.data import pixels
from lightyear_jax.data.dataset import Rows
from lightyear_jax.data.formats.header import Header
from lightyear_jax.data.formats.media import Media
from lightyear_jax.data.options import DataOptions
from lightyear_jax.data.pixels import written


def resampled(
    image: Media,
    shape: tuple[int, ...],
    coding: Mapping[str, Any],
    dtype: np.dtype[Any],
    factor: float = 1,
) -> Rows:
    """In the window, and at the spacing, of `coding`. Without a spacing it has `shape`."""
    values = image.read(coding.get("window") or "none")
    size = size_at(image.header, coding.get("spacing"))
    return pixels.conform(values, (*(size or shape[:-1]), shape[-1]), dtype, factor)


def size_at(header: Header, spacing: Sequence[float] | Rows | None) -> tuple[int, ...] | None:
    """A volume's sides in voxels of this spacing."""
    if header.extent is None or spacing is None:
        return None
    return tuple(np.maximum(np.rint(header.extent / spacing), 1).astype(int).tolist())


def common(
    images: Sequence[Media], headers: Sequence[Header], options: DataOptions
) -> tuple[tuple[int, ...], dict[str, Any]]:
    """The one shape; and the names of the channels and the voxels' spacing, if there are such."""

    def form(row: int) -> object:
        size, channels = headers[row].size, headers[row].channels
        return len(size), 1 if channels == 3 and len(images[row].parts) == 1 else channels

    for row, (image, header) in enumerate(zip(images, headers, strict=True)):
        if form(row) != form(0) or image.channels != images[0].channels:
            raise InputError(
                f"{image} is {written(*header.size, header.channels)} and {images[0]} is "
                f"{written(*headers[0].size, headers[0].channels)}, with the channels "
                f"{image.channels} and {images[0].channels}. Give images or volumes, all with "
                "the same channels."
            )
    channels = max(header.channels for header in headers)
    if options.channels and channels not in (1, 3):
        raise InputError(f"Scans of {channels} channels have no RGB. Unset data.channels.")
    coding: dict[str, Any] = {"channels": list(images[0].channels)} if images[0].channels else {}
    sides, sizes = options.sides(len(headers[0].size)), Counter(header.size for header in headers)
    extents = np.array([header.extent for header in headers if header.extent is not None])
    if len(extents) == len(headers) and options.spacing != "none":
        spacing = np.median(extents / [header.size for header in headers], 0)
        spacing = extents.max(0) / sides if sides else spacing
        spacing = np.broadcast_to(options.spacing or spacing, 3)
        sides = sides or tuple(np.max([size_at(header, spacing) or () for header in headers], 0))
        coding["spacing"] = spacing.tolist()
    elif options.spacing not in (None, "none"):
        raise InputError("data.spacing needs volumes that all state their own. Unset it.")
    elif sides is None:
        sides = max(sizes, key=lambda size: (sizes[size], size))
        if len(sizes) > 1:
            warn(
                f"The images come in {len(sizes)} sizes, so all are resized to the most common, "
                f"{written(*sides)}. Set data.size to choose."
            )
    return (*map(int, sides), options.channels or channels), coding
