"""Whether two cells can be told apart, by the paired t-test over their seeds."""

import statistics
from collections.abc import Mapping
from typing import Any, TypeVar

T = TypeVar("T")
BySeed = Mapping[int, float]
LEVEL = 0.05


def paired_test(ours: BySeed, theirs: BySeed) -> Any:
    """SciPy's result, or None unless the differences vary."""
    from scipy import stats  # slow to import

    pairs = [(ours[seed], theirs[seed]) for seed in ours if seed in theirs]
    differences = [a - b for a, b in pairs]
    # Scores are float32, so a smaller spread is only their rounding.
    if pairs and max(differences) - min(differences) > 1e-6 * max(map(abs, ours.values())):
        return stats.ttest_rel(*zip(*pairs, strict=True))
    return None


def best_of(merits: Mapping[T, BySeed]) -> list[T]:
    """The one of highest mean, and then those that cannot be told from it.

    One alone is no best. Where none has two seeds there is no test, and only the highest counts.
    """
    means = {name: statistics.fmean(own.values()) for name, own in merits.items() if own}
    if len(merits) < 2 or not means:
        return []
    top, has_seeds = max(means, key=means.__getitem__), max(map(len, merits.values())) > 1

    def is_level(name: T) -> bool:
        if len(merits[name].keys() & merits[top].keys()) < 2 and has_seeds:
            return True
        test = paired_test(merits[name], merits[top])
        return bool(means[name] == means[top] or (test is not None and test.pvalue >= LEVEL))

    return [top, *(name for name in means if name != top and is_level(name))]
