"""Which key of an `.npz`, or of a mapping, holds what."""

import re
from collections.abc import Collection
from typing import NamedTuple

from lightyear_jax.core.errors import InputError
from lightyear_jax.data.dataset import ROLE_NAMES, Role
from lightyear_jax.data.readers import columns

# Ours, Keras's and MedMNIST's. They win over other spellings, and their faults are refused.
_PAIRS = [
    *(("x", "y"), ("x_train", "y_train"), ("train_images", "train_labels")),
    *(("x_val", "y_val"), ("val_images", "val_labels")),
    *(("x_test", "y_test"), ("test_images", "test_labels")),
]
_OURS = [*(key for pair in _PAIRS for key in pair), "site", "patient"]
_SIDES = {"x": "x|images?|imgs?|data|inputs?|features", "y": "y|labels?|targets?|masks?"}


class Keys(NamedTuple):
    """The keys of each role's images and labels, and of `facts`: site, patient and split.

    Attributes:
      guessed: facts under other names than ours. If one does not fit, it is only warned of.
      unread: the other keys that look meant.
    """

    pairs: dict[Role, tuple[str, str]]
    facts: dict[str, str]
    guessed: set[str]
    unread: list[str]

    @property
    def used(self) -> list[str]:
        return [*(key for pair in self.pairs.values() for key in pair), *self.facts.values()]


def understand(names: Collection[str], origin: str) -> Keys:
    for x, y in _PAIRS:
        if (x in names) != (y in names) and not _has_partner(x if x in names else y, names):
            raise InputError(f"{origin} has only one of {x} and {y}. Give both.")
    ordered = [*(n for n in _OURS if n in names), *(str(n) for n in names if n not in _OURS)]
    slots: dict[tuple[Role, str] | None, str] = {}
    facts: dict[str, str] = {}
    for name in ordered:
        slots.setdefault(_slot(name), name)
        if fact := columns.fact_of(name):
            facts.setdefault(fact, name)
    complete = [role for role in Role if (role, "x") in slots and (role, "y") in slots]
    if Role.TRAIN not in complete:
        raise InputError(
            f"{origin} holds {', '.join(ordered) or 'nothing'}. "
            "Give x and y, or MedMNIST's train_images and train_labels."
        )
    pairs = {role: (slots[role, "x"], slots[role, "y"]) for role in complete}
    keys = Keys(pairs, facts, set(facts.values()) - set(_OURS), [])
    hints = re.compile(f"(^|[_-])({'|'.join(ROLE_NAMES)})", re.IGNORECASE)
    meant = (n for n in ordered if _slot(n) or columns.looks_meant(n) or hints.search(n))
    return keys._replace(unread=[name for name in meant if name not in keys.used])


def inputs_among(names: Collection[str]) -> list[str]:
    """The keys of images. Of several roles' images, the last role's."""
    roles = {name: slot[0] for name in names if (slot := _slot(name)) and slot[1] == "x"}
    return [name for name, role in roles.items() if role == max(roles.values())]


def _slot(name: str) -> tuple[Role, str] | None:
    """The role and the side, x or y, of names such as `test_x`, `X_valid` and `images`."""
    for side, words in _SIDES.items():
        if match := re.fullmatch(f"(.*?)(?:{words})(.*)", columns.bare(name)):
            role = ROLE_NAMES.get(match[1] + match[2] or "train")
            if role is not None:
                return role, side
    return None


def _has_partner(name: str, names: Collection[str]) -> bool:
    role, side = _slot(name) or (Role.TRAIN, "x")
    return (role, "y" if side == "x" else "x") in (_slot(str(other)) for other in names)
