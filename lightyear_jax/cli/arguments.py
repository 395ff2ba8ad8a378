"""The command line's grammar."""

import argparse
from pathlib import Path

from lightyear_jax import __version__

_STATUSES = """exit status: 0 done (a diverged run too); 1 a sweep's cell failed, or the disk did;
2 refused input; 130 or 143 stopped, and the same command resumes"""


def new_parser() -> argparse.ArgumentParser:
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
        if "--out DIR" in usage:
            added.add_argument(
                "--out", type=_path, required=True, metavar="DIR", help="for results"
            )
        return added

    command("run", "[CONFIG.toml] [key=value ...] --out DIR", "run one experiment, or resume it")
    usage = "SWEEP.toml [key=value ...] --out DIR [--shard I/N]"
    sweep = command("sweep", usage, "run a grid of experiments, skipping the finished ones")
    sweep.add_argument("--shard", default="0/1", metavar="I/N", help="from 0/N")
    report = command("report", "DIR [options]", "print and write a sweep's tables and figures")
    report.add_argument("folder", type=_path, metavar="DIR", help="the --out of a sweep or a run")
    report.add_argument("--metric", metavar="KEY", help="a key of metrics.jsonl (honest_mean)")
    report.add_argument("--target", type=float, metavar="SCORE", help="add rounds and bytes to it")
    for side in ("rows", "columns"):
        meaning = f"grid keys or `variant`, joined by commas, to name the {side}"
        report.add_argument(f"--{side}", default="", metavar="KEY", help=meaning)
    report.add_argument("--best", action="store_true", help="the best round by validation score")
    report.add_argument("--against", metavar="VARIANT", help="add paired differences from it")
    report.add_argument("--tensorboard", action="store_true", help="write scalars for TensorBoard")
    report.add_argument("--cases", action="store_true", help="show test images beside their masks")
    usage = "DIR INPUT... [--client ID_OR_SITE] [--out PATH]"
    predict = command("predict", usage, "label files with a finished run's model")
    usage = "DIR [--client ID_OR_SITE] --out FILE.safetensors"
    export = command("export", usage, "save a finished run's model, with its classes and scale")
    for one in (predict, export):
        one.add_argument("folder", type=_path, metavar="DIR", help="the --out of a run")
        one.add_argument("--client", metavar="ID_OR_SITE", help="whose model; unset: the global")
    meaning = "images or scans, folders or a CSV list of them, a CSV of features, or an .npz"
    predict.add_argument("inputs", type=_path, nargs="+", metavar="INPUT", help=meaning)
    meaning = "a CSV file, or a folder for masks; unset: the CSV is printed"
    predict.add_argument("--out", type=_path, metavar="PATH", help=meaning)
    export.add_argument("--out", type=_path, required=True, metavar="FILE", help="for the weights")
    command(
        "check", "[CONFIG.toml] [key=value ...]", "show the data as understood, and a run's needs"
    )
    listing = command("list", "[TOPIC]", "list methods, attacks, models, data and options")
    listing.add_argument(
        "topic", nargs="?", choices=["methods", "attacks", "models", "data", "options"]
    )
    return parser


def _path(text: str) -> Path:
    return Path(text).expanduser()
