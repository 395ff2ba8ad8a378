"""SIGINT and SIGTERM ask a run to save and stop. A second signal stops it at once."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn


def stop(number: int) -> NoReturn:
    """Leave as the signal would have: with status 130 or 143."""
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)


@contextmanager
def deferred_signals(enabled: bool) -> Iterator[list[int]]:
    """A list that gains the number of a stop signal when one arrives."""
    received: list[int] = []

    def note(number: int, frame: Any) -> None:
        if received:
            stop(number)
        received.append(number)

    on_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if enabled and on_main_thread else ()
    previous = {number: signal.signal(number, note) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
