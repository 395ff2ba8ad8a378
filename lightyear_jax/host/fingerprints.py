"""Digests of users' code: what it does and the values that it reads, wherever it is written."""

import contextlib
import dataclasses
import functools
import hashlib
import inspect
import re
import sys
import types
from collections.abc import Iterator, Mapping, Set
from typing import Any

import jax
import numpy as np

from lightyear_jax.core import keys

# What Python and Flax keep beside an object's own attributes.
_BOOKKEEPING = re.compile(
    r"__(?!(init|post_init|call)__).*|_(abc|pytree|object)_.*|_state|_parent_ref|_id|_kind|scope"
)


def of(thing: Any) -> str:
    """Comments, line numbers and unrelated definitions do not count."""
    return f"{sys.implementation.cache_tag} {_Walk().digest(thing)[:16]}"


def differ(stored: str | None, found: str | None) -> bool | None:
    """None if that cannot be told, as each release of Python has its own bytecode."""
    if stored is None or found is None or stored.split()[0] != found.split()[0]:
        return None
    return stored != found


class _Walk:
    def __init__(self) -> None:
        self._seen: dict[int, tuple[Any, str]] = {}  # holding an object keeps its id its own

    def digest(self, thing: Any) -> str:
        if thing is None or isinstance(thing, str | bytes | int | float | complex):
            return repr(thing)
        if id(thing) not in self._seen:
            self._seen[id(thing)] = thing, "itself"
            text = repr([self.digest(part) for part in self._parts(thing)])
            self._seen[id(thing)] = thing, hashlib.sha256(text.encode()).hexdigest()
        return self._seen[id(thing)][1]

    def _parts(self, thing: Any) -> list[Any]:
        match thing:
            case Mapping():
                return list(thing.items())
            case Set():
                return sorted(map(self.digest, thing))
            case list() | tuple():
                return list(thing)
            case np.ndarray() | np.generic() | jax.Array():
                return _of_array(thing)
            case types.CodeType():
                return [thing.co_code, thing.co_consts, thing.co_names, thing.co_varnames]
            case functools.partial():
                return [thing.func, thing.args, thing.keywords]
            case types.MethodType():
                return [thing.__func__, thing.__self__]
            case property() | functools.cached_property():
                return [thing.fget if isinstance(thing, property) else thing.func]
            case types.ModuleType():
                return [thing.__name__]
            case type():
                return _of_class(thing)
        if callable(thing) and (wrapped := inspect.unwrap(thing)) is not thing:
            is_own = inspect.isfunction(thing) and not _is_library(
                thing.__globals__.get("__name__")
            )
            return [wrapped, *(_of_function(thing) if is_own else ())]
        return _of_function(thing) if inspect.isfunction(thing) else _of_object(thing)


def _is_library(name: str | None) -> bool:
    package = (name or "").partition(".")[0]
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    is_installed = "site-packages" in file or "dist-packages" in file
    is_known = package in (*sys.stdlib_module_names, "lightyear_jax")
    return (is_installed or is_known) and package != "__main__"  # a notebook's is IPython's


def _of_array(array: Any) -> list[Any]:
    if keys.is_key(array):
        array = jax.random.key_data(array)
    if array.dtype == object:
        return [array.tolist()]
    return [array.shape, str(array.dtype), hashlib.sha256(np.asarray(array).tobytes()).hexdigest()]


def _of_class(cls: type) -> list[Any]:
    if _is_library(cls.__module__):
        return [cls.__qualname__]
    members = _attributes(cls)
    if dataclasses.is_dataclass(cls):
        members.pop("__init__", None)  # it is generated from the fields
    return [cls.__bases__, sorted(members.items())]


def _of_function(function: types.FunctionType) -> list[Any]:
    enclosed = []
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # the variable is not set yet
            enclosed.append(cell.cell_contents)
    if _is_library(function.__globals__.get("__name__")):  # such as nn.initializers.normal(0.1)
        return [function.__qualname__, enclosed]
    names = sorted(set(_names(function.__code__)))
    read = [function.__globals__[name] for name in names if name in function.__globals__]
    modules = [one for one in (*read, *enclosed) if inspect.ismodule(one)]
    read += [
        vars(module)[name]
        for module in modules
        if not _is_library(module.__name__)
        for name in names
        if name in vars(module)
    ]
    return [function.__code__, function.__defaults__, function.__kwdefaults__, enclosed, read]


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _names(inner)


def _of_object(thing: Any) -> list[Any]:
    cls, leaves = type(thing), jax.tree.leaves(thing)
    is_tree = not (len(leaves) == 1 and leaves[0] is thing)
    if is_tree or dataclasses.is_dataclass(cls) or not _is_library(cls.__module__):
        slots = [
            getattr(thing, name, None) for name in vars(cls).get("__slots__", ()) if not is_tree
        ]
        return [cls, _attributes(thing), leaves if is_tree else slots]
    return [cls, getattr(thing, "__name__", None) if " at 0x" in repr(thing) else repr(thing)]


def _attributes(thing: Any) -> dict[str, Any]:
    found = getattr(thing, "__dict__", {}).items()
    return {name: value for name, value in found if not _BOOKKEEPING.fullmatch(str(name))}
