"""A folder's runs, grouped into the cells of a table. Tuning is decided here, by validation."""

import math
import statistics
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from lightyear_jax.core import scores
from lightyear_jax.core.accounting import epsilon_of
from lightyear_jax.core.errors import InputError
from lightyear_jax.core.tasks import ERRORS
from lightyear_jax.runs.storing.folder import Record, RunFolder, client_names, read_versioned


@dataclass(frozen=True)
class Run:
    """One seed of one candidate of one cell, as far as round `rounds`."""

    entry: Record
    root: Path
    folder: RunFolder | None

    @cached_property
    def lines(self) -> list[Record]:
        """Its metrics, with `honest_std` and the running total `bytes_total` added."""
        lines = self.folder.scored_lines()[: self.entry["rounds"]] if self.folder else []
        if self.summary and not self.entry["rounds"]:  # the starting model has only its summary
            kept = {*scores.keys_in(self.summary), "round", "per_client", "left_out"}
            line = {key: value for key, value in self.summary.items() if key in kept}
            lines = [line | {"bytes_sent": 0, "diverged": self.summary["status"] == "diverged"}]
        total = 0
        for line in lines:
            if line["bytes_sent"] is not None:
                line["bytes_total"] = total = total + line["bytes_sent"]
            if line.get("honest_mean") is not None and self.summary:
                attackers = set(self.summary["attackers"])
                own = [s for i, s in enumerate(line["per_client"]) if i not in attackers]
                line["honest_std"] = statistics.pstdev(s for s in own if s is not None)
        return lines

    @cached_property
    def summary(self) -> Record | None:
        return self.folder.summary if self.folder else None

    @cached_property
    def description(self) -> Record:
        return (self.folder and self.folder.description) or {}

    @cached_property
    def config(self) -> Record:
        return (self.folder and self.folder.config) or {}

    @cached_property
    def sites(self) -> list[str]:
        """The site that each client is; empty unless the sites are the clients."""
        return client_names(self.description)

    @cached_property
    def details(self) -> Record | None:
        """Unless they are of a longer run in its folder."""
        found = self.folder.details if self.folder and self.status == "done" else None
        return found if found and found["round"] == self.entry["rounds"] else None

    @cached_property
    def diagnostics(self) -> list[Record]:
        return self.folder.diagnostics[: len(self.lines)] if self.folder else []

    def measure(self, key: str) -> str:
        """The metric that a key of its lines is in, such as mae for mae_global; or else the key."""
        return scores.parts_of(key, (self.summary or {}).get("metric", "score"))[0]

    def sign(self, key: str) -> int:
        """−1 where less is better."""
        return -1 if self.measure(key) in ERRORS else 1

    @cached_property
    def status(self) -> str:
        """done, diverged, refused, failed or missing."""
        if self.entry["refusal"]:
            return "refused"
        if (
            self.folder
            and self.summary
            and len(self.lines) < min(self.summary["round"], self.entry["rounds"])
        ):
            self.folder.warn_of_damage("metrics.jsonl")
        if self.summary and self.lines and self.lines[-1].get("diverged"):
            return "diverged"
        if self.summary and len(self.lines) == (self.entry["rounds"] or 1):
            return "done"
        note = self.root / "problems" / f"{self.entry['run']}.txt"
        return note.read_text().partition(":")[0] if note.exists() else "missing"

    @property
    def epsilon(self) -> float | None:
        """The privacy loss of its rounds. The folder may hold a longer run, whose ε is more."""
        if not self.summary or self.summary.get("epsilon") is None:
            return None
        noise, rate, delta = (self.summary[key] for key in ("noise", "sampling_rate", "delta"))
        return epsilon_of(noise, rate, self.lines[-1]["round"], delta)

    def first_at(self, key: str, target: float) -> Record | None:
        """The first evaluated round whose score is `target` or better."""
        scored = (line for line in self.lines if line.get(key) is not None)
        return next((line for line in scored if self.sign(key) * (line[key] - target) >= 0), None)

    def reported(self, best: bool) -> Record:
        """The last round's line, or the first of those with the best `validation_mean`."""
        if not best:
            return self.lines[-1]
        validated = [line for line in self.lines if line.get("validation_mean") is not None]
        sign = self.sign("validation_mean")
        return max(validated, key=lambda line: sign * line["validation_mean"], default={})

    def honest(self, best: bool) -> dict[int, float]:
        """The reported score of each honest client that has one, by its id."""
        attackers = set((self.summary or {}).get("attackers", ()))
        each = enumerate(self.reported(best).get("per_client", ()))
        return {id: score for id, score in each if score is not None and id not in attackers}


@dataclass(frozen=True, eq=False)
class Group:
    """The seeds of one variant at one grid point.

    Attributes:
      labels: `variant` and the grid's keys.
      names: the labels' values as text, which differs wherever they do.
      runs: those of the chosen candidate.
      tuned: that candidate's values.
      untried: how many runs of the other candidates are still missing.
    """

    labels: dict[str, Any]
    names: dict[str, str]
    runs: list[Run]
    tuned: Record
    untried: int

    @property
    def done(self) -> list[Run]:
        return [run for run in self.runs if run.status == "done"]

    @property
    def epsilon(self) -> float | None:
        """The largest of its seeds', if each states one."""
        stated = [loss for run in self.done if (loss := run.epsilon) is not None]
        return max(stated) if stated and len(stated) == len(self.done) else None

    @property
    def statuses(self) -> Counter[str]:
        return Counter(run.status for run in self.runs)

    def by_seed(self, key: str, best: bool) -> dict[int, float]:
        found = {run.entry["seed"]: run.reported(best).get(key) for run in self.done}
        return {seed: value for seed, value in found.items() if value is not None}

    def at_site(self, site: str, best: bool) -> dict[int, float]:
        """By seed, where the site was honest."""
        runs = [run for run in self.done if site in run.sites]
        found = {run.entry["seed"]: run.honest(best).get(run.sites.index(site)) for run in runs}
        return {seed: value for seed, value in found.items() if value is not None}

    def sign(self, key: str) -> int:
        """−1 where a method does better with less."""
        is_cost = key in (scores.SUCCESS, "honest_std", *scores.COSTS)
        return -1 if is_cost else min(run.sign(key) for run in self.runs)

    def merits(self, by_seed: dict[int, float], key: str | None = None) -> dict[int, float]:
        """Signed as `key` is, so that more is better. The survivors of a divergence have none."""
        sign = self.sign(key) if key else 1
        return {} if self.statuses["diverged"] else {s: sign * v for s, v in by_seed.items()}

    def clients(self, key: str, best: bool) -> list[int]:
        """How many each seed's score covers; empty if it is no score over clients."""
        scope = scores.parts_of(key, "")[1]
        if scope == "global" or not (scope or key in scores.EFFECTS):
            return []
        return [
            len(run.summary["per_client"])
            - len(run.summary["attackers"]) * (scope != "all_mean")
            - _left_out(run, key, best)
            for run in self.done
            if run.summary and run.reported(best).get(key) is not None
        ]

    def left_out(self, key: str, best: bool) -> int:
        """The most clients that one seed's score leaves out, for want of a value."""
        return max((_left_out(run, key, best) for run in self.done), default=0)

    def is_fraction(self, key: str) -> bool:
        return all(scores.is_share(run.measure(key)) for run in self.runs if run.summary)


def _left_out(run: Run, key: str, best: bool) -> int:
    counts = run.reported(best).get("left_out", {})
    return int(counts.get(key.replace("honest_std", "honest_mean"), 0))


def are_fractions(groups: list[Group], key: str) -> bool:
    return all(group.is_fraction(key) for group in groups)


def numbers(line: Record) -> Record:
    return {key: value for key, value in line.items() if type(value) in (int, float)}


def read_runs(root: Path) -> list[Run]:
    if manifest := read_versioned(root / "sweep.json"):
        return [
            Run(entry, root, RunFolder(root / "runs" / entry["run"]) if entry["run"] else None)
            for entry in manifest["cells"]
        ]
    folder = RunFolder(root)
    if (description := folder.description) is None:
        raise InputError(f"{root} holds no sweep and no run. Give the --out of one.")
    identity = description["identity"]
    entry: Record = {"variant": "", "point": {}, "candidate": {}, "refusal": None, "run": ""}
    entry |= {
        "seed": identity["seed"],
        "method": identity["method.name"],
        "rounds": (folder.summary or {}).get("round", len(folder.metrics)),
    }
    return [Run(entry, root, folder)]


def labels_of(run: Run) -> dict[str, Any]:
    entry = run.entry
    labels = {"variant": entry["variant"]} if entry["variant"] else {}
    if not labels and "method.name" not in entry["point"]:
        labels = {"method.name": entry["method"]}
    return {**labels, **entry["point"]}


def group(runs: list[Run], best: bool, race: float | None = None) -> list[Group]:
    """A group a cell, holding the candidate whose mean `validation_mean` over seeds is best.

    Under a clock, those whose `validation_mean` is soonest at the target of a `race` come first.
    """
    cells: dict[str, dict[str, list[Run]]] = defaultdict(lambda: defaultdict(list))
    for run in runs:
        cells[repr(labels_of(run))][repr(run.entry["candidate"])].append(run)

    def merit(seeds: list[Run]) -> tuple[float, ...]:
        key = "validation_mean"
        finals = [(run, run.reported(best).get(key)) for run in seeds if run.status == "done"]
        known = [run.sign(key) * score for run, score in finals if score is not None]
        ends = [run.first_at(key, race) for run, _ in finals if race is not None]
        times = [line["simulated_seconds"] for line in ends if line and "simulated_seconds" in line]
        return len(times), -sum(times), len(known), statistics.fmean(known) if known else -math.inf

    groups, names = [], _names([labels_of(run) for run in runs])
    for candidates in cells.values():
        chosen = max(candidates.values(), key=merit)
        others = [run for seeds in candidates.values() if seeds is not chosen for run in seeds]
        untried = sum(run.status in ("missing", "failed") for run in others)
        labels = labels_of(chosen[0])
        own = {key: names[key, repr(value)] for key, value in labels.items()}
        groups.append(Group(labels, own, chosen, chosen[0].entry["candidate"], untried))
    return groups


def text(value: Any, keyed: bool = False) -> str:
    if isinstance(value, dict):  # a grid value that sets several keys of one table
        return " ".join(f"{key}=" * keyed + text(one, keyed) for key, one in value.items()) or "{}"
    return str(value).lower() if isinstance(value, bool) else str(value)


def _names(labels: list[dict[str, Any]]) -> dict[tuple[str, str], str]:
    """For each key and the `repr` of each of its values, the plainest text that is its own."""
    values: dict[str, dict[str, Any]] = defaultdict(dict)
    for key, value in (item for own in labels for item in own.items()):
        values[key][repr(value)] = value
    names: dict[tuple[str, str], str] = {}
    for key, own in values.items():
        for write in (text, partial(text, keyed=True), repr):
            written = list(map(write, own.values()))
            if len({tuple(name.split()) for name in written}) == len(own):
                break
        names |= {(key, value): name for value, name in zip(own, written, strict=True)}
    return names
