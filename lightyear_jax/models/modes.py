"""Telling a model whether it is training, in whichever way its author listens."""

import dataclasses
import inspect
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from typing import Any

import flax.linen as nn


def flags(names: Collection[str], train: bool) -> dict[str, bool]:
    """The values of those `names` that stand for the mode."""
    known = {"train": train, "training": train, "is_training": train, "deterministic": not train}
    return {name: value for name, value in known.items() if name in names}


def evaluated(names: Collection[str]) -> dict[str, bool]:
    """The same for evaluation, with BatchNorm's own flag."""
    return flags(names, False) | {name: True for name in names if name == "use_running_average"}


def arguments(call: Callable[..., Any], train: bool) -> dict[str, bool]:
    """The keywords by which `call` is told the mode."""
    return flags(inspect.signature(call).parameters, train)


def with_fields(module: nn.Module, train: bool) -> nn.Module:
    """`module`, with the mode in those of its fields that stand for it."""
    fields: dict[str, Any] = flags(_boolean_fields(module), train)
    return module.clone(**fields) if fields else module


def evaluating(only: Collection[str] | None = None) -> AbstractContextManager[Any]:
    """Meanwhile all linen layers, or those at the paths `only`, evaluate, however they are called.

    Otherwise a prediction would be random, or would depend on the rest of its batch.
    """

    def intercept(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        if only and not (context.module.scope and "/".join(context.module.path) in only):
            return method(*args, **kwargs)

        for name, value in evaluated(_boolean_fields(context.module)).items():
            object.__setattr__(context.module, name, value)  # `apply` works on its own copy
        if only or type(context.module).__module__.startswith("flax."):
            names = list(inspect.signature(context.orig_method).parameters)
            told = evaluated(names)
            args = [
                told.get(name, arg) if isinstance(arg, bool) else arg
                for arg, name in zip(args, [*names, *[""] * len(args)], strict=False)
            ]
            kwargs = {k: told.get(k, v) if isinstance(v, bool) else v for k, v in kwargs.items()}
        return method(*args, **kwargs)

    return nn.intercept_methods(intercept)


def _boolean_fields(module: nn.Module) -> list[str]:
    names = (field.name for field in dataclasses.fields(module))
    return [name for name in names if isinstance(getattr(module, name, None), bool)]
