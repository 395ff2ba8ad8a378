"""Who gains, and who loses, against training alone."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lightyear_jax.reporting import phrases, tables
from lightyear_jax.reporting.differences import Differences
from lightyear_jax.reporting.results import Group, Run
from lightyear_jax.reporting.tables import Column, Table

ALONE = "local"
_MOST_NAMED, _MOST_DOTS = 4, 2000


@dataclass(frozen=True)
class Gains:
    """Each honest client's score less its own when alone, signed so that more is better.

    Attributes:
      by_seed: by the client's id.
      sites: their names. Other clients are drawn anew in each seed, and so are not averaged.
    """

    alone: Group
    by_seed: dict[int, dict[int, float]]
    sites: list[str]

    @property
    def means(self) -> dict[int, float]:
        return {seed: statistics.fmean(own.values()) for seed, own in self.by_seed.items()}

    @property
    def each(self) -> list[tuple[str | None, float]]:
        """A site with its mean over the seeds, or no name with one client's gain in one seed."""
        pairs = [pair for own in self.by_seed.values() for pair in own.items()]
        if not self.sites:
            return [(None, gain) for _, gain in pairs]
        by_site = defaultdict(list)
        for client, gain in sorted(pairs):
            by_site[self.sites[client]].append(gain)
        return [(site, statistics.fmean(own)) for site, own in by_site.items()]


def of(differences: Differences, best: bool) -> dict[Group, Gains]:
    """Against the cell of `local` that has the same clients, and differs least from each."""
    settings, column_of, found = differences.settings, differences.layout.column_of, {}
    alone, beside = [], defaultdict(list)
    for group, own in settings.items():
        if own["method.name"] == ALONE and group.done:
            alone.append(group)
            beside[column_of(group)].append(group)
    for group, own in settings.items():
        if own["method.name"] == ALONE:
            continue
        candidates = beside[column_of(group)] or alone
        for other in sorted(candidates, key=lambda one: _distance(own, settings[one])):
            if by_seed := _by_seed(group, other, best):
                found[group] = Gains(other, by_seed, group.done[0].sites)
                break
    return found


def table(found: dict[Group, Gains], differences: Differences, name: str) -> Table:
    def shown(group: Group, gain: float) -> str:
        text = f"{100 * gain:+.1f}" if group.is_fraction("honest_mean") else f"{gain:+.3g}"
        return text.replace("-", "−")

    def mean(group: Group) -> str:
        means = list(found[group].means.values())
        text = tables.counted_mean(means, group.is_fraction("honest_mean"))
        return text.replace("-", "−") if text.startswith("-") else f"+{text}"

    def side(group: Group, sign: int) -> str:
        each = found[group].each
        own = sorted((one for one in each if sign * one[1] > 0), key=lambda one: -abs(one[1]))
        named = [f"{site} {shown(group, gain)}" for site, gain in own if site]
        most = f", by up to {shown(group, own[0][1])}" if own else ""
        which = f": {phrases.listed(named, most=_MOST_NAMED)}" if named else most
        return f"{len(own):,} of {len(each):,}{which}"

    layout = differences.layout
    columns = [
        Column("mean gain", mean, lambda group: group.merits(found[group].means)),
        Column("who gains", lambda group: side(group, 1)),
        Column("who loses", lambda group: side(group, -1)),
    ]
    references = dict.fromkeys(", ".join(layout.row_of(one.alone)) for one in found.values())
    if len(references) > 1:
        columns.append(Column("against", lambda g: ", ".join(layout.row_of(found[g].alone))))
    title = (
        f"The gain in test {name} over training alone, which is the row "
        f"{phrases.listed(list(references), 'or')}, on the same data and seeds: mean ± standard "
        f"deviation (seeds). {counting(found)}"
    )
    return layout.listing(title, list(found), columns, wraps=True)


def counting(found: dict[Group, Gains]) -> str:
    if all(one.sites for one in found.values()):
        return "A site counts once, by its mean over the seeds in which it was honest."
    return "Each honest client counts once in each seed."


def draw(ax: Any, rows: dict[str, Gains], scale: int, colours: Sequence[str]) -> None:
    """A dot for each client or site, and a bar at their mean."""
    sites = list(dict.fromkeys(site for one in rows.values() for site in one.sites))
    colour = dict(zip(sites, colours, strict=False)) if len(sites) <= len(colours) else {}
    for place, one in enumerate(rows.values()):
        each = sorted(one.each, key=lambda pair: pair[1])
        each = [each[at] for at in np.unique(np.linspace(0, len(each) - 1, _MOST_DOTS, dtype=int))]
        shades = [colour.get(site or "", colours[0]) for site, _ in each]
        gains = [scale * gain for _, gain in each]
        ax.scatter(gains, [place] * len(each), s=16, c=shades, alpha=0.8 if colour else 0.4, lw=0)
        ax.plot(scale * statistics.fmean(one.means.values()), place, "k|", markersize=9)
    if colour:
        dots = [ax.scatter([], [], s=16, c=shade) for shade in colour.values()]
        ax.figure.legend(dots, list(colour), title="site", loc="outside right upper")
    ax.axvline(0, color="0.5", lw=0.6)
    ax.set_yticks(range(len(rows)), list(rows))
    ax.set_ylim(len(rows) - 0.4, -0.6)


def _distance(ours: dict[str, Any], theirs: dict[str, Any]) -> tuple[int, int]:
    changed = sum(ours.get(key) != value for key, value in theirs.items())
    return abs(ours["rounds"] - theirs["rounds"]), changed


def _by_seed(group: Group, alone: Group, best: bool) -> dict[int, dict[int, float]]:
    references, found = {run.entry["seed"]: run for run in alone.done}, {}
    for run in group.done:
        other = references.get(seed := run.entry["seed"])
        if other and _clients_of(run) == _clients_of(other):
            ours, theirs, sign = run.honest(best), other.honest(best), run.sign("honest_mean")
            found[seed] = {id: sign * (ours[id] - theirs[id]) for id in ours if id in theirs}
    return {seed: own for seed, own in found.items() if own}


def _clients_of(run: Run) -> object:
    """What decides the samples that each client is scored on, and how."""
    summary, identity = run.summary or {}, run.description.get("identity", {})
    shared = ("data.validation_source", "data.label_map", "data.imbalance")
    data = {k: v for k, v in identity.items() if k.startswith("data.") and not k.startswith(shared)}
    is_private = any(key.startswith("privacy.") for key in identity)  # its splits are its own
    return data, is_private, summary["metric"], summary.get("client_sizes")
