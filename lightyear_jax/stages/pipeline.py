"""The parts around a rule, and its stages in order, with the keys and the state of each."""

from collections import OrderedDict
from collections.abc import Collection
from typing import get_args

import chex
import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from lightyear_jax.compute.mapping import ClientAxis
from lightyear_jax.core import keys, trees
from lightyear_jax.core.errors import InputError, refusing
from lightyear_jax.core.trees import Tree, Variables
from lightyear_jax.links.reliability import Reliability
from lightyear_jax.stages.attack import Attack
from lightyear_jax.stages.compression import Compression
from lightyear_jax.stages.defence import Defence
from lightyear_jax.stages.privacy import Privacy
from lightyear_jax.stages.stage import Context, Messages, Place, Roster, Stage
from lightyear_jax.training.server_optimizer import ServerOptimizer

PLACES: tuple[Place, ...] = get_args(Place)
SENDING: tuple[Place, ...] = ("privatise", "attack", "compress")
States = dict[str, Tree]
"""By the stage's name. A stage without a state has no entry."""


class Pipeline(struct.PyTreeNode):
    """A stage's name is its config table's, such as `stages.clip`. Its keys derive from that."""

    attack: Attack
    stages: OrderedDict[str, Stage]
    defence: Defence = struct.field(default_factory=Defence)
    network: Reliability = struct.field(default_factory=Reliability)
    privacy: Privacy = struct.field(default_factory=Privacy)
    compression: Compression = struct.field(default_factory=Compression)
    server: ServerOptimizer | None = None

    def resolve(self, roster: Roster) -> "Pipeline":
        stages = OrderedDict((name, stage.resolve(roster)) for name, stage in self.stages.items())
        attack, defence = self.attack.resolve(roster), self.defence.resolve(roster)
        return self.replace(attack=attack, stages=stages, defence=defence)

    def at(self, places: Collection[Place] = PLACES) -> dict[str, Stage]:
        """The stages that act at `places`. An attack on data alone has no part here."""
        named = {**({"attack": self.attack} if self.attack.forges else {}), **self.stages}
        named |= {"privacy": self.privacy} if self.privacy.is_on else {}
        named |= {"compression": self.compression} if self.compression.is_on else {}
        named |= {"defence": self.defence} if self.defence.steps else {}
        return {name: s for place in places for name, s in named.items() if s.place == place}

    def refuse(
        self, reason: str, among: Collection[Place] = PLACES, of_updates: bool = False
    ) -> None:
        """Refuse any stage at the places `among`, or only one that reads updates."""
        for name, stage in self.at(among).items():
            if stage.reads_updates or not of_updates:
                raise InputError(f"[{name}] {type(stage).__name__} has no meaning here: {reason}")

    def refuse_tables(self, reason: str, *tables: str) -> None:
        """Refuse those of the config's `tables` that are in use."""
        in_use = {
            *self.at(),
            "server" * bool(self.server),
            "network" * (not self.network.is_perfect),
        }
        for table in tables:
            if table in in_use:
                raise InputError(f"[{table}] has no meaning here: {reason}")

    def refuse_poison(self, reason: str) -> None:
        if self.attack.poisons_data:
            raise InputError(f"[attack] has no meaning here: {reason}")

    def refuse_tailoring(self, reason: str) -> None:
        if self.attack.tailors:
            self.refuse(reason, ["attack"])

    def refuse_server_stages(self) -> None:
        reason = "peers have no server. Choose a server method."
        self.refuse(reason, ["pre_aggregate"])
        self.refuse_tables(reason, "privacy", "server")

    def init(
        self, key: Array, shapes: Variables, ids: Array, axis: ClientAxis
    ) -> tuple[States, States]:
        """The clients' own states, as stacks, and the shared ones."""
        own, shared = {}, {}
        for name, stage in self.at().items():

            def first(key: Array, stage: Stage = stage) -> Tree:
                return jax.tree.map(
                    jnp.asarray, stage.init(key, trees.floats(trees.zeros_like(shapes)))
                )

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

    def message_bytes(self, before: int, shapes: Variables) -> int:
        for stage in self.at(SENDING).values():
            before = int(stage.message_bytes(before, shapes))
        return before


def _with_leaves(states: States) -> States:
    return {name: state for name, state in states.items() if jax.tree.leaves(state)}
