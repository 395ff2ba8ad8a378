"""A sweep over attacks: each defence's worst case, and a heat map of them all."""

import math
import statistics
from collections import defaultdict
from dataclasses import dataclass

from lightyear_jax.core.scores import COSTS, SUCCESS
from lightyear_jax.reporting import tables
from lightyear_jax.reporting.phrases import noun
from lightyear_jax.reporting.results import Group
from lightyear_jax.reporting.tables import Table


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
        groups = [
            own[at] for row, own in self.rows.items() if (at := self._worst(row, self.metric))
        ]
        clients = tables.common_clients(groups, self.metric, self.best)
        lines = {row: list(row) for row in self.ranked()}
        for metric in metrics:
            worst = {row: name for row in lines if (name := self._worst(row, metric))}
            cells = {row: self.rows[row][name] for row, name in worst.items()}
            texts = {
                row: tables.score_cell(group, metric, self.best, counts_clients=not clients)
                for row, group in cells.items()
            }
            merits = {
                row: g.merits(g.by_seed(metric, self.best), metric) for row, g in cells.items()
            }
            texts |= tables.emphasised(texts, merits)
            for row, line in lines.items():
                line += [texts.get(row, ""), worst.get(row, "")]
        for row, line in lines.items():
            if lacking := sum(not _is_settled(group) for group in self.rows[row].values()):
                line[len(row) + 1] += f" ({lacking} of {len(self.rows[row])} attacks lack runs)"
        header = [word for title in metrics.values() for word in (title, "under")]
        title = (
            f"The {meaning} under each row's worst attack, over "
            f"{tables.coverage(groups, self.metric, self.best) or 'no run'}. A run that diverges "
            "is the worst."
        )
        header, body = [*map(noun, self.keys), *header], list(lines.values())
        return Table(title, header, body, len(self.keys), bold=tables.bold_means(body, groups))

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
