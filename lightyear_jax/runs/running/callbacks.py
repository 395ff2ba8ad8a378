"""A user's function, which is shown each evaluation and may stop the run."""

import contextlib
import copy
from collections.abc import Callable
from typing import Any

from lightyear_jax.core.errors import InputError
from lightyear_jax.host import plugins
from lightyear_jax.runs.placing import devices
from lightyear_jax.runs.storing.folder import Record

Callback = Callable[[Record], object]
_GO_ON, _STOP, _RAISED = range(3)


def check(callback: Any) -> None:
    fits = callable(callback)
    with contextlib.suppress(ValueError):  # some built-in functions do not tell their arguments
        fits = fits and plugins.accepts(callback, ["metrics"])
    if callback is not None and not fits:
        raise InputError(
            f"The callback is {callback!r:.60}. Give a function of one argument, a round's metrics."
        )


def stops(callback: Callback, line: Record, save: Callable[[], None]) -> bool:
    """Whether it returns True on any host. If it raises, all hosts `save` first."""
    wish = _RAISED
    try:
        answer = callback(copy.deepcopy(line))
        # What a logger happens to return, such as a count of bytes, is no wish to stop.
        is_flag = getattr(answer, "dtype", type(answer)) == bool  # noqa: E721
        wish = _STOP if is_flag and answer else _GO_ON
    finally:
        if (wish := devices.largest(wish)) == _RAISED:
            save()
    if wish == _RAISED:
        raise RuntimeError("The callback raised on another host. The run is saved.")
    return wish == _STOP
