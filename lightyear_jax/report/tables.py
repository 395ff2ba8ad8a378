"""Laying groups out as tables: a mean, a spread and a count of seeds in each cell."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from lightyear_jax.core.errors import InputError, suggest
from lightyear_jax.report.results import Group, text

PROBLEMS = ("diverged", "refused", "failed", "missing")


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    label_columns: int


@dataclass(frozen=True)
class Layout:
    """Which labels name the rows, and which the columns. Together they tell every group apart."""

    rows: list[str]
    columns: list[str]

    @classmethod
    def of(cls, groups: list[Group], rows: Sequence[str], columns: Sequence[str]) -> "Layout":
        keys = list(groups[0].labels)
        for key in (*rows, *columns):
            if key not in keys:
                raise InputError(f"The sweep does not vary {key}. {suggest(key, keys)}")
        if both := set(rows) & set(columns):
            raise InputError(f"{min(both)} is in both --rows and --columns. Keep it in one.")
        rest = [key for key in keys if key not in (*rows, *columns)]
        if columns:
            return cls([*rows, *rest], list(columns))
        rows = rows or [key for key in keys if key in ("variant", "method.name")]
        return cls(list(rows), [key for key in rest if key not in rows])

    def row_of(self, group: Group) -> tuple[str, ...]:
        return tuple(group.names[key] for key in self.rows)

    def column_of(self, group: Group) -> str:
        return ", ".join(group.names[key] for key in self.columns)

    def table(self, title: str, groups: list[Group], cell: Callable[[Group], str]) -> Table:
        cells = {(self.row_of(group), self.column_of(group)): cell(group) for group in groups}
        rows, columns = (list(dict.fromkeys(side)) for side in zip(*cells, strict=True))
        levels = [list(dict.fromkeys(level)) for level in zip(*rows, strict=True)]
        rows.sort(key=lambda row: list(map(list.index, levels, row)))
        by = f" Columns: {', '.join(self.columns)}." if self.columns else ""
        body = [[*row, *(cells.get((row, column), "") for column in columns)] for row in rows]
        return Table(
            title + by, [*self.rows, *(c or "result" for c in columns)], body, len(self.rows)
        )


def values(group: Group, metric: str, best: bool) -> list[float]:
    return list(group.by_seed(metric, best).values())


def spread(numbers: list[float]) -> float | None:
    return statistics.stdev(numbers) if len(numbers) > 1 else None


def writer(is_fraction: bool) -> Callable[[float], str]:
    return (lambda number: f"{100 * number:.1f}") if is_fraction else "{:.4g}".format


def mean_and_spread(numbers: list[float], show: Callable[[float], str]) -> str:
    deviation = spread(numbers)
    return show(statistics.fmean(numbers)) + ("" if deviation is None else f" ± {show(deviation)}")


def score_cell(group: Group, metric: str, best: bool) -> str:
    numbers, left_out = values(group, metric, best), group.left_out(metric, best)
    figure = mean_and_spread(numbers, writer(group.is_fraction(metric))) if numbers else ""
    lacking = {"without a score": len(group.done) - len(numbers)}
    return with_notes(group, figure, numbers, lacking, left_out)


def unscored(clients: int) -> str:
    return f"{clients:,} client{'s' * (clients > 1)} unscored"


def tuned_cell(group: Group) -> str:
    return ", ".join(f"{key} = {text(value)}" for key, value in group.tuned.items()) or "–"


def with_notes(
    group: Group, figure: str, numbers: list[float], lacking: dict[str, int], left_out: int = 0
) -> str:
    """A cell: the `figure`, how many seeds it is of, and what is amiss with the group's runs."""
    counts = {status: group.statuses[status] for status in PROBLEMS}
    counts |= lacking | {"tuning runs missing": group.untried}
    notes = ", ".join(f"{count} {what}" for what, count in counts.items() if count)
    if not numbers:
        return notes
    clients = "up to " * (len(group.done) > 1) + unscored(left_out) if left_out else ""
    facts = filter(None, [str(len(numbers)), notes, clients])
    return f"{figure} ({'; '.join(facts)})"
