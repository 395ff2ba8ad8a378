"""The tables of scores: the main one, all scores of each metric, and each site's."""

from dataclasses import dataclass
from functools import cached_property, partial

from lightyear_jax.core import scores
from lightyear_jax.reporting import tables
from lightyear_jax.reporting.results import Group, Run, are_fractions
from lightyear_jax.reporting.tables import Column, Layout, Table

_HEADERS = {
    "honest_mean": "mean",
    "honest_worst": "worst {}",
    "honest_std": "deviation",
    "held_out_mean": "held out, mean",
    "held_out_worst": "held out, worst",
    "global": "global model",
}
_MOST_SITES = 30


@dataclass(frozen=True)
class Scoreboard:
    groups: list[Group]
    layout: Layout
    best: bool

    def meaning(self, key: str) -> str:
        metrics = {run.measure("honest_mean") for run in self._scored}
        name = " or ".join(map(scores.name_of, sorted(metrics))) or "score"
        return scores.meaning(key, name) + " (%)" * are_fractions(self.groups, key)

    def name(self, prefix: str = "") -> str:
        """Of the run's metric or a further one, with its unit."""
        return self.meaning(f"{prefix}global").removeprefix(scores.SCORES["global"].format(""))

    @cached_property
    def keys(self) -> dict[str, list[str]]:
        """The scores to show, for the run's metric and for each prefix of `eval.also`."""
        found = dict.fromkeys(key for run in self._scored for key in scores.keys_in(run.lines[-1]))
        prefixes = dict.fromkeys(
            key.removesuffix(scope) for key in found if (scope := scores.parts_of(key, "")[1])
        )
        prefixes = {"": None} | prefixes  # the run's own metric comes first
        keys = {at: [at + scope for scope in _HEADERS if at + scope in found] for at in prefixes}
        keys[""] += [key for key in scores.EFFECTS if key in found]
        return {prefix: own for prefix, own in keys.items() if own}

    def main(self, key: str) -> Table:
        clients = tables.common_clients(self.groups, key, self.best)
        title = f"The {self.meaning(key)} at {self._when}: mean ± standard deviation (seeds)." + (
            f" Each seed's figure covers {scores.counted(clients, 'client')}." if clients else ""
        )
        cell = partial(tables.score_cell, metric=key, best=self.best, counts_clients=not clients)
        return self.layout.table(title, self.groups, cell, self._merits(key))

    def every_score(self, prefix: str) -> Table:
        """A row for each cell, with its worst client beside its mean."""
        first, *others = keys = self.keys[prefix]
        columns = [Column("clients", partial(tables.clients_cell, metric=first, best=self.best))]
        for key in keys:
            cell = tables.figure_cell if key in others else tables.score_cell
            shown = partial(cell, metric=key, best=self.best)
            columns.append(Column(self._header(key), shown, self._merits(key)))
        if not prefix and any(group.epsilon for group in self.groups):
            columns.append(Column("ε", lambda g: "–" if g.epsilon is None else f"{g.epsilon:.3g}"))
        title = f"Test {self.name(prefix)} at {self._when}: mean ± standard deviation (seeds)."
        if first.endswith("honest_mean"):
            title += (
                f" In each seed, the mean and the worst are of the honest {self._unit}s' own "
                "models, on their own data."
            )
        if f"{prefix}held_out_mean" in keys:
            title += " The same models, and the global one, are scored on the held-out sites."
        return self.layout.listing(title, self.groups, columns)

    def by_site(self) -> Table | None:
        sites = list(dict.fromkeys(site for run in self._scored for site in run.sites))
        if not 1 < len(sites) <= _MOST_SITES or "honest_mean" not in self.keys.get("", ()):
            return None

        title = (
            f"Each site's test {self.name()} at {self._when}: mean ± standard deviation "
            "(seeds in which it was honest)."
        )
        columns = [
            tables.column_by_seed(
                site, partial(Group.at_site, site=site, best=self.best), "honest_mean"
            )
            for site in sites
        ]
        return self.layout.listing(title, self.groups, columns)

    @cached_property
    def _scored(self) -> list[Run]:
        return [run for group in self.groups for run in group.runs if run.summary and run.lines]

    @property
    def _when(self) -> str:
        return "the round of best validation score" if self.best else "the last round"

    @property
    def _unit(self) -> str:
        return "site" if self._scored and all(run.sites for run in self._scored) else "client"

    def _header(self, key: str) -> str:
        scope = scores.parts_of(key, "")[1]
        return _HEADERS[scope].format(self._unit) if scope else f"{scores.name_of(key)} (%)"

    def _merits(self, key: str) -> tables.Merits | None:
        """None where the rows are scored in different ways, and so have no best."""
        if len({run.measure(key) for run in self._scored}) > 1:
            return None
        return lambda group: group.merits(group.by_seed(key, self.best), key)
