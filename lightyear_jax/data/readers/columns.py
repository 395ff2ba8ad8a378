"""What people call the site, the patient and the split, in a manifest or an `.npz`."""

import re
from collections.abc import Iterable

from lightyear_jax.core.errors import InputError
from lightyear_jax.data.dataset import ROLE_NAMES, Role

_WORDS = {
    "site": ("site", "center", "centre", "hospital", "client", "institution"),
    "patient": ("patient", "subject", "participant"),
    "split": ("split", "fold", "subset", "set", "partition"),
}
_HINTS = re.compile(
    "site|cent(er|re)|hospital|client|institution|patient|subject|participant|split|fold(?!er)"
    "|subset|partition|^(set|pid|mrn|(case|study|lesion|group|user|writer)(s|ids?)?)$"
)


def bare(name: str) -> str:
    """Without case, spaces or punctuation."""
    return re.sub(r"[\W_]", "", name.lower())


def fact_of(name: str) -> str | None:
    """site, patient or split, for names such as `Patient ID` and `sites`."""
    word = re.sub("(id|name|number|no)?s?$", "", bare(name))
    return next((fact for fact, words in _WORDS.items() if word in words), None)


def looks_meant(name: str) -> bool:
    """Whether its author may expect it to shape the clients or the splits."""
    return bool(_HINTS.search(bare(name)))


def role_of(split: str, place: str) -> Role:
    if split.lower() not in ROLE_NAMES:
        raise InputError(f"{place}: the split is {split!r}. Write train, validation or test.")
    return ROLE_NAMES[split.lower()]


def are_splits(values: Iterable[str]) -> bool:
    return all(value.lower() in ROLE_NAMES for value in set(values))
