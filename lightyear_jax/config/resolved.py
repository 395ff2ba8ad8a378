"""A validated config, and the way back to the keys that rerun it."""

from collections import OrderedDict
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
from lightyear_jax.links.clock import ClockOptions
from lightyear_jax.links.reliability import Reliability
from lightyear_jax.links.topology import TopologyOptions
from lightyear_jax.methods import Algorithm, Needs
from lightyear_jax.methods.rounds.own_method import OwnMethod
from lightyear_jax.stages import Attack, Stage
from lightyear_jax.stages.compression import Compression
from lightyear_jax.stages.defence import Defence
from lightyear_jax.stages.pipeline import Pipeline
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
      needs: what the method has declared.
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
    clock: ClockOptions | None
    privacy: Privacy
    compression: Compression
    server: ServerOptimizer
    method: Choice[MethodChoice, Algorithm | OwnMethod]
    needs: Needs
    compute: ComputeOptions
    eval: EvalOptions
    checkpoint: CheckpointOptions

    @property
    def ignored(self) -> set[str]:
        """The keys that have no effect on this run."""
        needs, has_graph = self.needs, self.needs.links == "graph"
        topology = options.declared(TopologyOptions).keys() - (
            {"degree"} if needs.degree else set()
        )
        train = self.train.unused
        if needs.train_keys != "all":  # then the optimiser cannot silence the rate's keys
            read = TrainOptions.RATE_KEYS if needs.train_keys == "rate" else ()
            train = self.train.replace(optimizer=TrainOptions.optimizer).unused
            train |= options.declared(TrainOptions).keys() - read
        shared = (
            set() if needs.shared_validation else {"validation_source", "label_map", "imbalance"}
        )
        keeps_own = needs.trains and needs.links != "server"
        persistence = {"persistent"} if self.attack.part.persists and not keeps_own else set()
        unused: dict[str, Collection[str]] = {
            "data": self.data.unused | shared,
            "train": train,
            "topology": self.topology.unused if has_graph else topology,
            "method": self.method.part.unused,
            "attack": self.attack.part.unused | persistence,
            "defence": self.defence.unused | (set() if self.defence.steps else {"before"}),
            "clock": {"deadline"} if needs.links == "none" else (),
            "privacy": self.privacy.unused,
            "compression": self.compression.unused | (set() if has_graph else {"consensus"}),
            "server": self.server.unused,
            **{name: stage.part.unused for name, stage in self.stages.items()},
        }
        return {f"{section}.{key}" for section, keys in unused.items() for key in keys}

    @property
    def pipeline(self) -> Pipeline:
        stages = {name: stage.part for name, stage in self.stages.items()}
        tables = {"privacy": self.privacy, "compression": self.compression, "defence": self.defence}
        stages |= {name: stage for name, stage in tables.items() if stage.is_on}  # type: ignore[attr-defined]
        server = self.server if self.server.is_on else None
        return Pipeline(self.attack.part, OrderedDict(stages), self.network, server)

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
        later = ("defence", "network", "clock", "privacy", "compression", "server", "method")
        tables |= self.stages | {
            n: getattr(self, n) for n in (*later, "compute", "eval", "checkpoint")
        }
        return {"": self.run} | {f"{name}.": table for name, table in tables.items() if table}


def _values(section: Any) -> dict[str, Any]:
    return section.table if isinstance(section, Choice) else options.values_of(section)
