"""A run's folder: its records, its lock, and whether a config may continue it."""

import io
import json
import os
import tomllib
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock
import numpy as np
from numpy.typing import NDArray

from lightyear_jax.core.errors import InputError, warn
from lightyear_jax.host import files, fingerprints
from lightyear_jax.runs.storing import upgrades
from lightyear_jax.runs.storing.upgrades import FORMAT_VERSION

Record = dict[str, Any]
AS_RUN = "as_run.toml"
"""In a sweep's folder: its file, with the overrides of its last command."""
_LOGS = ("metrics.jsonl", "diagnostics.jsonl")
_LOCK = ".lock"


class DamagedError(InputError):
    """A file of ours is cut short."""


class RunFolder:
    """`run.json` marks the folder as a run, and says which. It is written first, and only once."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = files.folder_of(path)

    @property
    def description(self) -> Record | None:
        stored = read_versioned(self.path / "run.json")
        return stored and upgrades.upgraded(stored)

    @property
    def summary(self) -> Record | None:
        """Present only while the run is finished."""
        try:
            return read_versioned(self.path / "summary.json")
        except DamagedError:
            self.warn_of_damage("summary.json")
            return None

    @property
    def config(self) -> Record | None:
        """The resolved config's tables, unless the file is cut. `checkpoint.keep` ends it."""
        try:
            tables = tomllib.loads(files.read_text(self.path / "config.toml"))
        except (InputError, tomllib.TOMLDecodeError):
            return None
        return tables if "keep" in tables.get("checkpoint", {}) else None

    @property
    def metrics(self) -> list[Record]:
        return self._lines("metrics.jsonl")

    @property
    def diagnostics(self) -> list[Record]:
        return self._lines("diagnostics.jsonl")

    @property
    def details(self) -> Record | None:
        """The last round's scores by client, site and class, if they were stored."""
        try:
            stored = read_versioned(self.path / "details.json")
            return stored and upgrades.of_details(stored)
        except DamagedError:
            warn(f"{self.path / 'details.json'} is damaged, and is left out.")
            return None

    @property
    def cases(self) -> dict[str, NDArray[Any]]:
        """Each site's best, median and worst mask; empty unless `eval.cases` asked for them."""
        try:
            with np.load(self.path / "cases.npz") as arrays:
                return dict(arrays)
        except FileNotFoundError:
            return {}
        except (zipfile.BadZipFile, ValueError, EOFError):
            warn(f"{self.path / 'cases.npz'} is damaged, and is left out.")
            return {}

    def scored_lines(self) -> list[Record]:
        """`metrics`, each line with its `left_out`, once the run is finished."""
        summary = self.summary
        if not summary or (self.description or {}).get("counts_unscored", True):
            return self.metrics
        return [upgrades.with_left_out(line, summary["attackers"]) for line in self.metrics]

    @property
    def faults(self) -> list[str]:
        """What an earlier release got wrong in it."""
        return [upgrades.OUTDATED[name] for name in (self.description or {}).get("outdated", ())]

    def warn_if_outdated(self) -> None:
        for fault in self.faults:
            warn(
                f"{self.path} was begun by an earlier release: {fault}. "
                "Delete that folder to run it afresh."
            )

    def warn_of_damage(self, name: str) -> None:
        warn(
            f"{self.path / name} is damaged, so the run counts as unfinished until it is run again."
        )

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the folder. The operating system drops the lock if the process dies."""
        claim(self.path, "run.json", "run")
        lock = filelock.FileLock(self.path / _LOCK, timeout=0)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise InputError(
                f"Another process is running in {self.path}. Wait for it, or choose another --out."
            ) from None
        try:
            yield
        finally:
            lock.release()

    def check_same_run(self, identity: Record, code: Record) -> None:
        """Refuse a run that is not the one stored here."""
        if (description := self.description) is None:
            return
        stored = upgrades.identity_beside(description, identity)
        changes = [
            f"\n  {key}: {stored.get(key, 'unset')} -> {identity.get(key, 'unset')}"
            for key in sorted(stored.keys() | identity.keys())
            if stored.get(key) != identity.get(key)
        ]
        for part, found in code.items() if not changes else ():
            differs = fingerprints.differ(description.get("code", {}).get(part), found)
            if differs:
                changes.append(f"\n  the {part}'s code, or a value that it reads, was edited")
            elif differs is None and " in file " not in str(
                stored.get(f"{part}.name", stored.get(part))
            ):
                warn(
                    f"{self.path} was begun by another release of lightyear or Python, so an edit "
                    f"of the {part}'s code would go unnoticed. After one, choose another --out."
                )
        if changes:
            raise InputError(
                f"{self.path} holds another run. Choose another --out, or undo these changes:"
                + "".join(changes)
            )

    def check_within(self, rounds: int) -> None:
        """Refuse to cut the stored run back to `rounds`."""
        if self.description is None:
            return
        if (done := max(len(self.metrics), (self.summary or {}).get("round", 0))) > rounds:
            raise InputError(
                f"{self.path} holds {done} rounds already, more than rounds = {rounds}. "
                "Raise rounds, or choose another --out."
            )

    def begin(self, description: Record, config: str, round: int) -> None:
        """Make the folder say that the run stands after `round`."""
        if self.description is None:
            self._write("run.json", description)
        for leftover in self.path.glob(".*.partial"):
            leftover.unlink()
        for name in ("summary.json", "details.json", "cases.npz"):
            (self.path / name).unlink(missing_ok=True)
        self.write_config(config)
        for name in _LOGS:
            kept = (json.dumps(line) + "\n" for line in self._lines(name) if line["round"] <= round)
            files.write_atomically(self.path / name, "".join(kept))

    def write_config(self, text: str) -> None:
        files.write_atomically(self.path / "config.toml", text)

    def append(self, metrics: Record, diagnostics: Record) -> None:
        for name, line in zip(_LOGS, (metrics, diagnostics), strict=True):
            if len(line) > 1:
                with (self.path / name).open("a") as file:
                    file.write(json.dumps(line, allow_nan=False, default=vars) + "\n")

    def sync(self) -> None:
        """Make the logs durable, so that no checkpoint is ever ahead of them."""
        for name in _LOGS:
            with (self.path / name).open("a") as file:
                os.fsync(file.fileno())

    def write_details(self, details: Record, cases: dict[str, Any] | None) -> None:
        self._write("details.json", details, indent=None)
        if cases is not None:
            np.savez_compressed(buffer := io.BytesIO(), **cases)
            files.write_atomically(self.path / "cases.npz", buffer.getvalue(), mode=0o600)

    def finish(self, summary: Record) -> None:
        self._write("summary.json", summary)

    def _write(self, name: str, record: Record, indent: int | None = 1) -> None:
        text = json.dumps(
            {"format_version": FORMAT_VERSION, **record}, indent=indent, allow_nan=False
        )
        files.write_atomically(self.path / name, text + "\n")

    def _lines(self, name: str) -> list[Record]:
        """A log's lines, up to one that a killed process left torn."""
        path = self.path / name
        lines: list[Record] = []
        for text in path.read_bytes().splitlines() if path.exists() else ():
            try:
                lines.append(json.loads(text))
            except ValueError:
                break
        return lines


def client_names(description: Record) -> list[str]:
    """The site that each client is; empty unless the sites are the clients."""
    partition = description.get("identity", {}).get("data.partition")
    return list(description["sites"]) if partition == "site" else []


def claim(folder: Path, marker: str, kind: str) -> None:
    """Create `folder`, unless it holds something other than the `kind` that `marker` marks."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        names = [path.name for path in folder.iterdir()]
    except OSError as error:
        raise InputError(f"Cannot use {folder}: {error.strerror}. Choose another --out.") from None
    others = [name for name in names if name != _LOCK and not name.startswith(f".{marker}.")]
    if others and marker not in names:
        raise InputError(
            f"{folder} holds other files, such as {min(others)}, and is not a {kind}'s folder. "
            "Choose a new or empty --out."
        )


def read_versioned(path: Path) -> Record | None:
    if not path.exists():
        return None
    try:
        record = json.loads(files.read_text(path))
    except (json.JSONDecodeError, RecursionError):
        remedy = "Run the sweep again" if path.name == "sweep.json" else "Choose another --out"
        raise DamagedError(f"{path} is damaged. {remedy}, or restore the file.") from None
    if not isinstance(record, dict) or not isinstance(record.get("format_version"), int):
        raise InputError(f"{path} was not written by lightyear. Choose another folder.")
    if record["format_version"] > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {record['format_version']}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade lightyear_jax."
        )
    return record
