"""Deciding which arrays XLA's CPU backend stores."""

import functools
from collections.abc import Callable
from typing import TypeVar, cast

import jax
from jax.experimental.xla_metadata import set_xla_metadata

from lightyear_jax.core.trees import Tree

F = TypeVar("F", bound=Callable[..., Tree])


def apart(static: int = 0) -> Callable[[F], F]:
    """Compile a function on its own, so that its arguments and results are stored.

    Left alone, XLA fuses a producer into its reader, and so computes it again for every tap that
    reads it. JAX 0.10 drops an `optimization_barrier` before it fuses, but never enters a call
    that may not be inlined. The first `static` arguments are hashable constants.
    """

    def decorate(fn: F) -> F:
        jitted = jax.jit(fn, static_argnums=range(static))

        @functools.wraps(fn)
        def called(*arguments: Tree) -> Tree:
            return set_xla_metadata(jitted(*arguments), inlineable="false")

        return cast(F, called)

    return decorate
