"""Scores by class, from a model's answers on rows of a dataset. One that does not exist is None."""

import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from lightyear_jax.core.tasks import Task
from lightyear_jax.data.dataset import MAX_MASK_CLASSES, Dataset, Rows, rows_by_code
from lightyear_jax.runs.storing.folder import Record
from lightyear_jax.training import formulas

_COUNTS = ("samples", "true", "predicted")


class Answers(NamedTuple):
    """[n] rows of a dataset, the outputs for them, and the client whose model gave each."""

    rows: Rows
    outputs: Rows
    clients: Rows | None


@dataclass(frozen=True)
class Scorecard:
    dataset: Dataset
    answers: Answers

    def rows(self) -> Iterator[Record]:
        """For each scope a row over all classes, whose class is None, and then one for each."""
        by_client = []
        for client, members in self.clients.items():
            by_client.append(self._scores(members))
            yield from _within("client", by_client[-1], client, self._sole_site(members))
        for site, members in self.sites.items():
            yield from _within("site", self._scores(members), None, site)
        yield from _within("pooled", self._scores(np.arange(len(self.truth))))
        yield from _within("mean of clients", list(map(_mean_of, zip(*by_client, strict=True))))

    def confusion(self) -> list[list[int]] | None:
        """[true, predicted] counts of samples or pixels."""
        classes = len(self.dataset.classes)
        if (
            self.dataset.task not in (Task.CLASSIFICATION, Task.SEGMENTATION)
            or classes > MAX_MASK_CLASSES
        ):
            return None
        total = np.zeros(classes**2, int)
        blocks = min(len(self.truth), 1 + self.truth.size // 2**22)
        for true, given in zip(
            *(np.array_split(a, blocks) for a in (self.truth, self.given)), strict=True
        ):
            pairs = (true.astype(int) * classes + given)[true < classes]
            total += np.bincount(pairs, minlength=classes**2)
        return list(total.reshape(classes, classes).tolist())

    @cached_property
    def truth(self) -> Rows:
        return np.asarray(self.dataset.y[self.answers.rows])

    @cached_property
    def given(self) -> Rows:
        """The answers, in the form of the labels."""
        outputs, task = self.answers.outputs, self.dataset.task
        if task is Task.CLASSIFICATION:
            return np.asarray(outputs.argmax(1))
        return outputs > 0 if task is Task.MULTILABEL else outputs

    @cached_property
    def clients(self) -> dict[int, Rows]:
        """Each one's places among the answers."""
        return {} if self.answers.clients is None else rows_by_code(self.answers.clients)

    @cached_property
    def sites(self) -> dict[str, Rows]:
        if self.dataset.site is None:
            return {}
        places = rows_by_code(self.dataset.site[self.answers.rows])
        return {self.dataset.sites[site]: own for site, own in places.items() if site >= 0}

    @cached_property
    def dice(self) -> Rows:
        """[n]: each mask's mean Dice over the foreground classes that it has or is given."""
        return np.asarray(formulas.dice(self._pixel_counts))

    @cached_property
    def _pixel_counts(self) -> Rows:
        """[n, 3, classes]."""
        return np.array(list(map(self._counted, self.truth, self.given)))

    def _sole_site(self, members: Rows) -> str | None:
        if self.dataset.site is None:
            return None
        site, *others = np.unique(self.dataset.site[self.answers.rows[members]])
        return None if others or site < 0 else self.dataset.sites[int(site)]

    def _counted(self, true: Rows, given: Rows) -> Rows:
        """[3, classes]: how often each is rightly predicted, true, and predicted."""
        if self.dataset.task is Task.MULTILABEL:
            return np.array([(true & given).sum(0), true.sum(0), given.sum(0)])
        classes = len(self.dataset.classes)
        true, given = true[true < classes], given[true < classes]
        return np.array(
            [np.bincount(a, minlength=classes) for a in (true[true == given], true, given)]
        )

    def _scores(self, members: Rows) -> list[Record]:
        if self.dataset.task is Task.NEXT_TOKEN:  # a vocabulary is too long to list
            loss, right, count = self.answers.outputs[members].sum(0, dtype=float)
            counts = {"class": None, "samples": len(members), "true": int(count)}
            return [counts | {"accuracy": right / count, "perplexity": np.exp(loss / count)}]
        is_regression = self.dataset.task is Task.REGRESSION
        overall, by_class = (self._errors if is_regression else self._agreement)(members)
        means = {
            key: formulas.known_mean(one) for key, one in by_class.items() if key not in _COUNTS
        }
        return [
            {"class": None, "samples": len(members), **means, **overall},
            *(
                {"class": name, "samples": len(members)} | {k: v[at] for k, v in by_class.items()}
                for at, name in enumerate(self.dataset.classes)
            ),
        ]

    def _errors(self, members: Rows) -> tuple[Record, dict[str, Rows]]:
        true, real = self.truth[members].astype(float), np.ones(len(members), bool)
        return {}, formulas.by_target(self.given[members] - true, true, real)

    def _agreement(self, members: Rows) -> tuple[Record, dict[str, Rows]]:
        task = self.dataset.task
        if task is Task.SEGMENTATION:
            counts = self._pixel_counts[members].sum(0)
        else:
            counts = self._counted(self.truth[members], self.given[members])
        hits, true, given = counts
        found = {"true": true, "predicted": given} | formulas.by_class(counts)
        overall = {"accuracy": formulas.ratio(hits.sum(), true.sum())}
        if task is Task.SEGMENTATION:
            found["dice"] = formulas.known_mean(
                formulas.by_class(self._pixel_counts[members])["f1"]
            )
            overall["dice"] = formulas.known_mean(self.dice[members])
        else:
            del found["iou"]
        if task is Task.MULTILABEL:
            pairs = zip(self.truth[members].T, self.answers.outputs[members].T, strict=True)
            found["auroc"] = np.array([formulas.auroc(on, ~on, scores) for on, scores in pairs])
            overall["accuracy"] = np.mean(self.truth[members] == self.given[members])
        return overall, found


def _within(
    scope: str, rows: list[Record], client: int | None = None, site: str | None = None
) -> Iterator[Record]:
    for row in rows:
        values = {key: _plain(value) for key, value in row.items() if key != "class"}
        yield {"scope": scope, "client": client, "site": site, "class": row["class"], **values}


def _mean_of(rows: tuple[Record, ...]) -> Record:
    """Counts add up, and a score is the mean of the clients that have it."""

    def of_key(key: str) -> float:
        known = [row[key] for row in rows if not math.isnan(row[key])]
        return sum(known) if key in _COUNTS else statistics.fmean(known or [math.nan])

    return {key: value if key == "class" else of_key(key) for key, value in rows[0].items()}


def _plain(value: float) -> float | None:
    if isinstance(value, int | np.integer):
        return int(value)
    return float(f"{value:.7g}") if math.isfinite(value) else None
