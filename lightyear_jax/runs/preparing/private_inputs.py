"""Keeping clients' data out of everything beside the noised updates that a model depends on.

One client's data may decide whether a run that states an ε is refused, but not what it computes.
"""

from collections.abc import Callable

import numpy as np

from lightyear_jax.config.resolved import Config
from lightyear_jax.core.errors import InputError
from lightyear_jax.core.tasks import Task
from lightyear_jax.data import leaks, statistics
from lightyear_jax.data.dataset import Dataset, Rows
from lightyear_jax.data.options import DataOptions
from lightyear_jax.data.partitions import PARTITIONS
from lightyear_jax.data.scales import FLOATS, of_type
from lightyear_jax.data.splits import Assignment
from lightyear_jax.data.statistics import Scales

_UNCOVERED = "which epsilon would not cover"


def white(dataset: Dataset) -> int | None:
    """The value of white, where the data's type or window declares it."""
    is_guessed = FLOATS in dataset.coding.get("scales", ())
    return None if is_guessed else dataset.white or of_type(dataset.x.dtype, None)


def scales(options: DataOptions, dataset: Dataset, known: Scales) -> Scales:
    """Those of the config or of pretrained weights; for pixels, else half of white."""
    if dataset.task is Task.REGRESSION and known.targets is None:
        raise InputError(
            f"The targets would be standardised by their exact mean and deviation, {_UNCOVERED}. "
            "Set data.target_mean and data.target_std from what is publicly known."
        )
    declared, guessed = white(dataset), dataset.white
    if dataset.inputs == "tokens" or (known.inputs is not None and declared == guessed):
        return known
    if declared is None and (options.mean is None or options.std is None):
        raise InputError(
            f"The inputs would be standardised by their exact mean and deviation, {_UNCOVERED}. "
            "Set data.mean and data.std from what is publicly known, in the inputs' own units."
        )
    if declared is None and guessed and guessed > 1 and not statistics.are_raw(options):
        raise InputError(
            f"Only the clients' pixels tell that white is {guessed}, {_UNCOVERED}. "
            f"Give data.mean and data.std on that scale, such as {guessed / 2:g} for both."
        )
    halves = np.full((2, dataset.x.shape[-1]), (declared or 1) / 2)
    return known._replace(inputs=statistics.chosen(halves, options, declared))


def check(config: Config, dataset: Dataset, assignment: Assignment) -> None:
    """Refuse data whose shape, or whose reading, would be another without one of the clients."""
    options = config.data
    compromises = dataset.compromises | dict(filter(None, [leaks.at_several_sites(dataset)]))
    is_declared = FLOATS not in dataset.coding.get("scales", [FLOATS]) and options.window != "none"
    if is_declared and not dataset.white and (config.model.head.pretrained or not white(dataset)):
        compromises["The pixels use only some of their bits"] = "Set data.bits."
    for cause, remedy in compromises.items():
        raise InputError(
            f"{cause}, so one client's data could change how the others' is read, {_UNCOVERED}. "
            + remedy
        )
    is_dealt = not isinstance(options.partition, str) or options.partition in PARTITIONS
    if options.holdout and not is_dealt:
        raise InputError(
            f"data.holdout is drawn from all clients' samples at once, {_UNCOVERED}. Unset it."
        )
    hands = assignment.clients
    public = np.setdiff1d(np.arange(len(dataset.y)), np.concatenate(hands))

    def lone(kinds_in: Callable[[Rows], Rows]) -> Rows:
        """The kinds that one client alone has, and no sample outside the clients."""
        kinds, holders = np.unique(np.concatenate([*map(kinds_in, hands)]), return_counts=True)
        return np.setdiff1d(kinds[holders == 1], kinds_in(public))

    if not options.classes and dataset.task not in (Task.REGRESSION, Task.NEXT_TOKEN):
        for code in lone(lambda rows: _classes_in(dataset, rows)):
            raise InputError(
                f"One client alone has the class {dataset.classes[code]}, so the model's outputs "
                f"would show it, {_UNCOVERED}. List all possible classes as data.classes."
            )
    if "columns" in dataset.coding:
        flags = _categories(dataset)
        for place in lone(lambda rows: np.flatnonzero(dataset.x[rows].any((0, 1, 2)))):
            if flags[place]:
                raise InputError(
                    f"One client alone has {flags[place]}, so the model's inputs would show it, "
                    f"{_UNCOVERED}. Merge it with another category, or give the column as numbers."
                )
    if dataset.inputs == "tokens":
        held = dataset.x
        if dataset.task is Task.NEXT_TOKEN:
            held = np.hstack([held, np.where(dataset.y < len(dataset.classes), dataset.y, held)])
        for token in lone(lambda rows: np.unique(held[rows])):
            _check_token(config, dataset, int(token))


def _classes_in(dataset: Dataset, rows: Rows) -> Rows:
    y = dataset.y[rows]
    if dataset.task is Task.MULTILABEL:
        return np.flatnonzero(y.any(0))
    return np.flatnonzero(np.bincount(y.ravel())[: len(dataset.classes)])


def _categories(dataset: Dataset) -> list[str | None]:
    """What each feature flags, unless it is a number."""
    return [
        category and f"{header} = {category}"
        for header, categories in dataset.coding["columns"].items()
        for category in categories or [None]
    ]


def _check_token(config: Config, dataset: Dataset, token: int) -> None:
    """An alphabet has a place for each letter, and a vocabulary for all up to the last token."""
    if alphabet := dataset.coding.get("alphabet"):
        raise InputError(
            f"One client alone has the letter {alphabet[token]!r}, so the alphabet would show it, "
            f"{_UNCOVERED}. Replace that letter, or give the texts as tokens."
        )
    if token == dataset.coding["vocabulary"] - 1 and "model.vocab_size" not in config.given:
        raise InputError(
            f"One client alone has the last token, {token}, so the model's size would show it, "
            f"{_UNCOVERED}. Set model.vocab_size."
        )
