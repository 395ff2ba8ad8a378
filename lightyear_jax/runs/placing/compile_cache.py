"""JAX's cache of compiled programs on disk, and which of its programs can be trusted."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache

from lightyear_jax.host import machine

_COLLECTIVE = re.compile(r" (all-(gather|reduce|to-all)|collective-\w+|reduce-scatter)\(")
_KEEPS_ORDER = jax.__version_info__ >= (0, 12, 1)


def turn_on() -> None:
    """Keep compiled programs in our cache folder, unless the user has placed them already."""
    if getattr(jax.config, "jax_compilation_cache_dir", None):
        return
    with suppress(OSError):  # programs in another user's folder could run anything
        jax.config.update("jax_compilation_cache_dir", str(machine.private_cache("compiled")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)


def compiled(lowered: Any, options: dict[str, Any]) -> Any:
    """`lowered.compile(options)`, afresh if the cache's copy could mix up the devices' messages.

    An older XLA that loads a CPU program forgets to order the collectives inside a loop or branch
    with those outside. Two devices can then meet in different ones, and crash, hang, or swap two
    arrays in silence.
    """
    events: list[str] = []
    with _listening(lambda event, **_: events.append(event)):
        program = lowered.compile(options or None)
    is_loaded = "/jax/compilation_cache/cache_hits" in events
    if _KEEPS_ORDER or not is_loaded or jax.default_backend() != "cpu":
        return program
    if not _COLLECTIVE.search(program.as_text().rpartition("\nENTRY ")[0]):
        return program
    with _turned_off():  # any new option, or JAX hands back the program that it holds in memory
        return lowered.compile(options | {"xla_embed_ir_in_executable": False})


@contextmanager
def _listening(listener: Callable[..., None]) -> Iterator[None]:
    jax.monitoring.register_event_listener(listener)
    try:
        yield
    finally:
        jax.monitoring.unregister_event_listener(listener)


@contextmanager
def _turned_off() -> Iterator[None]:
    def switch(on: bool) -> None:
        jax.config.update("jax_enable_compilation_cache", on)
        compilation_cache.reset_cache()

    switch(False)
    try:
        yield
    finally:
        switch(True)
