"""Users' code: loading `file.py:name` and `package.module:name`, and blaming the right line."""

import hashlib
import importlib
import inspect
import re
import sys
import traceback
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from lightyear_jax.core.errors import InputError, suggest
from lightyear_jax.host import fingerprints

FROM_PYTHON = "<passed from Python>"
_user_files: set[str] = set()
_first_seen: dict[int, tuple[Any, str]] = {}  # holding an object keeps its id its own


@dataclass(frozen=True)
class Own:
    """A user's function, as the value of a key. Two are equal only if they would trace alike.

    Attributes:
      reference: its `file.py:name`, or `FROM_PYTHON`.
    """

    noun: ClassVar[str] = "file.py:function"

    reference: str
    function: Any = field(compare=False)
    _version: tuple[int, str] = field(repr=False)

    @classmethod
    def of(cls, value: Any, key: str) -> "Own":
        if isinstance(value, str):
            function = load(value, key)
            return cls(value, function, (id(function), ""))
        return cls(FROM_PYTHON, value, (id(value), fingerprints.of(value)))

    def __str__(self) -> str:
        function = self.function.func if isinstance(self.function, partial) else self.function
        written = self.reference.partition(".py:")[2] or getattr(function, "__name__", "own")
        return re.sub(r"\W", "", written)


def is_reference(name: str) -> bool:
    return ":" in name or name.endswith(".py")


def load(reference: str, key: str) -> Any:
    """What `reference` names. `key` is the config key that held it."""
    where, _, name = reference.rpartition(":")
    if not where or not name.isidentifier():
        raise InputError(f"{key} = {reference!r} names no factory. Write it as file.py:factory.")
    module = _module(where, key)
    if getattr(module, name, None) is None:
        own = [n for n, v in vars(module).items() if inspect.getmodule(v) is module]
        raise InputError(f"{key}: {where} defines no function {name}. {suggest(name, own)}")
    return getattr(module, name)


def fingerprint(reference: str, key: str) -> str:
    """Of the code as it was first loaded. What it later writes into its globals is no edit."""
    thing = load(reference, key)
    if id(thing) not in _first_seen:
        _first_seen[id(thing)] = thing, fingerprints.of(thing)
    return _first_seen[id(thing)][1]


def source_file(reference: str, key: str) -> Path:
    return Path(_module(reference.rpartition(":")[0], key).__file__ or "")


def signature_of(factory: Callable[..., Any]) -> inspect.Signature:
    """A class's is that of its `__init__`, which a metaclass such as NNX's would hide."""
    return inspect.signature(
        partial(factory.__init__, None) if inspect.isclass(factory) else factory
    )


def required(function: Callable[..., Any]) -> list[str]:
    """The names of its parameters that have no default."""
    return [
        name
        for name, one in signature_of(function).parameters.items()
        if one.default is one.empty and one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)
    ]


def accepts(function: Callable[..., Any], arguments: Sequence[str]) -> bool:
    """Whether it can be called with that many."""
    try:
        signature_of(function).bind(*arguments)
    except TypeError:
        return False
    return True


def call(factory: Callable[..., Any], arguments: Mapping[str, Any], section: str) -> Any:
    """`factory(**arguments)`, where the arguments come from the config table `section`."""
    signature = signature_of(factory)
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise InputError(
            f"The {section}'s factory cannot be called with ({', '.join(arguments)}): {error}. "
            f"It takes ({', '.join(signature.parameters)}). Change it, or the [{section}] keys."
        ) from None
    with blame_user_code():
        return factory(**arguments)


@contextmanager
def blame_user_code() -> Iterator[None]:
    """Turn an exception that passed through a user's file into a message with their line."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        places = [(f.filename, f.lineno) for f in frames if f.filename in _user_files]
        if isinstance(error, SyntaxError) and error.filename in _user_files:
            places.append((error.filename, error.lineno))
        if not places:
            raise
        file, line = places[-1]
        reason = next(iter(str(error).splitlines()), "")
        raise InputError(f"{file}:{line}: {type(error).__name__}: {reason}") from error


def _module(where: str, key: str) -> types.ModuleType:
    if not where.endswith(".py"):
        try:
            module = importlib.import_module(where)
        except ImportError as error:
            raise InputError(
                f"{key}: cannot import {where} ({error}). Install it, or name a .py file."
            ) from error
        _user_files.add(module.__file__ or "")
        return module
    path = Path(where)
    if not path.is_file():
        raise InputError(f"{key}: there is no file {path}. Correct the path.")
    # Naming the module by its content reloads an edited file, and reuses an unchanged one.
    source = path.read_bytes()
    name = f"lightyear_user_{hashlib.sha256(bytes(path) + source).hexdigest()[:16]}"
    if name not in sys.modules:
        module = sys.modules[name] = types.ModuleType(name)
        module.__file__ = str(path)
        _user_files.add(str(path))
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))  # the file may import its siblings
        try:
            with blame_user_code():
                exec(compile(source, path, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
