"""The value of white: declared by a file or a type, or else found once, from all of the data."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from lightyear_jax.core.errors import InputError
from lightyear_jax.data.dataset import Dataset, Rows
from lightyear_jax.data.formats.media import Media
from lightyear_jax.data.options import DataOptions

FLOATS = "floats"
"""The kind of values that declare no white. Any other kind is called by its white."""


def kind_of(white: int | None) -> str:
    return str(white or FLOATS)


def of_type(dtype: np.dtype[np.generic], bits: int | None) -> int | None:
    return {"uint8": 255, "uint16": 2 ** (bits or 16) - 1}.get(dtype.name)


def of_floats(low: float, peak: float) -> int | None:
    """White in floats of this range, if it is 0–1, 0–255 or 0–65,535."""
    for white, least in ((1, 0), (255, 16), (65535, 2**14)):
        if low >= -white / 16 and least <= peak <= 1.25 * white:  # resampling overshoots
            return white
    return None


def is_filled(white: int, peak: float) -> bool:
    """Deep pixels often use only 10 to 14 of their bits, and do not say so."""
    return white <= 255 or peak > white / 4


def settle(
    kinds: Rows, x: Rows, options: DataOptions, name: Callable[[int], object]
) -> dict[str, int | None]:
    """White in each of the [rows] `kinds` of values in `x`, or None if they do not show it."""
    whites: dict[str, int | None] = {}
    lows, peaks = _ranges(x)
    for kind in sorted(set(kinds.tolist()), reverse=True):
        rows = np.flatnonzero(kinds == kind)
        low, peak = lows[rows].min(), peaks[rows].max()
        if kind == FLOATS:
            whites[kind] = of_floats(low, peak)
        elif options.bits and peak > int(kind) > 255:
            raise InputError(
                f"{name(rows[peaks[rows].argmax()])} reaches {peak:g}, more than data.bits = "
                f"{options.bits} can hold. Raise it, or save all images on one scale."
            )
        else:
            whites[kind] = int(kind) if options.bits or is_filled(int(kind), peak) else None
    return whites


def match(
    x: Rows, kinds: Rows, images: Sequence[Media], options: DataOptions
) -> tuple[int | None, dict[str, float]]:
    """Give white one value in `x`. Return it, and the factor that each of the `kinds` took."""
    are_units = all(image.header.is_scan for image in images) and "1" not in kinds
    declared = {kind: int(kind) for kind in set(kinds.tolist()) - {FLOATS}}
    whites = settle(kinds, x, options, images.__getitem__)
    unknown = [kind for kind, white in whites.items() if white is None]
    if are_units and (unknown or FLOATS in whites or options.window == "none"):
        return None, dict.fromkeys(whites, 1.0)
    if unknown and len(whites) > 1:
        rows = kinds == unknown[0]
        raise InputError(
            f"Images such as {images[rows.argmax()]} hold {x[rows].min():g} to {x[rows].max():g}, "
            f"so they have no white to match with {images[rows.argmin()]}'s. Set data.bits if they "
            "use only 10 to 14 bits, set data.window for scans, or save all images on one scale."
        )
    if unknown:
        return None, {unknown[0]: 1.0}
    common = 1 if "1" in whites else whites.get(FLOATS) or max(declared.values())
    factors = {kind: common / (white or 1) for kind, white in whites.items()}
    for row, kind in zip(x, kinds, strict=True) if x.dtype.kind == "f" and len(factors) > 1 else ():
        row *= np.float32(factors[kind])
    return common, factors


def check_alike(
    x: Rows, groups: Mapping[str, Rows], options: DataOptions, name: Callable[[int], object]
) -> None:
    """Refuse images of which some are nearly black beside the others, for their scale alone."""
    if x.dtype == np.uint8 or options.window == "none" or options.bits:
        return
    peaks, are_images = _ranges(x)[1], x.shape[1:-1] != (1, 1)
    reach = {key: peaks[rows].max() for key, rows in groups.items() if are_images or "split" in key}
    has_gap = not np.any((peaks > 1.25) & (peaks < 16))
    if are_images and has_gap and (fractions := (peaks <= 1.25) & (peaks % 1 > 0)).any():
        reach[str(name(int(np.argmax(peaks * fractions))))] = np.max(peaks * fractions)
    brightest = max(reversed(reach), key=reach.__getitem__)  # a site tells more than a split
    for white in (1, 255, 4095) if are_images else (1,):
        dark = [group for group, peak in reach.items() if white / 2 < peak <= 1.25 * white]
        if dark and reach[brightest] > max(127, 8 * white):
            raise InputError(
                f"The values differ in scale, or in their bits: {dark[0]} reaches "
                f"{reach[dark[0]]:g}, and {brightest} {reach[brightest]:g}. Save them on one "
                "scale, or set data.window = none to take them as they are."
            )


def unit_of(dataset: Dataset) -> int:
    """What `data.mean` and `data.std` are shares of."""
    if dataset.white or dataset.inputs == "tokens" or "columns" in dataset.coding:
        return dataset.white or 1
    sample = dataset.x[:: -(-dataset.x.nbytes // 2**26)]
    return of_type(sample.dtype, None) or of_floats(sample.min(), sample.max()) or 1


def _ranges(x: Rows) -> tuple[Rows, Rows]:
    flat = x.reshape(len(x), -1)
    return flat.min(1).astype(float), flat.max(1).astype(float)
