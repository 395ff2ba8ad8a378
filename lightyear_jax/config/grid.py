"""A sweep file, expanded into the runs that it asks for."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightyear_jax.config import dotted, parsing
from lightyear_jax.config.dotted import DottedKeys
from lightyear_jax.config.resolved import Config
from lightyear_jax.core.errors import InputError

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


def expand(source: dotted.Source, overrides: DottedKeys) -> list[Cell]:
    """Every run, validated. Precedence: base, variant, grid, command line."""
    tables, folder = dotted.read(source)
    grid = _axes("grid", tables.pop("grid", {}))
    tune = _axes("tune", tables.pop("tune", {}))
    variants = tables.pop("variants", None) or {"": {}}
    if not isinstance(variants, Mapping) or not all(
        isinstance(v, Mapping) for v in variants.values()
    ):
        raise InputError(
            "Each variant must be a table. Write [variants.LABEL], with its keys below."
        )
    regridded = {k.removeprefix("grid."): v for k, v in overrides.items() if k.startswith("grid.")}
    fixed = dotted.anchored(
        {k: v for k, v in overrides.items() if not k.startswith("grid.")}, Path.cwd()
    )
    grid = {
        key: values for key, values in (grid | _axes("grid", regridded)).items() if key not in fixed
    }

    plans = []
    for label, variant in variants.items():
        own = dotted.flatten({key: value for key, value in variant.items() if key != "tune"})
        inherited = {key: values for key, values in tune.items() if key not in own}
        tuned = _axes("tune", variant["tune"]) if "tune" in variant else inherited
        for key in tuned.keys() & {*grid, "seed"}:
            raise InputError(
                f"{key} cannot be tuned, as it is the seed or in the grid. Keep it in one."
            )
        plans.append(
            (label, own, {key: values for key, values in tuned.items() if key not in fixed})
        )
    total = sum(math.prod(map(len, (grid | tuned).values())) for _, _, tuned in plans)
    if total > MAX_RUNS:
        raise InputError(f"The sweep has {total:,} runs, over the limit of {MAX_RUNS:,}. Split it.")

    base = dotted.flatten(tables)
    cells = []
    for label, own, tuned in plans:
        for point, candidate in itertools.product(_points(grid), _points(tuned)):
            try:
                config = parsing.parse(
                    dotted.anchored(base | own | dotted.flatten(point | candidate), folder) | fixed
                )
                if candidate and not config.data.split[1]:
                    raise InputError("Tuning needs validation data. Give data.split a share of it.")
            except InputError as error:
                raise InputError(f"In variant {label}: {error}" if label else str(error)) from error
            cells.append(
                Cell(label, {k: v for k, v in point.items() if k != "seed"}, candidate, config)
            )
    return cells


def _axes(name: str, table: Any) -> Axes:
    if not isinstance(table, Mapping):
        raise InputError(f"{name} must be a table. Write [{name}], with a list for each key.")
    axes = dotted.flatten(table)
    for key, values in axes.items():
        if not isinstance(values, list) or not values:
            raise InputError(f"{name}: {key} = {values!r} is not valid. Give a list of values.")
        if len(set(map(repr, values))) < len(values):
            raise InputError(f"{name}: {key} repeats a value, which would count twice. Remove it.")
    return axes


def _points(axes: Axes) -> Iterator[DottedKeys]:
    return (dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values()))
