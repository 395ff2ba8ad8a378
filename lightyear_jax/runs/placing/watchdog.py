"""Telling CPU devices that are deadlocked from those that wait for a slow one."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

_IDLE_SECONDS = 120
_LOOKS = 12  # counted, so that the time for which a process is suspended is not taken for idling
_LEAST_WORK = 0.05  # CPU seconds


@contextmanager
def watching() -> Iterator[None]:
    """End the process if no device does any work for long. A deadlocked XLA cannot be unwound."""
    done, caller = threading.Event(), threading.current_thread()

    def watch() -> None:
        work, idle = -1.0, 0
        while not done.wait(_IDLE_SECONDS / _LOOKS):
            now = _work(caller)
            work, idle = (now, 0) if abs(now - work) > _LEAST_WORK else (work, idle + 1)
            if idle == _LOOKS:
                print(
                    f"error: the CPU's devices have done no work for {_IDLE_SECONDS} s, so they "
                    "are deadlocked. Set compute.devices = 1; the run resumes from its checkpoint.",
                    file=sys.stderr,
                    flush=True,
                )
                os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        done.set()


def _work(caller: threading.Thread) -> float:
    """The CPU seconds of XLA's threads and the caller's. Others may only draw a progress bar."""
    others = {thread.native_id for thread in threading.enumerate() if thread is not caller}
    threads = psutil.Process().threads()
    return float(sum(one.user_time + one.system_time for one in threads if one.id not in others))
