"""What tells one run from another."""

import dataclasses
import hashlib
import json
import re
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from lightyear_jax.config.dotted import PARTITION_NAMES, DottedKeys
from lightyear_jax.config.resolved import Config
from lightyear_jax.data.dataset import Dataset
from lightyear_jax.data.options import DataOptions
from lightyear_jax.host import fingerprints, plugins
from lightyear_jax.host.plugins import FROM_PYTHON
from lightyear_jax.links.clock import PER_CLIENT
from lightyear_jax.links.topology import TOPOLOGIES
from lightyear_jax.models.catalogue import is_module
from lightyear_jax.models.weights import published

_MAY_CHANGE = ("rounds", "compute.", "checkpoint.", "eval.details", "eval.cases")
_READING = [  # the data's digest has their effect
    *(f"data.{key}" for key in ("classes", "ignore", "axes", "task", "tokens", "window")),
    *(f"data.{key}" for key in ("levels", "spacing", *DataOptions.COLUMN_KEYS)),
]


def of(config: Config, dataset: Dataset, external: Dataset | None) -> DottedKeys:
    """The settings that decide a run's results. Files count by their content, wherever they lie."""
    identity = {
        key: value
        for key, value in config.dotted_keys().items()
        if not key.startswith(_MAY_CHANGE) and key not in _READING
    }
    identity.setdefault("server.lr", 1.0)  # an optimiser that is already built has its own
    identity["data.source"] = f"data {dataset.digest[:16]}"
    if config.data.classes and _has_spare_logit(dataset):  # which the digest does not show
        identity["data.classes"] = config.data.classes
    identity |= of_names(dataset.classes, dataset.client_site_names, dataset.coding)
    if external:
        identity["data.validation_source"] = f"data {external.digest[:16]}"
    own: dict[str, list[str]] = {}
    for key, reference, part in config.own_parts:
        own.setdefault(key, []).append(
            _describe(part) if reference == FROM_PYTHON else of_reference(reference, key)
        )
    for key, names in {"data.partition": PARTITION_NAMES, "topology.name": TOPOLOGIES}.items():
        if key in identity and key not in own and identity[key] not in names:
            identity[key] = _file_digest(Path(identity[key]))
    for key in (f"clock.{name}" for name in PER_CLIENT):
        if isinstance(identity.get(key), str):
            identity[key] = _file_digest(Path(identity[key]))
    identity |= {key: ", ".join(words) for key, words in own.items()}
    if "eval.also" in own:
        identity["eval.also"] = [*map(str, config.eval.also), *own["eval.also"]]
    if len(config.stages) > 1:
        identity["stages"] = list(config.stages)  # their order
    if identity.get("train.schedule") == "cosine" or config.privacy.epsilon:
        identity["rounds"] = config.run.rounds  # a shorter run is no part of a longer one
    if config.model.head.pretrained:
        identity["model.pretrained"] = _file_digest(published.locate(config.model.head.pretrained))
    return dict(json.loads(json.dumps(identity, default=repr)))


def of_names(classes: Sequence[str], sites: Sequence[str], coding: Mapping[str, Any]) -> DottedKeys:
    """What a run's outputs, clients and inputs are called, which the data's digest leaves out."""

    def listed(names: Sequence[str]) -> str:
        digest = hashlib.sha256(json.dumps(list(names)).encode()).hexdigest()[:8]
        return f"{textwrap.shorten(', '.join(names), 60)} ({digest})"

    columns = [f"{header} {kinds or ''}" for header, kinds in coding.get("columns", {}).items()]
    if list(classes) != ["background", "foreground"]:  # a mask's class is known by its value
        classes = coding.get("mask_values", classes)
    named = {"classes": classes, "sites": sites, "inputs": columns or coding.get("alphabet", ())}
    return {f"the {kind}": listed(names) for kind, names in named.items() if names}


def _has_spare_logit(dataset: Dataset) -> bool:
    return dataset.task.picks_one_class and len(dataset.classes) - 1 not in dataset.y


def of_reference(reference: str, key: str) -> str:
    """For `file.py:factory`."""
    return f"{reference.rpartition(':')[2]} in {_file_digest(plugins.source_file(reference, key))}"


def code(config: Config) -> dict[str, str]:
    """A fingerprint of each part that is the user's own, such as `model` or `train.loss`."""
    found: dict[str, str] = {}
    for key, reference, part in config.own_parts:
        is_passed = reference == FROM_PYTHON
        one = fingerprints.of(part) if is_passed else plugins.fingerprint(reference, key)
        name = key.removesuffix(".name")
        found[name] = f"{found[name]} {one}" if name in found else one
    return found


_digests: dict[Any, str] = {}


def _file_digest(path: Path) -> str:
    status = path.stat()
    version = (path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    if version not in _digests or status.st_size < 2**22:  # a quick edit may keep its timestamp
        with path.open("rb") as file:
            _digests[version] = f"file {hashlib.file_digest(file, 'sha256').hexdigest()[:16]}"
    return _digests[version]


def _describe(source: Any) -> str:
    """An object passed from Python, in words. Its fingerprint tells it from others."""
    if dataclasses.is_dataclass(source) and not isinstance(source, type):
        return re.sub(r"\s+| at 0x[0-9a-f]+", "", repr(source))
    if is_module(source):
        leaves = (
            leaf
            for leaf in jax.tree.leaves(source)
            if jax.numpy.issubdtype(leaf.dtype, np.floating)
        )
        weights = hashlib.sha256(b"".join(np.asarray(leaf).tobytes() for leaf in leaves))
        return f"{type(source).__qualname__} {weights.hexdigest()[:16]}"
    return getattr(source, "__qualname__", type(source).__qualname__)
