"""The `lightyear` command. It imports JAX only once the arguments are known to be sound."""

import argparse
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from lightyear_jax.cli import streams
from lightyear_jax.cli.arguments import new_parser
from lightyear_jax.core.errors import InputError


def main(argv: Sequence[str] | None = None) -> int:
    parser = new_parser()
    # Overrides may follow a flag, which argparse alone does not allow.
    arguments, later = parser.parse_known_args(argv)
    if later and (not hasattr(arguments, "words") or any(word.startswith("-") for word in later)):
        parser.error(f"unrecognized arguments: {' '.join(later)}")
    with warnings.catch_warnings(), streams.unbreakable():
        warnings.showwarning = _warning_printer()
        try:
            return _dispatch(arguments, later)
        except InputError as error:
            return _fail(f"error: {error}", 2)
        except MemoryError:
            return _fail("error: out of memory. Use less data or fewer clients.", 2)
        except KeyboardInterrupt:
            return _fail("Stopped. The same command resumes.", 130)
        except OSError as error:
            where = error.filename or getattr(arguments, "out", "a file")
            return _fail(
                f"error: cannot write {where}: {error.strerror}. Free some space or mend the "
                "permissions; the same command then resumes from the last checkpoint.",
                1,
            )


def _dispatch(arguments: argparse.Namespace, later: list[str]) -> int:
    from lightyear_jax.cli import commands, listing, using

    if arguments.command == "list":
        return listing.show(arguments.topic)
    if arguments.command == "report":
        return commands.report(**{k: v for k, v in vars(arguments).items() if k != "command"})
    if arguments.command == "predict":
        return using.predict(arguments.folder, arguments.inputs, arguments.client, arguments.out)
    if arguments.command == "export":
        return using.export(arguments.folder, arguments.client, arguments.out)
    words = [*arguments.words, *later]
    names_file = words and ("=" not in words[0] or os.path.isfile(words[0]))  # noqa: PTH113
    file, overrides = (words[0], words[1:]) if names_file else (None, words)
    if arguments.command == "check":
        return commands.check(file, overrides)
    if arguments.command == "run":
        return commands.run(file, overrides, arguments.out)
    if file is None:
        raise InputError("sweep needs a file. Write: lightyear sweep SWEEP.toml --out DIR")
    return commands.sweep(file, overrides, arguments.out, arguments.shard)


def _warning_printer() -> Any:
    shown = set()

    def show(message: Warning | str, *_: Any, **__: Any) -> None:
        if str(message) not in shown:
            shown.add(str(message))
            print(f"warning: {message}", file=sys.stderr)

    return show


def _fail(message: str, status: int) -> int:
    print(message, file=sys.stderr)
    return status
