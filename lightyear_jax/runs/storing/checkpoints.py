"""Orbax checkpoints that appear whole or not at all, and are verified before they are read."""

import errno
import json
import logging
import os
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

from lightyear_jax.compute.mapping import ClientAxis
from lightyear_jax.core import keys, trees
from lightyear_jax.core.errors import InputError, warn
from lightyear_jax.core.trees import Tree, Variables
from lightyear_jax.host import files
from lightyear_jax.methods import State
from lightyear_jax.runs.placing import devices

_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class Checkpoints:
    """`checkpoints/ROUND/`: Orbax's `arrays/`, and `index.json` of checksums and model leaves."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder / "checkpoints"

    def save(
        self, state: State, parts: tuple[Variables, Variables], global_model: Variables, keep: int
    ) -> None:
        """Of the clients' models, in their two `parts`, it adds only what the state lacks."""
        partial = self.folder / "partial"
        if devices.is_leader():
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(parents=True)
        devices.largest(0)
        arrays = trees.named_leaves({"state": _raw(state), "global_model": global_model})
        names, index = {id(array): name for name, array in arrays.items()}, dict[str, Any]()
        for kind, part in zip(("common", "own"), map(trees.named_leaves, parts), strict=True):
            index[kind] = {leaf: names.get(id(a), f"{kind}/{leaf}") for leaf, a in part.items()}
            arrays |= {index[kind][leaf]: array for leaf, array in part.items()}
        try:
            _require_room(partial, trees.nbytes(arrays) // jax.process_count())
            with _checkpointer() as checkpointer:
                checkpointer.save(
                    partial.absolute() / "arrays", {k: a for k, a in arrays.items() if a.size}
                )
            if devices.is_leader():
                self._publish(partial, index, int(state.round), keep)
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError
            shutil.rmtree(partial, ignore_errors=True)
            raise OSError(
                getattr(error, "errno", None), _reason(error), str(self.folder)
            ) from error
        devices.largest(0)

    def restore(
        self, shapes: State, axis: ClientAxis, latest: int, negated: dict[str, str]
    ) -> State | None:
        """The newest intact state of round `latest` or before, laid out for `axis`.

        An array that it lacks is the negative of another, if `negated` pairs their names' starts.
        """
        path = next(self.intact(latest), None)
        if path is None:
            return None

        def target(name: str, leaf: Any) -> jax.ShapeDtypeStruct:
            sharding = axis.sharded if name.startswith("state/per_client") else axis.replicated
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

        targets = {
            name: target(name, leaf)
            for name, leaf in trees.named_leaves({"state": jax.eval_shape(_raw, shapes)}).items()
        }
        found, sources = shapes_of(path), {name: name for name in targets}
        for new, old in negated.items():
            sources |= {name: name.replace(new, old) for name in targets.keys() - found.keys()}
        wanted = {sources[name]: target for name, target in targets.items()}
        _check_shapes(path, found, wanted)
        read = read_arrays(path, wanted)
        stored = {name: read[old] if old == name else -read[old] for name, old in sources.items()}

        def typed(like: Any, leaf: jax.Array) -> jax.Array:
            return jax.random.wrap_key_data(leaf) if keys.is_key(like) else leaf

        return jax.tree.map(typed, shapes, trees.rebuilt(shapes, map(stored.get, targets)))  # type: ignore[no-any-return]

    def intact(self, latest: int) -> Iterator[Path]:
        """The sound checkpoints of round `latest` or before, newest first."""
        for path in reversed(self.paths()):
            if int(path.name) > latest:
                continue
            try:
                sound = index_of(path)["checksums"] == _checksums(path / "arrays")
            except (OSError, ValueError, KeyError, TypeError):
                sound = False
            if sound:
                yield path
            else:
                warn(f"The checkpoint {path} is damaged, so the run goes back to before it.")

    def paths(self) -> list[Path]:
        found = (path for path in self.folder.glob("*") if path.name.isdecimal())
        return sorted(found, key=lambda path: int(path.name))

    def discard_after(self, round: int) -> None:
        for path in self.paths():
            if int(path.name) > round:
                self._discard(path)

    def _publish(self, partial: Path, index: dict[str, Any], round: int, keep: int) -> None:
        index["checksums"] = _checksums(partial / "arrays", sync=True)
        files.write_atomically(partial / "index.json", json.dumps(index))
        partial.rename(self.folder / str(round))
        for old in self.paths()[:-keep]:
            self._discard(old)

    def _discard(self, path: Path) -> None:
        """Renamed first, so that a half-deleted checkpoint is never taken for a damaged one."""
        doomed = self.folder / "discarded"
        shutil.rmtree(doomed, ignore_errors=True)
        shutil.rmtree(path.rename(doomed))


def index_of(path: Path) -> dict[str, Any]:
    return dict(json.loads((path / "index.json").read_text()))


def shapes_of(path: Path) -> dict[str, tuple[int, ...]]:
    with _checkpointer() as checkpointer:
        stored = checkpointer.metadata(path.absolute() / "arrays").item_metadata
    return {name: tuple(array.shape) for name, array in stored.tree.items()}


def read_arrays(path: Path, targets: dict[str, jax.ShapeDtypeStruct]) -> dict[str, jax.Array]:
    """The named arrays. Client axes are padded or cut to the targets', as device counts differ."""
    import orbax.checkpoint as ocp

    wanted = {name: target for name, target in targets.items() if target.size}
    layouts = {
        name: ocp.ArrayRestoreArgs(
            sharding=t.sharding, global_shape=t.shape, dtype=t.dtype, strict=False
        )
        for name, t in wanted.items()
    }
    request = ocp.args.PyTreeRestore(wanted, restore_args=layouts, partial_restore=True)
    with _checkpointer() as checkpointer:
        stored = checkpointer.restore(path.absolute() / "arrays", args=request)
    return {
        name: stored[name] if t.size else jax.numpy.zeros(t.shape, t.dtype, device=t.sharding)
        for name, t in targets.items()
    }


def _check_shapes(
    path: Path, stored: dict[str, tuple[int, ...]], targets: dict[str, jax.ShapeDtypeStruct]
) -> None:
    """Reading would pad or cut any axis. Only the padded client axis may differ."""
    for name, target in targets.items():
        skipped, found = name.startswith("state/per_client"), stored.get(name)
        if target.size and (found is None or found[skipped:] != target.shape[skipped:]):
            raise InputError(
                f"{path} holds {name} as {found}, and this run needs {target.shape}. "
                "Use the code and the compute.devices that it began with, or choose another --out."
            )


def _raw(state: State) -> Tree:
    """With random keys as plain integers."""
    return jax.tree.map(lambda a: jax.random.key_data(a) if keys.is_key(a) else a, state)


def _require_room(folder: Path, size: int) -> None:
    """Meet a full disk or quota here, as Orbax's threads would each print a traceback of it."""
    if hasattr(os, "posix_fallocate"):
        with tempfile.TemporaryFile(dir=folder) as probe:
            try:
                os.posix_fallocate(probe.fileno(), 0, size + 2**16)
            except OSError as error:
                if error.errno in _FULL:
                    raise


def _checkpointer() -> Any:
    import orbax.checkpoint as ocp

    logging.getLogger("absl").setLevel(logging.CRITICAL)
    # Sharing out a replicated array among the devices compiles a program for each shape.
    whole = ocp.type_handlers.ArrayHandler(use_replica_parallel=False)
    handlers = ocp.type_handlers.create_type_handler_registry((jax.Array, whole))
    # Weights hardly compress, and trying takes most of a save's time.
    return ocp.Checkpointer(
        ocp.PyTreeCheckpointHandler(use_compression=False, type_handler_registry=handlers)
    )


def _checksums(folder: Path, sync: bool = False) -> dict[str, int]:
    checksums = {}
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            checksum = 0
            while block := file.read(2**22):
                checksum = zlib.crc32(block, checksum)
            if sync:
                os.fsync(file.fileno())
        checksums[path.relative_to(folder).as_posix()] = checksum
    return checksums


def _reason(error: Exception) -> str:
    for known in map(os.strerror, _FULL):
        if known in str(error):
            return known
    return getattr(error, "strerror", None) or str(error).splitlines()[0]
