"""The one error that bad input raises, and helpers for wording it."""

import difflib
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import humanize

_is_stored = ContextVar("is_stored", default=False)


class InputError(ValueError):
    """Input was refused. The message names the cause and the remedy.

    >>> from lightyear_jax import run
    >>> run({"method.name": "fedagv"})
    Traceback (most recent call last):
    lightyear_jax.core.errors.InputError: method.name = 'fedagv' is unknown. Did you mean fedavg?
    """


def warn(message: str) -> None:
    warnings.warn(message, stacklevel=2)


def refuse_new(message: str) -> None:
    """Refuse to begin a run that would not be the one meant. A stored one opens, with a warning."""
    if not _is_stored.get():
        raise InputError(message)
    warn(message)


@contextmanager
def for_stored_run(is_stored: bool = True) -> Iterator[None]:
    token = _is_stored.set(is_stored)
    try:
        yield
    finally:
        _is_stored.reset(token)


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the closest of `choices`, or all of them if none is close."""
    choices = list(choices)
    if close := difflib.get_close_matches(word.lower(), choices, n=1):
        return f"Did you mean {close[0]}?"
    return f"Choose from: {', '.join(choices)}." if choices else "Remove it."


def spelled(word: str, choices: Iterable[str]) -> str | None:
    """The choice that `word` spells, whatever its case and hyphens: NTK-DFL is ntk_dfl."""

    def letters(text: str) -> str:
        return "".join(filter(str.isalnum, text.lower()))

    if "/" in word:
        return None
    return next((choice for choice in choices if letters(choice) == letters(word)), None)


def human_time(seconds: float) -> str:
    """In the largest unit of which it is at least one."""
    units = {"d": 86_400, "h": 3600, "min": 60}
    name, length = next(((n, s) for n, s in units.items() if seconds > 0.999 * s), ("s", 1))
    return f"{float(f'{seconds / length:.3g}'):g} {name}"


def human_bytes(count: float) -> str:
    return humanize.naturalsize(count, format="%.3g")


@contextmanager
def refusing(remedy: str) -> Iterator[None]:
    """Turn a failed assertion of chex into an `InputError` that starts with `remedy`."""
    try:
        yield
    except AssertionError as error:
        found = " ".join(str(error).partition("failed: ")[2].split())
        raise InputError(f"{remedy} ({found[:400]})") from None
