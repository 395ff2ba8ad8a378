"""A sweep file, expanded into the runs that it asks for."""

import itertools
import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lightyear_jax.config import dotted, parsing
from lightyear_jax.config.dotted import DottedKeys
from lightyear_jax.config.resolved import Config
from lightyear_jax.core.errors import InputError
from lightyear_jax.host.plugins import FROM_PYTHON

MAX_RUNS = 100_000
SWEEP_TABLES = ("grid", "variants", "tune")
Axes = dict[str, list[Any]]


@dataclass(frozen=True)
class Cell:
    """One run of a sweep.

    Attributes:
      variant: its variant's label, or "" in a sweep without variants.
      point: its value of each grid key but the seed, as the file has it.
      candidate: its value of each tuned key.
    """

    variant: str
    point: DottedKeys
    candidate: DottedKeys
    config: Config

    def __str__(self) -> str:
        values = {**self.point, **self.candidate, "seed": self.config.run.seed}
        return " ".join(
            [self.variant, *(f"{key}={value}" for key, value in values.items())]
        ).strip()


def is_sweep(source: dotted.Source | None) -> bool:
    return not dotted.read(source)[0].keys().isdisjoint(SWEEP_TABLES)


@dataclass(frozen=True)
class Plan:
    """A sweep's tables. Precedence: base, variant, grid, overrides.

    Attributes:
      variants: by their labels, each one's own keys and those that it tunes.
      fixed: the overrides.
      folder: where the relative paths of all but those start.
      objects: from Python, in place of the config's choices.
    """

    base: DottedKeys
    grid: Axes
    variants: dict[str, tuple[DottedKeys, Axes]]
    fixed: DottedKeys
    folder: Path
    objects: dict[str, Any]

    @classmethod
    def of(cls, source: dotted.Source, overrides: Mapping[str, Any], **objects: Any) -> "Plan":
        tables, folder = dotted.read(source)
        if not isinstance(overrides, Mapping):
            raise InputError('The overrides must be a mapping, such as {"train.lr": 0.01}.')
        grid = _axes("grid", tables.pop("grid", {}))
        tune = _axes("tune", tables.pop("tune", {}))
        variants = tables.pop("variants", None) or {"": {}}
        if not isinstance(variants, Mapping) or not all(
            isinstance(v, Mapping) for v in variants.values()
        ):
            raise InputError(
                "Each variant must be a table. Write [variants.LABEL], with its keys below."
            )
        base, fixed = dotted.flatten(tables), dotted.flatten(overrides)
        for keys in (base, fixed):
            named = [key for key in keys if key.startswith("grid.")]
            grid |= _axes("grid", {key.removeprefix("grid."): keys.pop(key) for key in named})
        grid = {key: values for key, values in grid.items() if key not in fixed}
        plans = {}
        for label, variant in variants.items():
            own = dotted.flatten({key: value for key, value in variant.items() if key != "tune"})
            inherited = {key: values for key, values in tune.items() if key not in own}
            tuned = _axes("tune", variant["tune"]) if "tune" in variant else inherited
            for key in tuned.keys() & {*grid, "seed"}:
                raise InputError(
                    f"{key} cannot be tuned, as it is the seed or in the grid. Keep it in one."
                )
            plans[str(label)] = own, {k: values for k, values in tuned.items() if k not in fixed}
        passed = {name: one for name, one in objects.items() if one is not None}
        plan = cls(base, grid, plans, dotted.anchored(fixed, Path.cwd()), folder, passed)
        plan._check()
        return plan

    def cells(self) -> list[Cell]:
        """Every run, validated."""
        cells = []
        for label, (own, tuned) in self.variants.items():
            for point, candidate in itertools.product(_points(self.grid), _points(tuned)):
                settings = self.base | own | dotted.flatten(point | candidate)
                settings = dotted.anchored(settings, self.folder) | self.fixed
                try:
                    config = parsing.parse(settings, **self.objects)
                    if candidate and not config.data.split[1]:
                        raise InputError(
                            "Tuning needs validation data. Give data.split a share of it."
                        )
                except InputError as error:
                    message = f"In variant {label}: {error}" if label else str(error)
                    raise InputError(message) from error
                labels = {key: value for key, value in point.items() if key != "seed"}
                cells.append(Cell(label, labels, candidate, config))
        return cells

    def tables(self) -> dict[str, Any]:
        """The same sweep as one file, which needs no overrides and may lie anywhere."""

        def settled(settings: DottedKeys) -> DottedKeys:
            free = {key: value for key, value in settings.items() if key not in self.fixed}
            return dotted.anchored(free, self.folder)

        def of_axis(key: str, value: Any) -> Any:
            flat = settled(dotted.flatten({key: value}))
            return flat.get(key, {name.removeprefix(f"{key}."): one for name, one in flat.items()})

        def of_axes(name: str, axes: Axes) -> dict[str, Any]:
            lists = {key: [of_axis(key, one) for one in values] for key, values in axes.items()}
            lists = {key: list({repr(v): v for v in own}.values()) for key, own in lists.items()}
            return {name: lists} if lists else {}

        found = _storable(settled(self.base) | self.fixed | self._passed)
        found = dotted.nest(found) | of_axes("grid", self.grid)
        variants = {
            label: _storable(settled(own)) | of_axes("tune", tuned)
            for label, (own, tuned) in self.variants.items()
        }
        return found | (variants[""] if list(variants) == [""] else {"variants": variants})

    @property
    def _passed(self) -> DottedKeys:
        """The key that each object stands in for."""
        keys = {"data": "data.source", "stages": "stages.0.name"}
        return {keys.get(name, f"{name}.name"): FROM_PYTHON for name in self.objects}

    def _check(self) -> None:
        plans = self.variants.values()
        total = sum(math.prod(map(len, (self.grid | tuned).values())) for _, tuned in plans)
        if total > MAX_RUNS:
            raise InputError(
                f"The sweep has {total:,} runs, over the limit of {MAX_RUNS:,}. Split it."
            )
        varied = {key for own, _ in plans for key in own}
        for axes in (self.grid, *(tuned for _, tuned in plans)):
            varied |= {
                k for key, own in axes.items() for v in own for k in dotted.flatten({key: v})
            }
        for name, key in zip(self.objects, self._passed, strict=True):
            if key in varied:
                raise InputError(
                    f"{name}= would replace {key} in every run, and the sweep varies that key. "
                    "Keep one of them."
                )


def _axes(name: str, table: Any) -> Axes:
    if not isinstance(table, Mapping):
        raise InputError(f"{name} must be a table. Write [{name}], with a list for each key.")
    axes = dotted.flatten(table)
    for key, values in axes.items():
        axes[key] = values = _plain(values)
        if not isinstance(values, list) or not values:
            raise InputError(f"{name}: {key} = {values!r} is not valid. Give a list of values.")
        if not _is_plain(values):
            raise InputError(
                f"{name}: {key} lists None or an object, which no file can. Give each a variant."
            )
        if len(set(map(repr, values))) < len(values):
            raise InputError(f"{name}: {key} repeats a value, which would count twice. Remove it.")
    return axes


def _plain(value: Any) -> Any:
    """Python's and NumPy's sequences, numbers and paths as a file would have them."""
    value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    if isinstance(value, Mapping):
        return {str(key): _plain(one) for key, one in value.items()}
    if type(value) in (list, tuple, range):
        return list(map(_plain, value))
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict | list):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str | int | float)


def _storable(settings: DottedKeys) -> DottedKeys:
    given = {key: _plain(value) for key, value in settings.items() if value is not None}
    return {key: value if _is_plain(value) else FROM_PYTHON for key, value in given.items()}


def _points(axes: Axes) -> Iterator[DottedKeys]:
    return (dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values()))
