"""From the values that masks hold to class indices, decided once for all of them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from lightyear_jax.core.errors import InputError, warn
from lightyear_jax.data import pixels
from lightyear_jax.data.dataset import IGNORED, MAX_MASK_CLASSES, Rows
from lightyear_jax.data.masks import colours
from lightyear_jax.data.options import DataOptions

_RARE_SHARE = 0.01
_FEW_PIXELS = 10


class Mask(NamedTuple):
    """One mask, with a census taken before it is resized.

    Attributes:
      values: [k] distinct values, as `colours` writes them.
      counts: [k] how many pixels hold each.
      blocks: [k] how many 2×2 blocks each fills. Noise and blended edges fill hardly any.
      places: [height, width] indices into `values`.
    """

    name: str
    values: Rows
    counts: Rows
    blocks: Rows
    places: Rows

    @classmethod
    def of(cls, name: str, mask: Rows, size: tuple[int, ...] | None = None) -> "Mask":
        if mask.dtype.kind == "f":  # a NIfTI file's slope leaves 1 as 1.000015
            whole = np.rint(mask) + 0  # the sum turns -0 into 0
            mask = np.where(np.abs(mask - whole) < 1e-3, whole, mask)
        values, counts = np.unique(mask, return_counts=True)
        places = np.searchsorted(values, mask).astype(np.min_scalar_type(len(values)))
        corner = places[..., 1:, 1:]
        solid = (corner == places[..., 1:, :-1]) & (corner == places[..., :-1, 1:])
        solid &= corner == places[..., :-1, :-1]
        blocks = np.bincount(corner[solid], minlength=len(values))
        places = pixels.resize_mask(places, size) if size else places
        return cls(name, values.astype(float), counts, blocks, places)


def encode(
    masks: Sequence[Mask],
    options: DataOptions,
    origin: str,
    size: tuple[int, ...] | None = None,
    named: Mapping[str, str] | None = None,
) -> tuple[Rows, tuple[str, ...]]:
    """[masks, *size] class indices, and the classes' names, which the source may have `named`."""
    values = colours.in_order(np.concatenate([mask.values for mask in masks]))
    named = named or {}
    void = [float(value) for value, name in named.items() if name == "ignore"]
    ignored = colours.parse(options.ignore or void, "data.ignore")
    if options.mask_threshold is not None:
        codes = _thresholded(values, ignored, options.mask_threshold, origin)
        names: tuple[str, ...] = ("background", "foreground")
    else:
        if options.classes:
            classes = colours.parse(options.classes, "data.classes")
            classes = classes[~np.isin(classes, ignored)]
        elif named:
            classes = np.setdiff1d(list(map(float, named)), ignored)
            if len(others := np.setdiff1d(values, [*classes, *ignored])):
                raise InputError(
                    f"The masks of {origin} hold {_some(others)}, which its dataset.json does not "
                    "list. Add it there, or set data.classes or data.mask_threshold."
                )
        else:
            classes = _found(masks, values[~np.isin(values, ignored)], origin)
        codes, names = _nearest(values, classes, ignored, origin), tuple(map(colours.name, classes))
    if IGNORED not in codes and options.ignore:
        warn(f"No mask of {origin} holds a value of data.ignore, but {_some(values)}.")
    order = np.argsort(values)
    tables = (codes[order[np.searchsorted(values, m.values, sorter=order)]] for m in masks)
    each = (table[mask.places] for table, mask in zip(tables, masks, strict=True))
    return np.stack([pixels.framed(one, size or one.shape, IGNORED) for one in each]), names


def _thresholded(values: Rows, ignored: Rows, threshold: float, origin: str) -> Rows:
    above = colours.channels(values).max(1) > threshold
    codes = np.where(np.isin(values, ignored), IGNORED, above).astype(np.uint8)
    if not (0 in codes and 1 in codes):
        raise InputError(
            f"data.mask_threshold = {threshold:g} leaves the masks of {origin} with one class, as "
            f"they hold {_some(values)}. Give a threshold between their values, or unset it."
        )
    return codes


def _found(masks: Sequence[Mask], values: Rows, origin: str) -> Rows:
    """`values`, if each is plainly a class."""
    if np.any(values != np.round(values)):
        raise InputError(
            f"The masks of {origin} hold fractions ({_some(values)}), which are not classes. "
            "Set data.mask_threshold, or list the true values as data.classes."
        )
    if np.any(values < 0):
        raise InputError(
            f"The masks of {origin} hold negative values. To leave those pixels out, set "
            f"data.ignore = {colours.as_toml(values[values < 0][:5])}; or list data.classes."
        )
    if len(values) > 2:
        _refuse_rare(masks, values, origin)
        _refuse_two_whites(masks, values)
    return values


def _refuse_rare(masks: Sequence[Mask], values: Rows, origin: str) -> None:
    counts: Counter[float] = Counter()
    blocks: Counter[float] = Counter()
    regions: set[float] = set()
    for mask in masks:
        counts.update(dict(zip(mask.values.tolist(), mask.counts.tolist(), strict=True)))
        blocks.update(dict(zip(mask.values.tolist(), mask.blocks.tolist(), strict=True)))
        regions.update(mask.values[(mask.counts >= _FEW_PIXELS) & (mask.blocks > 0)].tolist())
    least = _RARE_SHARE * counts.total()
    rare = np.array([value for value in values if value not in regions and counts[value] < least])
    if not len(rare):
        return
    files = [mask.name for mask in masks if np.isin(mask.values, rare).any()]
    likely = np.array([v for v in values if v in regions and 3 * blocks[v] > counts[v]][:20])
    example = f", perhaps {colours.as_toml(likely)}" if len(likely) > 1 else ""
    raise InputError(
        f"The masks of {origin} hold rare values, as stray pixels, blended edges or JPEG leave: "
        f"{_some(rare)}, in {', '.join(files[:3])}{_more(len(files) - 3)}. List the true classes "
        f"as data.classes{example}, and other values go to the nearest; or set data.mask_threshold."
    )


def _nearest(values: Rows, classes: Rows, ignored: Rows, origin: str) -> Rows:
    if not 0 < len(classes) <= MAX_MASK_CLASSES:
        raise InputError(
            f"The masks of {origin} have {len(classes)} classes, where 2 to {MAX_MASK_CLASSES} are "
            "needed. List the true ones as data.classes, or set data.mask_threshold."
        )
    points, codes = colours.channels(values), np.zeros(len(values), np.uint8)
    best = np.full(len(values), np.inf)
    targets = [*enumerate(classes), *((IGNORED, value) for value in ignored)]
    for code, target in targets:
        distance = np.square(points - colours.channels(np.array([target]))).sum(1)
        codes[distance < best], best = code, np.minimum(best, distance)
    if len(empty := np.delete(classes, codes[codes != IGNORED])):
        message = f"No pixel of {origin} is nearest to {_some(empty)} of data.classes."
        if len(classes) - len(empty) < 2:
            raise InputError(f"{message} Choose among the masks' values: {_some(values)}.")
        warn(message)
    return codes


def _refuse_two_whites(masks: Sequence[Mask], values: Rows) -> None:
    kinds = {tuple(mask.values[mask.values != 0][:2]): mask.name for mask in masks}
    if kinds.keys() - {()} == {(1,), (255,)} and {1, 255} <= set(values):
        raise InputError(
            f"{kinds[1,]} marks its foreground with 1 and {kinds[255,]} with 255. If they are "
            "one class, set data.mask_threshold = 0; if two, data.classes = [0, 1, 255]."
        )


def _some(values: Rows) -> str:
    return ", ".join(map(colours.name, values[:8])) + _more(len(values) - 8)


def _more(count: int) -> str:
    return f" and {count:,} more" if count > 0 else ""
