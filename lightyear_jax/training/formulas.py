"""Each score's formula, once. They take NumPy's arrays or JAX's, and give NaN for no value.

A round's scores are compiled, and a finished run's scores by site and class are taken on the host.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Values = Any


def ratio(above: Values, below: Values) -> Values:
    xp = _namespace(below)
    return above / xp.where(below > 0, below, xp.nan)


def known_mean(values: Values, axis: int = 0) -> Values:
    """Without the NaNs."""
    xp = _namespace(values)
    return ratio(xp.nansum(values, axis), xp.sum(~xp.isnan(values), axis))


def by_class(counts: Values) -> dict[str, Values]:
    """From [..., 3, classes] counts of how often each is rightly predicted, true, and predicted."""
    hits, true, given = (counts[..., row, :] for row in range(3))
    return {
        "precision": ratio(hits, given),
        "recall": ratio(hits, true),
        "f1": ratio(2 * hits, true + given),
        "iou": ratio(hits, true + given - hits),
    }


def dice(counts: Values) -> Values:
    """[masks], from their counts: the mean over the foreground classes that each has or is given.

    It is 1 where there are none, unless every pixel is ignored.
    """
    xp = _namespace(counts)
    mean = known_mean(by_class(counts)["f1"][:, 1:], axis=1)
    return xp.where(xp.isnan(mean) & counts[:, 1].any(1), 1, mean)


def auroc(members: Values, others: Values, scores: Values) -> Values:
    """P(a member outranks another), from [n] flags of each. Ties count half."""
    xp = _namespace(scores)
    ranked = xp.sort(xp.where(others, scores, xp.inf))
    below = sum(xp.searchsorted(ranked, scores, side=side) for side in ("left", "right"))
    return ratio(xp.where(members, ratio(below, 2 * others.sum()), 0).sum(), members.sum())


def by_target(errors: Values, targets: Values, real: Values) -> dict[str, Values]:
    """From [n, targets] errors and true values, of which the rows `real` count."""
    xp = _namespace(errors)

    def mean(values: Values) -> Values:
        return ratio(xp.where(real[:, None], values, 0).sum(0), real.sum())

    targets = targets - targets[:1]  # so that equal targets cancel exactly
    squared, variance = mean(errors**2), mean((targets - mean(targets)[None]) ** 2)
    found = {"mae": mean(abs(errors)), "rmse": squared**0.5, "bias": mean(errors)}
    return found | {"r2": 1 - ratio(squared, variance)}


def _namespace(values: Values) -> Any:
    return jnp if isinstance(values, jax.Array) else np
