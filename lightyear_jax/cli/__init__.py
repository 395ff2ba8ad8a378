"""The `lightyear` command. It imports JAX only once the arguments are known to be sound."""

import argparse
import os
import re
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lightyear_jax import __version__
from lightyear_jax.core.errors import InputError

_STATUSES = """exit status: 0 done (a diverged run too); 1 a sweep's cell failed, or the disk did;
2 refused input; 130 or 143 stopped, and the same command resumes"""


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    # Overrides may follow a flag, which argparse alone does not allow.
    arguments, later = parser.parse_known_args(argv)
    if later and (not hasattr(arguments, "words") or any(word.startswith("-") for word in later)):
        parser.error(f"unrecognized arguments: {' '.join(later)}")
    with warnings.catch_warnings():
        warnings.showwarning = _warning_printer()
        try:
            return _dispatch(arguments, later)
        except InputError as error:
            return _fail(f"error: {error}", 2)
        except MemoryError:
            return _fail("error: out of memory. Use less data or fewer clients.", 2)
        except KeyboardInterrupt:
            return _fail("Stopped. The same command resumes.", 130)
        except BrokenPipeError:  # such as `lightyear list | head`
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 0
        except OSError as error:
            where = error.filename or getattr(arguments, "out", "a file")
            return _fail(
                f"error: cannot write {where}: {error.strerror}. Free some space or mend the "
                "permissions; the same command then resumes from the last checkpoint.",
                1,
            )


def _dispatch(arguments: argparse.Namespace, later: list[str]) -> int:
    from lightyear_jax.cli import commands
    from lightyear_jax.report.write import report

    if arguments.command == "list":
        return commands.list_everything(arguments.topic)
    if arguments.command == "report":
        layout = (arguments.rows, arguments.columns, arguments.best)
        report(arguments.folder, arguments.metric, arguments.target, *layout)
        return 0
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


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="lightyear", description="Simulate federated learning in JAX.", epilog=_STATUSES
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, usage: str, help: str) -> argparse.ArgumentParser:
        added = commands.add_parser(
            name, usage=f"lightyear {name} {usage}", help=help, description=help
        )
        if "key=value" in usage:
            meaning = (
                "a TOML file, then overrides such as train.lr=0.01; `lightyear list` shows all"
            )
            added.add_argument("words", nargs="*", metavar="FILE, key=value", help=meaning)
        if "--out" in usage:
            added.add_argument(
                "--out", type=_path, required=True, metavar="DIR", help="for results"
            )
        return added

    command("run", "[CONFIG.toml] [key=value ...] --out DIR", "run one experiment, or resume it")
    usage = "SWEEP.toml [key=value ...] --out DIR [--shard I/N]"
    sweep = command("sweep", usage, "run a grid of experiments, skipping the finished ones")
    sweep.add_argument("--shard", type=_shard, default=(0, 1), metavar="I/N", help="from 0/N")
    report = command("report", "DIR [options]", "print and write a sweep's tables and figures")
    report.add_argument("folder", type=_path, metavar="DIR", help="the --out of a sweep or a run")
    report.add_argument("--metric", metavar="KEY", help="a key of metrics.jsonl (honest_mean)")
    report.add_argument("--target", type=float, metavar="SCORE", help="add rounds and bytes to it")
    for side in ("rows", "columns"):
        meaning = f"grid keys or `variant`, joined by commas, to name the {side}"
        report.add_argument(f"--{side}", type=_keys, default=[], metavar="KEY", help=meaning)
    report.add_argument("--best", action="store_true", help="the best round by validation score")
    command(
        "check", "[CONFIG.toml] [key=value ...]", "validate a config or sweep; estimate its needs"
    )
    listing = command("list", "[TOPIC]", "list methods, attacks, models, data and options")
    listing.add_argument(
        "topic", nargs="?", choices=["methods", "attacks", "models", "data", "options"]
    )
    return parser


def _path(text: str) -> Path:
    return Path(text).expanduser()


def _keys(text: str) -> list[str]:
    return [key.strip() for key in text.split(",")]


def _shard(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)/(\d+)", text)
    if not match or int(match[1]) >= int(match[2]):
        raise argparse.ArgumentTypeError(f"{text} is no shard. Give I/N, with I from 0 to N − 1.")
    return int(match[1]), int(match[2])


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
