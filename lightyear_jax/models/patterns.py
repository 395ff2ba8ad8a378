"""From the patterns of `model.frozen` and `model.personal` to the model that a run trains."""

import functools
from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase
from itertools import accumulate

from lightyear_jax.core import trees
from lightyear_jax.core.errors import InputError
from lightyear_jax.models.adapter import Model
from lightyear_jax.models.divided import Divided, Names
from lightyear_jax.models.low_rank import LowRank

Patterns = tuple[str, ...]
_MOST_LISTED = 70


@functools.lru_cache(maxsize=96)  # compiled rounds are found again by the identity of their model
def adapted(base: Model, frozen: Patterns, rank: int | None) -> Model:
    """With adapters of `rank` beside its frozen layers."""
    if rank is None:
        return base
    model = LowRank(base, _frozen(base, frozen), rank)
    if _parameters(model) == _parameters(base):
        raise InputError(
            "model.lora adapts the frozen dense and convolution layers of a linen model, and there "
            "are none. Set model.frozen; in an NNX model, use nnx.LoRA instead."
        )
    return model


@functools.lru_cache(maxsize=96)
def divided(
    base: Model,
    frozen: Patterns,
    personal: Patterns,
    rank: int | None,
    kept_by_rule: Names,
    fixes_norms: bool = True,
) -> Model:
    if not (frozen or personal or rank or kept_by_rule):
        return base
    fixed = _frozen(base, frozen)
    if norms := _frozen_norms(base, frozen, fixed) if fixes_norms else {}:
        base, fixed = base.with_fixed_norms(frozenset(norms)), fixed.union(*norms.values())
    model = adapted(base, frozen, rank)
    own = matching(personal, trees.named_leaves(model.shapes), "model.personal")
    if both := fixed & own:
        path = _path(min(both))
        raise InputError(
            f"{path} is both frozen and personal. Leave it out of one, as with '!{path}'."
        )
    own |= kept_by_rule - fixed
    if not _parameters(model) - fixed:
        raise InputError(
            "model.frozen leaves nothing to train. Leave a layer out, as with '!head'."
        )
    if not _parameters(model) - fixed - own:
        raise InputError(
            "Every parameter that is trained is personal, so nothing is left to send. Share a "
            "layer, or use method.name = local without model.personal."
        )
    return Divided(model, fixed, own)


def matching(patterns: Sequence[str], leaves: Collection[str], key: str) -> Names:
    """The leaves whose path, or a layer around it, fits. A later `!pattern` takes some back."""
    found: Names = frozenset()
    for pattern in patterns:
        fits = frozenset(name for name in leaves if _fits(name, pattern.removeprefix("!")))
        if not any(map(_is_parameter, fits)) and not (fits and pattern.startswith("!")):
            raise InputError(f"{key}: {pattern!r} matches no parameter. {_existing(leaves)}")
        if pattern.startswith("!") and not fits & found:
            raise InputError(
                f"{key}: {pattern!r} has nothing to leave out. Put a wider pattern before it, "
                "such as '*'."
            )
        found = found - fits if pattern.startswith("!") else found | fits
    return found


def _frozen(model: Model, patterns: Patterns) -> Names:
    leaves = matching(patterns, trees.named_leaves(model.shapes), "model.frozen")
    return frozenset(filter(_is_parameter, leaves))


def _frozen_norms(model: Model, patterns: Patterns, fixed: Names) -> dict[str, Names]:
    """The statistics of each frozen BatchNorm layer, by its path.

    They are frozen if all of the layer's parameters are `fixed`, unless a pattern decides for them.
    """
    found = {}
    for layer, leaves in model.batch_norms.items():
        parameters = frozenset(filter(_is_parameter, leaves))
        statistics, is_frozen = leaves - parameters, bool(parameters) and parameters <= fixed
        for pattern in patterns:
            if any(_fits(name, pattern.removeprefix("!")) for name in statistics):
                is_frozen = not pattern.startswith("!")
        if is_frozen:
            found[layer] = statistics
    return found


def _parameters(model: Model) -> Names:
    return frozenset(filter(_is_parameter, trees.named_leaves(model.shapes)))


def _is_parameter(name: str) -> bool:
    return name.startswith("params/")


def _path(name: str) -> str:
    return name.partition("/")[2]


def _fits(name: str, pattern: str) -> bool:
    layers = accumulate(_path(name).split("/"), "{}/{}".format)
    return any(fnmatchcase(layer, pattern.strip().rstrip("/")) for layer in layers)


def _existing(leaves: Collection[str]) -> str:
    """Every path, or else the layers at the greatest depth whose list is short."""
    paths = sorted(_path(name).split("/") for name in leaves if _is_parameter(name))
    for depth in range(max(map(len, paths)), 0, -1):
        listed = list(dict.fromkeys("/".join(path[:depth]) for path in paths))
        if len(listed) <= _MOST_LISTED:
            break
    return f"The paths are, or begin with: {', '.join(listed)}."
