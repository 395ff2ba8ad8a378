"""What it costs to reach a target: rounds, bytes and simulated time."""

import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from lightyear_jax.core.errors import human_bytes, human_time
from lightyear_jax.reporting import tables
from lightyear_jax.reporting.results import Group, Run
from lightyear_jax.reporting.tables import Layout, Table
from lightyear_jax.runs.storing.folder import Record

# By its key in the metrics: a cost's title, its name in table.csv, and how it is written.
_COSTS: dict[str, tuple[str, str, Callable[[float], str]]] = {
    "round": ("Rounds", "rounds", "{:.1f}".format),
    "bytes_total": ("Bytes sent", "bytes", human_bytes),
    "simulated_seconds": ("Simulated time", "simulated_seconds", human_time),
}


@dataclass(frozen=True)
class Target:
    """A run that never reaches it counts with all that it spent, so a mean is then a bound."""

    metric: str
    score: float

    def tables(self, groups: list[Group], layout: Layout, goal: str) -> Iterator[Table]:
        for cost in _counted(groups):
            title = f"{_COSTS[cost][0]} until {goal}: mean ± standard deviation (seeds)."
            if clients := [n for group in groups for n in group.clients(self.metric, False)]:
                title += f" Clients in each seed's score: {tables.span(clients)}."
            cell, merits = partial(self._cell, cost=cost), partial(self._merits, cost=cost)
            yield layout.table(title, groups, cell, merits)

    def records(self, group: Group) -> Iterator[Record]:
        for cost in _counted([group]):
            spent, never = self._spent(group, cost)
            mean = statistics.fmean(spent) if spent else None
            yield {
                "metric": f"{_COSTS[cost][1]}_to_target",
                "mean": None if never else mean,
                "std": None if never else tables.spread(spent),
                "seeds": len(spent),
                "never_reached": never,
                "mean_exceeds": mean if never else None,
            }

    def _spent(self, group: Group, cost: str) -> tuple[list[float], int]:
        """By each run that has ended, and how many of those never got there."""
        runs = [run for run in _ended(group) if cost in run.lines[-1]]
        reached = [run.first_at(self.metric, self.score) for run in runs]
        spent = [(line or run.lines[-1])[cost] for run, line in zip(runs, reached, strict=True)]
        return spent, reached.count(None)

    def _merits(self, group: Group, cost: str) -> dict[int, float]:
        """None for a bound."""
        reached = {
            run.entry["seed"]: run.first_at(self.metric, self.score) for run in _ended(group)
        }
        spent = {seed: line[cost] for seed, line in reached.items() if line and cost in line}
        return group.merits(spent, cost) if len(spent) == len(reached) else {}

    def _cell(self, group: Group, cost: str) -> str:
        (spent, never), show = self._spent(group, cost), _COSTS[cost][2]
        if _ended(group) and not spent:
            return "not counted"
        if not never:
            return tables.with_notes(
                group, tables.mean_and_spread(spent, show) if spent else "", spent, {}
            )
        bound = f"> {show(statistics.fmean(spent))}"
        return tables.with_notes(group, bound, spent, {"never reached": never})


def _ended(group: Group) -> list[Run]:
    return [run for run in group.runs if run.status in ("done", "diverged")]


def _counted(groups: list[Group]) -> list[str]:
    has_clock = any("simulated_seconds" in run.lines[-1] for one in groups for run in _ended(one))
    return [cost for cost in _COSTS if has_clock or cost != "simulated_seconds"]
