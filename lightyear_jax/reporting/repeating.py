"""The commands that repeat a report."""

import shlex
import tomllib
from pathlib import Path
from typing import Any, NamedTuple

import tomli_w

from lightyear_jax.host import files
from lightyear_jax.host.plugins import FROM_PYTHON
from lightyear_jax.reporting import phrases
from lightyear_jax.reporting.results import Run
from lightyear_jax.runs.storing.folder import AS_RUN


class Recipe(NamedTuple):
    """Words, commands, and the name and content of the file that those read."""

    words: str
    commands: str
    file: str = ""
    content: str = ""


def of(folder: Path, runs: list[Run], flags: dict[str, Any]) -> Recipe:
    """`flags` are the options of this report. None and "" are those that were not given."""
    given = {flag: value for flag, value in flags.items() if value not in (None, "")}
    words = [f"--{flag}" + f"={value}" * (value is not True) for flag, value in given.items()]
    report = shlex.join(["lightyear", "report", "again", *words])
    is_sweep = (folder / "sweep.json").exists()
    file = AS_RUN if is_sweep else "config.toml"
    if not (tables := _tables(folder / file) if is_sweep else runs[0].config):
        return Recipe(
            "The folder does not keep the file that it was made from. Each run's own folder has a "
            "config.toml, which repeats that run.",
            "lightyear run config.toml --out again",
        )
    shown = phrases.without_folders(tables)
    text = f"The results' folder has {file}, which holds all settings."
    if shown != tables:
        text += " In this copy of it, paths are cut to their last parts: put those files beside it."
    if FROM_PYTHON in str(tables):
        text += f" What it marks as {FROM_PYTHON} was an object: pass that again, in Python."
    if (runs[0].summary or {}).get("status") == "stopped":
        text += f" A callback stopped the run after round {runs[0].entry['rounds']:,}."
    command = f"lightyear {'sweep' if is_sweep else 'run'} {file} --out again"
    return Recipe(text, f"{command}\n{report}", file, tomli_w.dumps(shown))


def _tables(file: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(files.read_text(file))
    except ValueError:  # it is absent, or cut
        return {}
