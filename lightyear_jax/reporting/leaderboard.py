"""A sweep over attacks: each defence's worst case, and a heat map of them all."""

import math
import statistics
from collections import defaultdict
from dataclasses import dataclass

from lightyear_jax.core.scores import COSTS, SUCCESS
from lightyear_jax.reporting import significance, tables
from lightyear_jax.reporting.phrases import noun
from lightyear_jax.reporting.results import Group
from lightyear_jax.reporting.tables import Bold, Table


@dataclass(frozen=True)
class Leaderboard:
    """The groups, by their other labels and then by their attack's."""

    keys: list[str]
    rows: dict[tuple[str, ...], dict[str, Group]]
    metric: str
    best: bool

    @classmethod
    def of(cls, groups: list[Group], metric: str, best: bool) -> "Leaderboard | None":
        """None unless the sweep varies the attack, and the metric is a score."""
        labels = groups[0].labels
        if not (labels.keys() & {"attack", "attack.name"} and metric not in COSTS):
            return None
        attack = [key for key in labels if key.partition(".")[0] == "attack"]
        attack = [key for key in attack if key != "attack.clients"]
        keys = [key for key in labels if key not in attack]
        rows: dict[tuple[str, ...], dict[str, Group]] = defaultdict(dict)
        full = [", ".join(group.names[key] for key in attack) for group in groups]
        short = list(map(_name_in_table, groups, full))
        columns = short if len(set(short)) == len(set(full)) else full
        for group, column in zip(groups, columns, strict=True):
            rows[tuple(group.names[key] for key in keys)][column] = group
        return cls(keys, rows, metric, best)

    @property
    def attacks(self) -> list[str]:
        return list(dict.fromkeys(name for cells in self.rows.values() for name in cells))

    def mean(self, group: Group | None, metric: str) -> float:
        """Over the seeds that finished; NaN if none did."""
        values = tables.values(group, metric, self.best) if group else []
        return statistics.fmean(values) if values else math.nan

    def ranked(self) -> list[tuple[str, ...]]:
        """The rows, from the best worst case down."""

        def merit(row: tuple[str, ...]) -> tuple[float, float]:
            worst = self._worst(row, self.metric)
            return self._merit(self.rows[row][worst], self.metric) if worst else (-math.inf, 0)

        return sorted(self.rows, key=merit, reverse=True)

    def table(self, meaning: str) -> Table:
        metrics = {self.metric: "worst case"}
        if self.metric != SUCCESS and any(self._worst(row, SUCCESS) for row in self.rows):
            metrics[SUCCESS] = "attack's highest success (%)"
        groups = [group for cells in self.rows.values() for group in cells.values()]
        clients = tables.common_clients(groups, self.metric, self.best)
        lines = {row: list(row) for row in self.ranked()}
        for metric in metrics:
            worst = {row: name for row in lines if (name := self._worst(row, metric))}
            cells = {row: self.rows[row][name] for row, name in worst.items()}
            best = significance.best_of(
                {row: g.merits(g.by_seed(metric, self.best), metric) for row, g in cells.items()}
            )
            for row, line in lines.items():
                text = row in cells and tables.score_cell(
                    cells[row], metric, self.best, not clients
                )
                line += [Bold(text) if row in best else text or "", worst.get(row, "")]
        for row, line in lines.items():
            if lacking := sum(not _is_settled(group) for group in self.rows[row].values()):
                line[len(row) + 1] += f" ({lacking} of {len(self.rows[row])} attacks lack runs)"
        header = [word for title in metrics.values() for word in (title, "under")]
        title = (
            f"The {meaning} under each row's worst attack, over "
            f"{tables.coverage(groups, self.metric, self.best) or 'no run'}. A run that diverges "
            f"is the worst.{tables.bold_means(list(lines.values()), groups)}"
        )
        return Table(title, [*map(noun, self.keys), *header], list(lines.values()), len(self.keys))

    def _worst(self, row: tuple[str, ...], metric: str) -> str | None:
        """Of the cells in which anyone attacks, if the row has such."""
        cells = self.rows[row]
        cells = {name: group for name, group in cells.items() if _is_attacked(group)} or cells
        known = [
            name
            for name, group in cells.items()
            if not math.isnan(self.mean(group, metric))
            or (metric != SUCCESS and group.statuses["diverged"])
        ]
        return min(known, key=lambda name: self._merit(cells[name], metric), default=None)

    def _merit(self, group: Group, metric: str) -> tuple[float, float]:
        mean = self.mean(group, metric) * group.sign(metric)
        diverged = 0 if metric == SUCCESS else group.statuses["diverged"] / len(group.runs)
        return -diverged, 0 if math.isnan(mean) else mean


def _name_in_table(group: Group, otherwise: str) -> str:
    table = group.labels.get("attack")
    return str(table.get("name", otherwise)) if isinstance(table, dict) else otherwise


def _is_attacked(group: Group) -> bool:
    return any(run.summary and run.summary["attackers"] for run in group.runs)


def _is_settled(group: Group) -> bool:
    return group.statuses["done"] + group.statuses["diverged"] == len(group.runs)
