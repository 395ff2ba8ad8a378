"""Laying groups out as tables: a mean, a spread and a count of seeds in each cell."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, TypeVar

from lightyear_jax.core import scores
from lightyear_jax.core.errors import InputError, suggest
from lightyear_jax.reporting import significance
from lightyear_jax.reporting.phrases import noun, phrase
from lightyear_jax.reporting.results import Group

T = TypeVar("T")
PROBLEMS = ("diverged", "refused", "failed", "missing")
Merits = Callable[[Group], dict[int, float]]
"""A cell's number in each seed, signed so that more is better."""

_FEW_ROWS = 25


class Bold(str):
    """A cell that is among the best of its column."""


class Best(Bold):
    """The best of its column."""


class Column(NamedTuple):
    header: str
    cell: Callable[[Group], str]
    merits: Merits | None = None


@dataclass(frozen=True)
class Table:
    """Rows of text, whose first `label_columns` name them.

    Attributes:
      wraps: whether its last cells are prose, which may take several lines.
      bold: what its bold cells are, for the formats that show them.
    """

    title: str
    header: list[str]
    rows: list[list[str]]
    label_columns: int
    wraps: bool = False
    bold: str = ""

    @property
    def caption(self) -> str:
        return self.title + self.bold

    @property
    def is_short(self) -> bool:
        return len(self.rows) <= _FEW_ROWS

    def pieces(self, letters: int) -> Iterator["Table"]:
        """Its columns in turn, as many as fit in so many `letters`, each time with the labels."""
        lines, labels = [self.header, *self.rows], self.label_columns
        widths = [
            3 + max(*map(len, header.split() or [""]), *map(len, cells), 0)
            for header, *cells in zip(*lines, strict=True)
        ]
        room, start = letters - sum(widths[:labels]), labels
        for end in range(labels + 1, len(widths)) if not self.wraps else ():
            if sum(widths[start : end + 1]) > room:
                yield self._columns(start, end)
                start = end
        yield self._columns(start, len(widths))

    def _columns(self, start: int, end: int) -> "Table":
        labels = self.label_columns
        header, *rows = (line[:labels] + line[start:end] for line in (self.header, *self.rows))
        return replace(self, header=header, rows=rows)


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

    def table(
        self,
        title: str,
        groups: list[Group],
        cell: Callable[[Group], str],
        merits: Merits | None = None,
    ) -> Table:
        """One figure of each cell, in its row and its column."""
        texts = self._marked(groups, Column("", cell, merits))
        cells = {(self.row_of(group), self.column_of(group)): texts[group] for group in groups}
        rows, columns = (list(dict.fromkeys(side)) for side in zip(*cells, strict=True))
        levels = [list(dict.fromkeys(level)) for level in zip(*rows, strict=True)]
        rows.sort(key=lambda row: list(map(list.index, levels, row)))
        body = [[*row, *(cells.get((row, column), "") for column in columns)] for row in rows]
        title += f" Columns: {', '.join(map(noun, self.columns))}." if self.columns else ""
        header = [*map(noun, self.rows), *(column or "result" for column in columns)]
        return Table(title, header, body, len(self.rows), bold=bold_means(body, groups))

    def listing(
        self, title: str, groups: list[Group], columns: list[Column], wraps: bool = False
    ) -> Table:
        """Several figures of each cell, in a row of its own. Those of one column stand together."""
        order = list(dict.fromkeys(map(self.column_of, groups)))
        groups = sorted(groups, key=lambda group: order.index(self.column_of(group)))
        keys, texts = [*self.columns, *self.rows], [self._marked(groups, one) for one in columns]
        body = [[*(g.names[key] for key in keys), *(own[g] for own in texts)] for g in groups]
        within = f" at each {' and '.join(map(noun, self.columns))}" if self.columns else ""
        header = [*map(noun, keys), *(column.header for column in columns)]
        return Table(title, header, body, len(keys), wraps, bold_means(body, groups, within))

    def _marked(self, groups: list[Group], column: Column) -> dict[Group, str]:
        texts, rivals = {group: column.cell(group) for group in groups}, defaultdict(list)
        for group in groups:
            rivals[self.column_of(group)].append(group)
        for own in rivals.values() if column.merits else ():
            assert column.merits
            texts |= emphasised(texts, {group: column.merits(group) for group in own})
        return texts


def emphasised(texts: Mapping[T, str], merits: Mapping[T, significance.BySeed]) -> dict[T, Bold]:
    best = significance.best_of(merits)
    return {name: (Bold if place else Best)(texts[name]) for place, name in enumerate(best)}


def bold_means(body: list[list[str]], groups: list[Group], within: str = "") -> str:
    """The sentence that ends the caption of a table with bold cells."""
    if not any(isinstance(cell, Bold) for row in body for cell in row):
        return ""
    if all(len(group.done) < 2 for group in groups):
        return f" Bold is the best of a column{within}; one seed cannot tell if its lead is real."
    return (
        f" Bold are the best of a column{within}, in italics, and any that a paired t-test over "
        f"the seeds cannot tell from it (p ≥ {significance.LEVEL})."
    )


def values(group: Group, metric: str, best: bool) -> list[float]:
    return list(group.by_seed(metric, best).values())


def spread(numbers: list[float]) -> float | None:
    return statistics.stdev(numbers) if len(numbers) > 1 else None


def writer(is_fraction: bool) -> Callable[[float], str]:
    return partial(scores.written, is_fraction=is_fraction)


def mean_and_spread(numbers: list[float], show: Callable[[float], str]) -> str:
    deviation = spread(numbers)
    return show(statistics.fmean(numbers)) + ("" if deviation is None else f" ± {show(deviation)}")


def counted_mean(numbers: list[float], is_fraction: bool) -> str:
    return f"{mean_and_spread(numbers, writer(is_fraction))} ({len(numbers)})" if numbers else "–"


def column_by_seed(header: str, by_seed: Callable[[Group], dict[int, float]], key: str) -> Column:
    """Of numbers that are no key of the metrics, but are written and ranked as `key` is."""
    return Column(
        header,
        lambda group: counted_mean(list(by_seed(group).values()), group.is_fraction(key)),
        lambda group: group.merits(by_seed(group), key),
    )


def figure_cell(group: Group, metric: str, best: bool) -> str:
    """As `score_cell`, beside one that already says what is amiss with the runs."""
    return counted_mean(values(group, metric, best), group.is_fraction(metric))


def score_cell(group: Group, metric: str, best: bool, counts_clients: bool = False) -> str:
    numbers, left_out = values(group, metric, best), group.left_out(metric, best)
    figure = mean_and_spread(numbers, writer(group.is_fraction(metric))) if numbers else ""
    clients = ["up to " * (len(group.done) > 1) + scores.unscored(left_out)] * bool(left_out)
    if counts_clients and (counts := group.clients(metric, best)):
        clients.insert(0, f"{clients_cell(group, metric, best)} client{'s' * (max(counts) > 1)}")
    lacking = {"without a score": len(group.done) - len(numbers)}
    return with_notes(group, figure, numbers, lacking, clients)


def clients_cell(group: Group, metric: str, best: bool) -> str:
    return span(group.clients(metric, best))


def common_clients(groups: list[Group], metric: str, best: bool) -> int | None:
    """How many clients every seed of every cell covers, if that is one number."""
    counts = {count for group in groups for count in group.clients(metric, best)}
    return counts.pop() if len(counts) == 1 else None


def coverage(groups: list[Group], metric: str, best: bool) -> str:
    """Such as "3 seeds of 4 to 7 clients"."""
    seeds = [len(group.done) for group in groups if group.done]
    clients = [count for group in groups for count in group.clients(metric, best)]
    counts = {"seed": seeds, "client": clients}.items()
    return " of ".join(f"{span(own)} {kind}{'s' * (max(own) > 1)}" for kind, own in counts if own)


def span(counts: list[int]) -> str:
    return (
        " to ".join(dict.fromkeys(f"{n:,}" for n in (min(counts), max(counts)))) if counts else "–"
    )


def tuned_cell(group: Group) -> str:
    return ", ".join(phrase(key, [value]) for key, value in group.tuned.items()) or "–"


def with_notes(
    group: Group,
    figure: str,
    numbers: list[float],
    lacking: dict[str, int],
    more: Sequence[str] = (),
) -> str:
    """A cell: the `figure`, how many seeds it is of, and what is amiss with the group's runs."""
    counts = {status: group.statuses[status] for status in PROBLEMS}
    counts |= lacking | {"tuning runs missing": group.untried}
    notes = ", ".join(f"{count} {what}" for what, count in counts.items() if count)
    if not numbers:
        return notes
    facts = filter(None, [str(len(numbers)), notes, *more])
    return f"{figure} ({'; '.join(facts)})"
