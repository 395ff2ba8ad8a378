"""Classes by the names that users give them."""

import dataclasses
import difflib
import itertools
import re
import textwrap
from collections.abc import Sequence

import numpy as np

from lightyear_jax.core.errors import InputError, suggest
from lightyear_jax.data.dataset import Dataset, Rows, encode
from lightyear_jax.data.masks import colours
from lightyear_jax.data.table import Table, as_numbers


def class_named(name: str, dataset: Dataset) -> str | None:
    """The class that `name` spells in any case. A mask's colour may be the number 0xRRGGBB."""
    spellings = [name, *(own for own in dataset.classes if own.casefold() == name.casefold())]
    if dataset.segmentation and name.isdecimal() and int(name) < 2**24:
        spellings += map(colours.name, colours.parse([f"#{int(name):06x}"], "data.label_map"))
    if name in (values := dataset.coding.get("mask_values", ())) and dataset.segmentation:
        spellings.append(dataset.classes[values.index(name)])
    return next((one for one in spellings if one in dataset.classes), None)


def place_of(label: int | str, dataset: Dataset, key: str) -> int:
    """The logit of the class `label`. A number may also count the classes from 0, if none of them
    is labelled with another's count.
    """
    if (name := class_named(encode([label])[1][0], dataset)) is not None:
        return dataset.classes.index(name)
    counts = list(map(str, range(len(dataset.classes))))
    places = dict(zip(dataset.classes, counts, strict=True))
    if str(label) in counts and all(places.get(count, count) == count for count in counts):
        return int(label)
    raise InputError(f"{key} = {label!r} is no class. Give one of {listed(dataset)}.")


def as_typed(label: str) -> int | str:
    """As a config would have it."""
    return int(label) if label.isdecimal() else label


def listed(dataset: Dataset) -> str:
    return textwrap.shorten(", ".join(dataset.classes), 200, placeholder=" and so on")


def in_order(dataset: Dataset, order: Sequence[float | str]) -> Dataset:
    """`dataset`, with exactly the classes, labels or regression targets of `order`."""
    are_names = all(isinstance(name, str) and not name.isdecimal() for name in order)
    if are_names and not dataset.task.picks_one_class and dataset.classes == numbered(len(order)):
        return dataclasses.replace(dataset, classes=_distinct(order))  # an array's columns
    codes, names = encode([*map(str, order), *dataset.classes])
    wanted, own = codes[: len(order)].tolist(), codes[len(order) :].tolist()
    _distinct(wanted)
    if not dataset.task.picks_one_class:
        if lacking := [names[code] for code in wanted if code not in own]:
            remedy = suggest(lacking[0], dataset.classes)
            raise InputError(f"data.classes lists {lacking[0]}, which the data lacks. {remedy}")
        y = dataset.y[:, list(map(own.index, wanted))]
        return dataclasses.replace(dataset, y=y, classes=tuple(names[code] for code in wanted))
    places = {code: place for place, code in enumerate(wanted)}
    y = np.array([places.get(code, -1) for code in own], np.int32)[dataset.y]
    if y.min() < 0:
        label = dataset.classes[dataset.y[y.argmin()]]
        raise InputError(f"data.classes lacks the label {label}. Add it, or remove its images.")
    return dataclasses.replace(dataset, y=y, classes=tuple(names[code] for code in wanted))


def refuse_slips(
    table: Table, codes: Rows, names: Sequence[str], otherwise: str, most: float = np.inf
) -> None:
    """A rare name that is nearly a common one, or that breaks a run of numbers, may be a slip."""
    counts, numbers = np.bincount(codes, minlength=len(names)), as_numbers(names)
    for code, name in enumerate(map(str.casefold, names) if len(names) <= 200 else ()):
        common = [one.casefold() for one in itertools.compress(names, counts >= 20 * counts[code])]
        close = difflib.get_close_matches(name, common, cutoff=0.75)
        close += set(common) & set(re.findall(r"\w+", name))
        close = [one for one in close if re.findall(r"[\d+-]", one) == re.findall(r"[\d+-]", name)]
        others = np.sort(np.delete(numbers, code))
        if len(common) == len(others) > 1 and np.all(np.diff(others) == 1):
            close = [] if np.abs(others - numbers[code]).min() <= 1 else [" or ".join(common)]
        elif np.isfinite(numbers[code]):
            continue
        if close and counts[code] <= most:
            raise InputError(
                f"{table.place(int(np.argmax(codes == code)))}: {names[code]!r} may be a slip for "
                f"{close[0]}. Mend it; or {otherwise}."
            )


def numbered(count: int) -> tuple[str, ...]:
    """The names of an array's columns of labels."""
    return ("target",) if count == 1 else tuple(map(str, range(count)))


def _distinct(order: Sequence[float | str]) -> tuple[str, ...]:
    if len(set(order)) < len(order):
        raise InputError("data.classes lists a value twice. List each once.")
    return tuple(map(str, order))
