"""A config's data and files: loading them, settling what they decide, and identifying the run."""

import dataclasses
import hashlib
import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from lightyear_jax.config import identity as identities
from lightyear_jax.config import suitability
from lightyear_jax.config.dotted import PARTITION_NAMES, DottedKeys
from lightyear_jax.config.resolved import Config
from lightyear_jax.core import options
from lightyear_jax.core.errors import InputError, warn
from lightyear_jax.core.tasks import Task
from lightyear_jax.data import next_tokens, sources, tokens
from lightyear_jax.data.dataset import Dataset
from lightyear_jax.data.options import MAX_CLIENTS, DataOptions
from lightyear_jax.data.splits import read_partition
from lightyear_jax.host.plugins import FROM_PYTHON
from lightyear_jax.models import catalogue

Datasets = dict[Any, Dataset]
"""Datasets that earlier runs of a sweep have read."""


@dataclass(frozen=True)
class LoadedConfig:
    """The data, and a config whose `clients`, `partition`, `loss` and `metric` it has settled.

    Attributes:
      code: the fingerprints of the user's own parts.
    """

    config: Config
    dataset: Dataset
    external: Dataset | None
    code: dict[str, str]

    @cached_property
    def identity(self) -> DottedKeys:
        return identities.of(self.config, self.dataset, self.external)

    @property
    def digest(self) -> str:
        """It names a sweep's runs. Code in a file counts by that file, as in the identity."""
        keys = [key for key, reference, _ in self.config.own_parts if reference == FROM_PYTHON]
        passed = [self.code[key.removesuffix(".name")] for key in keys]
        text = json.dumps(self.identity, sort_keys=True) + "".join(passed)
        return hashlib.sha256(text.encode()).hexdigest()

    def with_options(self, values: DottedKeys) -> "LoadedConfig":
        """With other values for options of its method and its attack."""
        choices = {
            name: getattr(self.config, name).with_options(own)
            for name in ("method", "attack")
            if (own := options.table(values, name))
        }
        return dataclasses.replace(self, config=dataclasses.replace(self.config, **choices))


def load(config: Config, loaded: Datasets | None = None) -> LoadedConfig:
    """Read the data, and settle the keys that it decides. Nothing changes a config after this."""
    loaded = {} if loaded is None else loaded
    data = config.data

    def dataset_of(source: Any, data: DataOptions) -> Dataset:
        request = (source if isinstance(source, str) else id(source), data.reading)
        if request not in loaded:
            loaded[request] = sources.load(source, data)
        return loaded[request]

    dataset = dataset_of(config.data_source, data)
    if _wants_tokens(config, dataset):
        data = data.replace(tokens=True)
        dataset = dataset_of(config.data_source, data)
    if dataset.task is Task.NEXT_TOKEN:
        dataset = next_tokens.widened(dataset, config.model.options.get("vocab_size"))
    settled = data.replace(**_clients(config, dataset))
    config = dataclasses.replace(config, data=settled, **suitability.settled(config, dataset))
    suitability.check(config, dataset)
    config.warn_of_ignored()
    external = None
    if data.validation_source and config.needs.shared_validation:
        external = dataset_of(data.validation_source, _for_validation(data, dataset))
    return LoadedConfig(config, dataset, external, identities.code(config))


def _for_validation(data: DataOptions, dataset: Dataset) -> DataOptions:
    """Without what concerns the first source alone, and on the grid of its volumes."""
    changes: dict[str, Any] = {"hold_out_sites": None}
    changes |= {} if dataset.segmentation else {"classes": None}  # label_map maps them
    if Path(data.source).suffix != Path(str(data.validation_source)).suffix:
        changes |= dict.fromkeys(["ignore_columns", "site_column", "patient_column", "levels"])
    if "spacing" in dataset.coding:
        changes |= {"spacing": tuple(dataset.coding["spacing"]), "size": dataset.x.shape[1:-1]}
    return data.replace(**changes)


def _clients(config: Config, dataset: Dataset) -> dict[str, Any]:
    partition, asked = config.data.partition, config.data.clients
    if dataset.sites and "data.partition" not in config.given:
        partition = "site"
    if partition == "site" and not dataset.sites:
        raise InputError("data.partition = site, but the source has no sites. Choose another.")
    if partition == "site":
        clients, origin = len(dataset.client_sites), "The source's sites"
        if idle := len(dataset.sites) - clients - len(dataset.held_out):
            warn(
                f"{idle:,} of {len(dataset.sites):,} sites have no training images, so they are no "
                "clients. Their images only test, or validate, the global model."
            )
        if not clients:
            raise InputError("The source has no training images. Mark some as train.")
    elif isinstance(partition, str) and partition not in PARTITION_NAMES:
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


def _wants_tokens(config: Config, dataset: Dataset) -> bool:
    """Whether the data may be tokens, and the model looks its input up."""
    data, model = config.data, config.model
    is_open = data.tokens is None and data.mean is None and data.std is None
    if not (is_open and tokens.may_be(dataset)):
        return False
    if model.name in catalogue.MODELS:
        return model.name in catalogue.READERS["tokens"]
    arguments = catalogue.with_vocabulary(model.part, model.options, int(dataset.x.max()) + 1)
    try:
        network = catalogue.create(model.part, arguments, len(dataset.classes), dataset.x.shape[3:])
        return catalogue.looks_up_its_input(network)
    except Exception:  # a model of features may fail on tokens in any way
        return False
