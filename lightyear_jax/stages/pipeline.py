"""The parts around a method, and its stages in order, with the keys and the state of each."""

from collections import OrderedDict
from collections.abc import Collection, Mapping
from typing import Any, Literal, Self, cast, get_args

import chex
import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from lightyear_jax.compute.mapping import ClientAxis
from lightyear_jax.core import keys, options, trees
from lightyear_jax.core.errors import InputError, refusing
from lightyear_jax.core.trees import Tree, Variables
from lightyear_jax.links.clock import Clock
from lightyear_jax.links.reliability import Reliability
from lightyear_jax.links.traffic import payload
from lightyear_jax.stages.attack import Attack
from lightyear_jax.stages.compression import Compression
from lightyear_jax.stages.defence import Defence
from lightyear_jax.stages.privacy import Privacy
from lightyear_jax.stages.stage import Context, Messages, Place, Senders, Stage
from lightyear_jax.training.server_optimizer import ServerOptimizer

PLACES: tuple[Place, ...] = get_args(Place)
PLAN = "attack plan"
"""Its entry in the shared state."""
States = dict[str, Tree]
"""By the stage's name. A stage without a state has no entry."""
Feature = Literal[
    "privacy",
    "compression",
    "server",
    "network",
    "clock",
    "deadline",
    "poison",  # an attack on data
    "plan",  # an attack that keeps a plan
    "tailoring",  # an attack with a message for each receiver
    "stages",  # any stage or attack that changes what is sent
    "updates",  # one of those that reads the models from before training
    "pre_aggregate",  # one of those that a server applies
]


class Pipeline(struct.PyTreeNode):
    """A stage's name is its config table's, such as `stages.clip`. Its keys derive from that.

    `[privacy]`, `[compression]` and `[defence]` are among the `stages`, if they are on.

    Attributes:
      amounts: each client's epochs or steps, if they differ.
    """

    attack: Attack
    stages: OrderedDict[str, Stage]
    links: Reliability
    server: ServerOptimizer | None
    clock: Clock | None = None
    amounts: Any = None

    @property
    def privacy(self) -> Privacy | None:
        return cast(Privacy | None, self.stages.get("privacy"))

    @property
    def compression(self) -> Compression | None:
        return cast(Compression | None, self.stages.get("compression"))

    @property
    def defence(self) -> Defence | None:
        return cast(Defence | None, self.stages.get("defence"))

    @property
    def server_options(self) -> ServerOptimizer:
        return self.server or ServerOptimizer()

    @property
    def features(self) -> dict[Feature, str]:
        """Those that the run uses, each with the part to name in a message."""
        tables: dict[Feature, object] = {
            "privacy": self.privacy,
            "compression": self.compression,
            "server": self.server,
            "network": not self.links.is_perfect,
            "clock": self.clock,
        }
        found = {table: f"[{table}]" for table, part in tables.items() if part}
        if self.clock and self.clock.deadline is not None:
            found["deadline"] = "clock.deadline"
        found |= {"poison": "[attack]"} if self.attack.poisons_data else {}
        found |= {"plan": f"[attack] {type(self.attack).__name__}"} if self.attack.plans else {}
        for name, stage in reversed(self.at().items()):
            kinds: dict[Feature, bool] = {
                "stages": True,
                "updates": stage.reads_updates,
                "pre_aggregate": stage.place == "pre_aggregate",
                "tailoring": stage is self.attack and self.attack.tailors,
            }
            found |= {kind: f"[{name}] {type(stage).__name__}" for kind in kinds if kinds[kind]}
        return found

    def resolve(self, senders: Senders) -> Self:
        stages = OrderedDict((name, stage.resolve(senders)) for name, stage in self.stages.items())
        return self.replace(attack=self.attack.resolve(senders), stages=stages)

    def with_stage(self, name: str, stage: Stage | None) -> Self:
        stages = (self.stages | {name: stage}).items()
        return self.replace(stages=OrderedDict((name, one) for name, one in stages if one))

    def with_options(self, values: Mapping[str, Any]) -> Self:
        """With these dotted keys of `[attack]` and `[server]` set."""
        attack, server = (options.table(values, name) for name in ("attack", "server"))
        optimizer = self.server_options.replace(**server) if server else self.server
        return self.replace(attack=self.attack.replace(**attack), server=optimizer)

    def at(self, places: Collection[Place] = PLACES) -> dict[str, Stage]:
        """The stages that act at `places`. An attack on data alone has no part here."""
        named: dict[str, Stage] = {"attack": self.attack} if self.attack.forges else {}
        if self.compression and not self.compression.reads_updates:  # levels go first
            named["compression"] = self.compression
        named |= self.stages
        return {name: s for place in places for name, s in named.items() if s.place == place}

    def init(
        self, key: Array, model: Variables, message: Variables, ids: Array, axis: ClientAxis
    ) -> tuple[States, States]:
        """The clients' own states, as stacks, and the shared ones.

        Up to the attack, stages act on the shapes `model`, and from then on on `message`.
        """
        own, shared = {}, {}
        for name, stage in self.at().items():

            def first(key: Array, stage: Stage = stage) -> Tree:
                zeros = trees.zeros_like(model if stage.place in PLACES[:2] else message)
                return jax.tree.map(jnp.asarray, stage.init(key, trees.floats(zeros)))

            if stage.state_per_client:
                own[name] = axis.map(first, keys.per_client(keys.derive(key, f"{name} state"), ids))
            else:
                shared[name] = first(keys.derive(key, f"{name} state"))
        return _with_leaves(own), _with_leaves(shared)

    def apply(
        self,
        places: Collection[Place],
        key: Array,
        states: States,
        messages: Messages,
        context: Context,
    ) -> tuple[Messages, States]:
        states = dict(states)
        for name, stage in self.at(places).items():
            state = states.get(name)
            result = stage.apply(keys.derive(key, name, context.round), state, messages, context)
            if not (isinstance(result, tuple) and len(result) == 2):
                raise InputError(f"[{name}] apply must return (messages, state).")
            with refusing(f"[{name}] apply must return a state like the one that init gives."):
                chex.assert_trees_all_equal_shapes_and_dtypes(
                    jax.tree.map(jnp.asarray, result[1]), state
                )
            with refusing(f"[{name}] apply must keep the messages' shapes and types."):
                chex.assert_trees_all_equal_shapes_and_dtypes(result[0], messages)
            messages, states[name] = result
        return messages, _with_leaves(states)

    def message_bytes(self, message: Variables) -> int:
        """The size in which a message of these shapes leaves its sender."""
        size = payload(message)
        for stage in self.at(PLACES[:-1]).values():
            size = int(stage.message_bytes(size, message))
        return size


def _with_leaves(states: States) -> States:
    return {name: state for name, state in states.items() if jax.tree.leaves(state)}
