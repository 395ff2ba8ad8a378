"""Each cell against one variant, paired by seed."""

import statistics
from dataclasses import dataclass, replace

from lightyear_jax.core.errors import InputError, suggest
from lightyear_jax.reporting import significance, tables
from lightyear_jax.reporting.phrases import noun
from lightyear_jax.reporting.results import Group
from lightyear_jax.reporting.tables import Table
from lightyear_jax.runs.storing.folder import Record


@dataclass(frozen=True)
class Difference:
    """A group's score less its reference's, for each seed in which both have one.

    Attributes:
      interval, p: of the paired t-test. There is none unless the differences vary.
      adjusted: p, corrected for all the comparisons of the table.
    """

    group: Group
    by_seed: list[float]
    unpaired: int
    interval: tuple[float, float] | None = None
    p: float | None = None
    adjusted: float | None = None

    def record(self) -> Record:
        low, high = self.interval or (None, None)
        mean = statistics.fmean(self.by_seed) if self.by_seed else None
        counts = {"pairs": len(self.by_seed), "unpaired": self.unpaired}
        tests = {"low": low, "high": high, "p": self.p, "p_adjusted": self.adjusted}
        return {**self.group.labels, "difference": mean, **tests, **counts}


def against(groups: list[Group], name: str, metric: str, best: bool) -> list[Difference]:
    """`name` is a variant, a method, or `key=value` for another key of the grid."""
    from scipy import stats  # slow to import

    key, value = _reference(groups, name)

    def others(group: Group) -> tuple[str, ...]:
        return tuple(text for label, text in group.names.items() if label != key)

    references = {others(group): group for group in groups if group.names[key] == value}
    found = []
    for group in groups:
        if group.names[key] == value or others(group) not in references:
            continue
        reference = references[others(group)]
        if len({run.measure(metric) for run in (*group.done, *reference.done)}) > 1:
            raise InputError(f"Not all runs are scored as {name} is. Give them one eval.metric.")
        ours, theirs = (one.by_seed(metric, best) for one in (group, reference))
        differences = [ours[seed] - theirs[seed] for seed in ours if seed in theirs]
        seeds = {run.entry["seed"] for run in (*group.runs, *reference.runs)}
        found.append(Difference(group, differences, len(seeds) - len(differences)))
        if (test := significance.paired_test(ours, theirs)) is not None:
            low, high = map(float, test.confidence_interval())
            found[-1] = replace(found[-1], interval=(low, high), p=float(test.pvalue))
    if not found:
        raise InputError(f"The sweep has nothing to compare with {name}. Add another {key}.")
    adjusted = iter(stats.false_discovery_control([one.p for one in found if one.p is not None]))
    return [one if one.p is None else replace(one, adjusted=float(next(adjusted))) for one in found]


def table(differences: list[Difference], name: str, metric: str, meaning: str, best: bool) -> Table:
    def line(one: Difference) -> list[str]:
        def shown(number: float) -> str:
            return f"{100 * number:+.2f}" if one.group.is_fraction(metric) else f"{number:+.3g}"

        mean = shown(statistics.fmean(one.by_seed)) if one.by_seed else "–"
        seeds = f"{len(one.by_seed)}" + f" ({one.unpaired} unpaired)" * bool(one.unpaired)
        clients = tables.clients_cell(one.group, metric, best)
        tests = ["no spread" if len(one.by_seed) > 1 else "too few seeds", "–", "–"]
        if one.interval:
            tests = [" to ".join(map(shown, one.interval)), f"{one.p:.2g}", f"{one.adjusted:.2g}"]
        return [*one.group.names.values(), mean, *tests, seeds, clients]

    keys = list(differences[0].group.names)
    title = (
        f"The {meaning}, less that of {name}, by the paired t-test over seeds. Adjusted p is "
        "corrected for this table's comparisons (Benjamini–Hochberg); the interval is not."
    )
    header = [*map(noun, keys), "difference", "95% interval", "p", "adjusted p", "seeds", "clients"]
    return Table(title, header, list(map(line, differences)), len(keys))


def _reference(groups: list[Group], name: str) -> tuple[str, str]:
    main = next((key for key in ("variant", "method.name") if key in groups[0].names), None)
    choices = {
        value if key == main else f"{key}={value}": (key, value)
        for group in groups
        for key, value in group.names.items()
    }
    if (wanted := name if name in choices else name.removeprefix(f"{main}=")) not in choices:
        raise InputError(f"--against: the sweep has no {name}. {suggest(name, choices)}")
    return choices[wanted]
