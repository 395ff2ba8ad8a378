"""A validated config, and the way back to the keys that rerun it."""

import dataclasses
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from lightyear_jax.config import dotted
from lightyear_jax.config.choices import Choice
from lightyear_jax.config.dotted import DottedKeys
from lightyear_jax.config.sections import (
    AttackChoice,
    CheckpointOptions,
    ComputeOptions,
    EvalOptions,
    MethodChoice,
    ModelChoice,
    RunOptions,
    StageChoice,
)
from lightyear_jax.core import options
from lightyear_jax.core.errors import warn
from lightyear_jax.data.options import DataOptions
from lightyear_jax.host import plugins
from lightyear_jax.host.plugins import FROM_PYTHON, Own
from lightyear_jax.links.reliability import Reliability
from lightyear_jax.links.topology import TopologyOptions
from lightyear_jax.methods.rounds.rule import Rule, Traits
from lightyear_jax.stages import Attack, Stage
from lightyear_jax.stages.compression import Compression
from lightyear_jax.stages.defence import Defence
from lightyear_jax.stages.privacy import Privacy
from lightyear_jax.training.options import TrainOptions
from lightyear_jax.training.server_optimizer import ServerOptimizer

_PLACE_IN_CLUSTER = {
    f"compute.{key}" for key in ("coordinator", "processes", "process", "local_devices")
}


@dataclass(frozen=True)
class Config:
    """A run, described.

    Attributes:
      given: the keys that the user set.
      data_source: `data.source`, or the arrays passed from Python.
      stages: by the name of their table, such as `stages.clip`.
    """

    given: frozenset[str]
    run: RunOptions
    data: DataOptions
    data_source: Any
    model: Choice[ModelChoice, Any]
    train: TrainOptions
    topology: TopologyOptions
    attack: Choice[AttackChoice, Attack]
    stages: dict[str, Choice[StageChoice, Stage]]
    defence: Defence
    network: Reliability
    privacy: Privacy
    compression: Compression
    server: ServerOptimizer
    method: Choice[MethodChoice, Rule]
    compute: ComputeOptions
    eval: EvalOptions
    checkpoint: CheckpointOptions

    @property
    def traits(self) -> Traits:
        return Traits.of(self.method.part)

    @property
    def ignored(self) -> set[str]:
        """The keys that have no effect on this run."""
        traits, topology, train = self.traits, self.topology.unused, self.train
        if not traits.uses_graph:
            topology = options.declared(TopologyOptions).keys() - (
                {"degree"} if traits.uses_degree else set()
            )
        if "optimizer" in traits.ignored_train_keys:  # then it cannot silence other keys
            train = train.replace(optimizer=TrainOptions.optimizer)
        shared = {"validation_source", "label_map", "imbalance"}
        persistence = set() if traits.keeps_own_models else {"persistent"}
        unused: dict[str, Collection[str]] = {
            "data": self.data.unused | (set() if traits.needs_shared_validation else shared),
            "train": train.unused | traits.ignored_train_keys,
            "topology": topology,
            "method": traits.unused,
            "attack": self.attack.part.unused
            | (persistence if self.attack.part.persists else set()),
            "defence": self.defence.unused | (set() if self.defence.steps else {"before"}),
            "privacy": self.privacy.unused,
            "compression": self.compression.unused
            | (set() if traits.uses_graph else {"consensus"}),
            "server": self.server.unused,
            **{name: stage.part.unused for name, stage in self.stages.items()},
        }
        return {f"{section}.{key}" for section, keys in unused.items() for key in keys}

    @property
    def neutral(self) -> set[str]:
        """The keys that were added after runs were stored, and that stand at their defaults."""
        keys = set()
        for prefix, section in self._sections().items():
            for one in (section.head, section.part) if isinstance(section, Choice) else [section]:
                if dataclasses.is_dataclass(cls := one if isinstance(one, type) else type(one)):
                    keys |= {prefix + key for key in options.neutral(cls, _values(section))}
        return keys

    @property
    def own_parts(self) -> list[tuple[str, str, Any]]:
        """For each part that is the user's own: its key, `file.py:name` or FROM_PYTHON, and it."""
        chosen = [
            (f"{prefix}name", one.name, one.part)
            for prefix, one in self._sections().items()
            if isinstance(one, Choice)
            and (one.name == FROM_PYTHON or plugins.is_reference(one.name))
        ]
        return chosen + [
            (key, one.reference, one.function)
            for key, value in self._in_effect().items()
            for one in (value if isinstance(value, tuple) else [value])
            if isinstance(one, Own)
        ]

    def dotted_keys(self) -> DottedKeys:
        """Every key that has an effect, with its value as a file would have it."""

        def written(value: Any) -> Any:
            if isinstance(value, Own):
                return value.reference
            return tuple(map(written, value)) if type(value) is tuple else value

        return {key: written(value) for key, value in self._in_effect().items()}

    def warn_of_ignored(self) -> None:
        if keys := sorted(self.given & self.ignored - {"defence.before"}):
            warn(
                f"Ignored, as without effect on this run of {self.method.name}: {', '.join(keys)}."
            )

    def _in_effect(self) -> DottedKeys:
        left_out, flat = self.ignored | _PLACE_IN_CLUSTER, dict[str, Any]()
        for prefix, section in self._sections().items():
            values = {k: v for k, v in _values(section).items() if prefix + k not in left_out}
            flat |= dotted.flatten(values, prefix)
        return flat

    def _sections(self) -> dict[str, Any]:
        """By the prefix of their keys, in the order of a stored config."""
        tables = {n: getattr(self, n) for n in ("data", "model", "train", "topology", "attack")}
        later = ("defence", "network", "privacy", "compression", "server", "method", "compute")
        tables |= self.stages | {n: getattr(self, n) for n in (*later, "eval", "checkpoint")}
        return {"": self.run} | {f"{name}.": table for name, table in tables.items()}


def _values(section: Any) -> dict[str, Any]:
    return section.table if isinstance(section, Choice) else options.values_of(section)
