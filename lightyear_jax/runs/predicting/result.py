"""A finished run, in memory or read back from its folder."""

import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from lightyear_jax.config import identity, parsing
from lightyear_jax.core import trees
from lightyear_jax.core.errors import InputError, for_stored_run, spelled, suggest, warn
from lightyear_jax.core.tasks import Task
from lightyear_jax.core.trees import Variables
from lightyear_jax.data.dataset import Rows
from lightyear_jax.data.preprocessing import Preprocessing
from lightyear_jax.host import fingerprints, plugins
from lightyear_jax.models.adapter import Model
from lightyear_jax.models.catalogue import MODELS
from lightyear_jax.models.weights import exported
from lightyear_jax.runs.evaluating.evaluation import UNCOVERED
from lightyear_jax.runs.predicting import frames, showing
from lightyear_jax.runs.storing import checkpoints, upgrades
from lightyear_jax.runs.storing.folder import Record, RunFolder, client_names

if TYPE_CHECKING:
    from pandas import DataFrame

Weights = tuple[Variables, Variables, Variables]
"""The variables that clients have in common, a stack of their own, and the global model."""

_FAR = 20  # deviations of the training data


@dataclass(frozen=True)
class Result:
    """What `run` and `load` return.

    Attributes:
      summary: the content of `summary.json`.
      metrics: the lines of `metrics.jsonl`.
      config: the tables of `config.toml`, with every key that had an effect. `run` takes it.
    """

    summary: Record
    metrics: list[Record] = field(repr=False)
    config: Record = field(repr=False)
    _description: Record = field(repr=False)
    _open: Callable[[], tuple[Model, Weights]] = field(repr=False)
    _diagnostics: Callable[[], list[Record]] = field(repr=False, default=list)
    _details: Callable[[], Record | None] = field(repr=False, default=dict)

    def _repr_html_(self) -> str | None:
        if "metric" not in self.summary:  # an exported model has no scores
            return None
        method = self._description["identity"]["method.name"].partition(" in file ")[0]
        return showing.as_html(self.summary, method, client_names(self._description))

    @cached_property
    def diagnostics(self) -> "DataFrame":
        """What each round recorded, in a row for each round and each client that was asked.

        A peer's `accepted` is a list of client ids, and its `scores` a mapping from them.
        """
        lines = [line for line in self._diagnostics() if line["round"] <= len(self.metrics)]
        clients, sites = len(self.summary["per_client"]), client_names(self._description)
        return frames.of_diagnostics(lines, clients, sites)

    @cached_property
    def details(self) -> "DataFrame":
        """The last round's test scores by client, site and class, as in a report's `scores.csv`."""
        found = self._details()
        if not found or found["round"] != self.summary["round"]:
            raise InputError(
                "This result has no details. A run that does not diverge stores them under "
                "eval.details = true: delete its summary.json, and run it again with that."
            )
        return frames.of_details(found["scores"])

    @cached_property
    def _opened(self) -> tuple[Model, Weights]:
        return self._open()

    @property
    def classes(self) -> list[str]:
        """The name of each class, in the order of the logits."""
        return list(self._description["classes"])

    @property
    def model(self) -> Model:
        """The network, for `lightyear_jax.kernels`. It takes `standardised` inputs."""
        return self._opened[0]

    @property
    def models(self) -> Variables:
        """Each client's variables, as a stack of [clients, ...]."""
        common, own, _ = self._opened[1]
        clients = len(self.summary["per_client"])
        return dict(trees.joined(trees.take(own, slice(clients)), trees.repeat(common, clients)))

    @property
    def global_model(self) -> Variables:
        if UNCOVERED in self.summary["null_reasons"].get("global", ""):
            raise InputError(
                "This private run has no global model: its personal parts belong to the clients, "
                "and get no noise. Choose one client's model, with client= or --client."
            )
        return self._opened[1][2]

    def client_model(self, client: int | str) -> Variables:
        """One client's variables, by its id or its site's name."""
        common, own, _ = self._opened[1]
        return dict(trees.joined(trees.take(own, self._id_of(client)), common))

    def standardised(self, images: ArrayLike | Sequence[Any]) -> Rows:
        """Raw pixels, as `predict` takes them, turned into the batch that the model takes."""
        return np.stack(list(self._watched(self._preprocessing.of_arrays(images))))

    def predict(self, images: ArrayLike | Sequence[Any], client: int | str | None = None) -> Rows:
        """[images, classes] logits, or each pixel's or token's, of a client's or the global model.

        `images` are raw pixels: a batch, one image, or a list of arrays or Pillow images of any
        sizes. They are resized, brought to the training data's scale and standardised here.
        Volumes, features, tokens and texts are given likewise. A regression returns quantities.
        """
        return np.concatenate(list(self._outputs(self._preprocessing.of_arrays(images), client)))

    def _outputs(self, samples: Iterator[Rows], client: int | str | None) -> Iterator[Rows]:
        variables = self.global_model if client is None else self.client_model(client)
        scale, samples = self._description.get("target_scale"), self._watched(samples)
        while batch := list(itertools.islice(samples, self.model.chunk)):
            outputs = np.asarray(self.model.logits(variables, jnp.asarray(np.stack(batch))))
            if scale:
                mean, std = np.array(scale, outputs.dtype)
                outputs = outputs[:, -len(mean) :] * std + mean
            yield outputs

    def _watched(self, samples: Iterator[Rows]) -> Iterator[Rows]:
        """The standardised `samples`, with a warning at the end if they lie far from the mean."""
        total, count = 0.0, 0
        for sample in samples:
            total, count = total + float(sample.mean()), count + 1
            yield sample
        if len(self._description["image"]) > 1 and abs(total) > _FAR * count:
            warn(
                f"The inputs lie {total / count:.0f} deviations from the training data's mean, "
                f"{np.mean(self._description['mean']):.3g}. Give them on the scale of that data."
            )

    @property
    def _task(self) -> Task:
        return Task(self._description["task"])

    @cached_property
    def _preprocessing(self) -> Preprocessing:
        return Preprocessing.of(self._description)

    def _id_of(self, client: int | str) -> int:
        sites, clients = client_names(self._description), len(self.summary["per_client"])
        if not clients:
            raise InputError("An exported file holds one model. Give no client.")
        if isinstance(client, str) and sites:
            if (site := client if client in sites else spelled(client, sites)) is None:
                raise InputError(f"No client is the site {client}. {suggest(client, sites)}")
            return sites.index(site)
        if client not in range(clients):
            why = "; this run's clients are no sites" if isinstance(client, str) else ""
            raise InputError(f"There is no client {client}{why}. Give 0 to {clients - 1}.")
        return int(client)


def load(out: str | os.PathLike[str], *, model: Any = None) -> Result:
    """Open a finished run or an exported file. No data is needed, but a model from Python is.

    >>> from lightyear_jax import run
    >>> config = {"method.name": "fedavg", "rounds": 1, "data.clients": 2, "model.hidden": 1}
    >>> _ = run(config, "out/small")
    >>> load("out/small").predict(np.zeros((3, 28, 28), np.uint8)).shape
    (3, 10)
    """
    folder = RunFolder(out)
    if folder.path.is_file():
        return _of_export(folder.path, model)
    description, summary = folder.description, folder.summary
    metrics = folder.metrics
    if summary and len(metrics) < summary["round"]:
        warn(f"{folder.path / 'metrics.jsonl'} is cut short. Run its command again to restore it.")
    if (folder.path / "sweep.json").exists():
        raise InputError(
            f"{folder.path} is a sweep. Give one of its runs, in {folder.path / 'runs'}; the run "
            "column of its tidy.csv says which is which."
        )
    if description is None or summary is None:
        raise InputError(
            f"{folder.path} holds no finished run. Run its command again to finish it."
        )

    @for_stored_run()
    def open_weights() -> tuple[Model, Weights]:
        if (tables := folder.config) is None:
            raise InputError(
                f"{folder.path / 'config.toml'} is damaged. Run its command again to restore it."
            )
        _check_code(tables["model"]["name"], model, description)
        network = parsing.stored_model(tables["model"], model, description)
        path = next(checkpoints.Checkpoints(folder.path).intact(summary["round"]), None)
        if path is None or int(path.name) != summary["round"]:
            raise InputError(
                f"{folder.path} has no checkpoint of its last round. Delete its summary.json and "
                "run it again, with checkpoint.keep above 0."
            )
        return network, _read_weights(path, network, len(summary["per_client"]))

    records = (lambda: folder.diagnostics, lambda: folder.details)
    return Result(summary, metrics, folder.config or {}, description, open_weights, *records)


def _of_export(file: Path, passed: Any) -> Result:
    """A file names no code to run: its model is a built-in one, or is passed."""
    if file.suffix != ".safetensors" or (about := upgrades.about_export(file)) is None:
        raise InputError(f"{file} is no run's folder, and not from lightyear export. Give either.")
    about = {
        "projection": None,
        "identity": {f"model.{k}": v for k, v in about["model"].items()},
    } | about
    table = {k: v for k, v in about["model"].items() if k not in ("lora", "frozen", "personal")}
    if passed is None and table["name"] not in MODELS:
        raise InputError(
            f"{file} holds a model of your own. Give the run's folder, or in Python pass that "
            "model to load as model=."
        )

    def open_weights() -> tuple[Model, Weights]:
        network = parsing.stored_model(table, passed, about)
        variables, _ = exported.read(file, network, about["classes"], about["classes"])
        return network, (variables, {}, variables)

    return Result({"per_client": [], "null_reasons": {}}, [], {"model": table}, about, open_weights)


def _check_code(name: str, passed: Any, description: Record) -> None:
    """Weights that fit an edited model would give other predictions than the run's."""
    stored = description.get("code", {}).get("model")
    if passed is not None:
        if fingerprints.differ(stored, fingerprints.of(passed)):
            warn("model= differs from what this run trained, so its predictions may differ too.")
    elif plugins.is_reference(name):
        is_same_file = (
            identity.of_reference(name, "model.name") == description["identity"]["model.name"]
        )
        differs = fingerprints.differ(stored, plugins.fingerprint(name, "model.name"))
        if differs or (differs is None and not is_same_file):
            raise InputError(
                f"{name} has changed since this run. Undo the change, or, if the network is the "
                "same, pass it as model=."
            )


def _read_weights(path: Path, model: Model, clients: int) -> Weights:
    index, shapes = checkpoints.index_of(path), trees.named_leaves(model.shapes)
    if index["common"].keys() | index["own"].keys() != shapes.keys():
        raise InputError(f"The weights in {path} are another model's. Give the model of that run.")
    stored = checkpoints.shapes_of(path)
    for name, leaf in shapes.items():
        if leaf.size and (found := stored.get(f"global_model/{name}")) != leaf.shape:
            raise InputError(
                f"The weights in {path} are another model's: {name} has shape {found} there, and "
                f"{leaf.shape} here. Give the model of that run."
            )
    here = jax.sharding.SingleDeviceSharding(jax.local_devices()[0])

    def part(stored_names: dict[str, str], *leading: int) -> Variables:
        targets = {
            stored: jax.ShapeDtypeStruct(
                (*leading, *shapes[name].shape), shapes[name].dtype, sharding=here
            )
            for name, stored in stored_names.items()
        }
        found = checkpoints.read_arrays(path, targets) if targets else {}
        tree = trees.rebuilt(model.shapes, (found.get(stored_names.get(n, "")) for n in shapes))
        return {name: branch for name, branch in tree.items() if jax.tree.leaves(branch)}

    whole = {name: f"global_model/{name}" for name in shapes}
    return part(index["common"]), part(index["own"], clients), part(whole)
