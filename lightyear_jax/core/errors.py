"""The one error that bad input raises, and helpers for wording it."""

import difflib
import warnings
from collections.abc import Iterable


class InputError(ValueError):
    """Input was refused. The message names the cause and the remedy."""


def warn(message: str) -> None:
    warnings.warn(message, stacklevel=2)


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


def human_bytes(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.1f} TB" if count < 1e6 else f"{count:.1e} TB"
