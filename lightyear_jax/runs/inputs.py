"""A config's data and files: loading them, settling what they decide, and identifying the run."""

import dataclasses
import hashlib
import json
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import jax
import numpy as np

from lightyear_jax.core import plugins
from lightyear_jax.core.errors import InputError
from lightyear_jax.data import sources
from lightyear_jax.data.dataset import Dataset
from lightyear_jax.data.options import MAX_CLIENTS
from lightyear_jax.data.splits import read_partition
from lightyear_jax.models import pretrained
from lightyear_jax.models.catalogue import is_module
from lightyear_jax.network.topology import TOPOLOGIES
from lightyear_jax.runs.config import Config
from lightyear_jax.runs.settings import FROM_PYTHON, PARTITION_NAMES, Settings

Loaded = dict[Any, Dataset]
"""Datasets that earlier runs of a sweep have read."""

_MAY_CHANGE = ("rounds", "compute.", "checkpoint.")


@dataclass(frozen=True)
class Inputs:
    """A config whose `clients`, `partition` and `metric` the data has settled, and that data."""

    config: Config
    dataset: Dataset
    external: Dataset | None

    @cached_property
    def identity(self) -> Settings:
        """All that decides a run's results. Files count by their content, wherever they lie."""
        config = self.config
        identity = {k: v for k, v in config.settings().items() if not k.startswith(_MAY_CHANGE)}
        identity["data.source"] = f"data {self.dataset.digest[:16]}"
        if self.external:
            identity["data.validation_source"] = f"data {self.external.digest[:16]}"
        for key, names in {"data.partition": PARTITION_NAMES, "topology.name": TOPOLOGIES}.items():
            if key in identity and identity[key] not in names:
                identity[key] = _file_digest(Path(identity[key]))
        for key, source in {"model.name": config.model_source, "method.name": config.rule}.items():
            if identity[key] == FROM_PYTHON:
                identity[key] = _describe(source)
            elif plugins.is_reference(name := identity[key]):
                identity[key] = (
                    f"{name.rpartition(':')[2]} in {_file_digest(plugins.source_file(name, key))}"
                )
        if config.model.pretrained:
            identity["model.pretrained"] = _file_digest(pretrained.locate(config.model.pretrained))
        return dict(json.loads(json.dumps(identity, default=repr)))

    @property
    def digest(self) -> str:
        return hashlib.sha256(json.dumps(self.identity, sort_keys=True).encode()).hexdigest()


def load(config: Config, loaded: Loaded | None = None) -> Inputs:
    loaded = {} if loaded is None else loaded
    data = config.data

    def dataset_of(source: Any) -> Dataset:
        if not isinstance(source, str):
            return sources.load(source, data)
        request = (source, data.image_size, data.channels, data.mask_threshold, data.leaf_client)
        if request not in loaded:
            loaded[request] = sources.load(source, data)
        return loaded[request]

    dataset = dataset_of(config.data_source)
    metric = config.eval.metric or ("dice" if dataset.segmentation else "accuracy")
    _check_task(config, dataset, metric)
    config = dataclasses.replace(
        config,
        data=data.replace(**_clients(config, dataset)),
        eval=config.eval.replace(metric=metric),
    )
    config.warn_of_ignored()
    needed = data.validation_source and config.rule.needs_shared_validation
    return Inputs(config, dataset, dataset_of(data.validation_source) if needed else None)


def _clients(config: Config, dataset: Dataset) -> dict[str, Any]:
    partition, asked = config.data.partition, config.data.clients
    if dataset.sites and "data.partition" not in config.given:
        partition = "site"
    if partition == "site" and not dataset.sites:
        raise InputError("data.partition = site, but the source has no sites. Choose another.")
    if partition == "site":
        clients, origin = len(dataset.sites), "The source's sites"
    elif partition not in PARTITION_NAMES:
        clients, origin = len(read_partition(dataset, partition)), f"The lists in {partition}"
    else:
        return {}
    if clients > MAX_CLIENTS:
        raise InputError(
            f"{origin} number {clients:,}, over the limit of {MAX_CLIENTS:,}. Merge some."
        )
    if "data.clients" in config.given and asked != clients:
        raise InputError(
            f"{origin} make {clients} clients, but data.clients = {asked}. "
            "Unset it, or choose another data.partition."
        )
    return {"partition": partition, "clients": clients}


def _check_task(config: Config, dataset: Dataset, metric: str) -> None:
    unfit, task = ("auroc", "masks") if dataset.segmentation else ("dice", "class labels")
    if unfit in (metric, *config.eval.also):
        raise InputError(f"The data has {task}, so {unfit} does not apply. Remove it from [eval].")
    if "dice" in config.train.loss and not dataset.segmentation:
        raise InputError(
            f"train.loss = {config.train.loss} needs masks. Use cross_entropy or focal."
        )
    weights, classes = config.train.class_weights, len(dataset.classes)
    if isinstance(weights, tuple) and len(weights) != classes:
        raise InputError(
            f"train.class_weights has {len(weights)} numbers. Give {classes}: one a class."
        )


_digests: dict[Any, str] = {}


def _file_digest(path: Path) -> str:
    status = path.stat()
    version = (path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    if version not in _digests or status.st_size < 2**22:  # a quick edit may keep its timestamp
        with path.open("rb") as file:
            _digests[version] = f"file {hashlib.file_digest(file, 'sha256').hexdigest()[:16]}"
    return _digests[version]


def _describe(source: Any) -> str:
    """An object passed from Python, as well as it can be told from another."""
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
