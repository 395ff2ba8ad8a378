"""A user's whole method, fitted to the runner."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from lightyear_jax.core import options, trees
from lightyear_jax.core.errors import InputError, refusing
from lightyear_jax.core.trees import Tree, Variables
from lightyear_jax.host import plugins
from lightyear_jax.methods.rounds.federation import Federation
from lightyear_jax.methods.rounds.method import Info, Method, State
from lightyear_jax.methods.rounds.round import Parts, Round
from lightyear_jax.methods.rounds.rule import RunFacts
from lightyear_jax.training.options import TrainOptions

PROTOCOL = ("init", "step", "global_model", "client_models")
_SUPPLIED = ("clients", "trainer")


def is_method(thing: Any) -> bool:
    return not isinstance(thing, type) and all(callable(getattr(thing, n, None)) for n in PROTOCOL)


@dataclass(frozen=True, repr=False)
class OwnMethod:
    """A method, or a class or factory of one that waits for `clients` or `trainer`."""

    source: Any
    arguments: dict[str, Any]

    def __repr__(self) -> str:
        return str(getattr(self.source, "__qualname__", type(self.source).__qualname__))

    @property
    def awaited(self) -> list[str]:
        if is_method(self.source) or not callable(self.source):
            return []
        return [
            n for n in plugins.required(self.source) if n in _SUPPLIED and n not in self.arguments
        ]

    @property
    def uses_graph(self) -> bool:
        return bool(getattr(self.source, "uses_graph", True))

    @property
    def needs_shared_validation(self) -> bool:
        return bool(getattr(self.source, "needs_shared_validation", False))

    @property
    def ignored_train_keys(self) -> frozenset[str]:
        return frozenset(() if "trainer" in self.awaited else options.declared(TrainOptions))

    def resolve(self, facts: RunFacts) -> "OwnMethod":
        remedy = "a whole method decides what is sent. Write a PeerRule or a ServerRule instead."
        facts.pipeline.refuse(remedy)
        facts.pipeline.refuse_tables(remedy, "network", "server")
        if facts.trainer.model.whole is not facts.trainer.model:
            raise InputError(f"model.frozen and model.personal have no meaning here: {remedy}")
        if facts.attackers:
            facts.pipeline.refuse_poison(remedy)
        return self

    def bind(self, facts: RunFacts) -> "OwnRound":
        method = self.source
        if supplied := {name: getattr(facts, name) for name in self.awaited}:
            method = plugins.call(self.source, supplied | self.arguments, "method")
        if not is_method(method):
            raise InputError(
                f"{self} gives {type(method).__name__}. Return one with {', '.join(PROTOCOL)}."
            )
        if getattr(method, "clients", facts.clients) != facts.clients:
            raise InputError(
                f"The method was made for {method.clients} clients, and the run has "
                f"{facts.clients}. Match data.clients to it."
            )
        leaves = jax.tree.leaves(method)
        if isinstance(method, Method) and all(
            isinstance(a, int | float | np.ndarray | Array) for a in leaves
        ):
            return OwnRound.of(Partial(_itself, method), facts)
        return OwnRound.of(Partial(lambda: method), facts)  # no pytree: it compiles for each run


class OwnRound(Round[Callable[[], Any]]):
    """`rule()` gives the user's method. Its models are kept beside its state, for `load` to find.

    The stacks of a `State` are sharded. Any other state is replicated.
    """

    @property
    def clients_at_once(self) -> int:
        return 1  # unless asked, it need not deal with stacks that are padded for several devices

    def planned_state(self, hollow: Federation) -> State:
        """Only the models are known: its `init` may read the data."""
        return State(jnp.zeros((), jnp.int32), {"model": self._stack_of(len(hollow.ids))}, {})

    def first_state(self, key: Array, federation: Federation) -> tuple[Parts, Parts]:
        return self._packed(self.rule().init(key, federation), federation)

    def advance(self, key: Array, state: State, federation: Federation) -> tuple[State, Info]:
        own, info = self.rule().step(key, self._unpacked(state), federation)
        after = state.advanced(*self._packed(own, federation))
        with refusing("A method's step must return a state of the shapes and types that it got."):
            chex.assert_trees_all_equal_shapes_and_dtypes(after, state)
        return after, cast(Info, dict(info or {}))

    def global_model(self, state: State) -> Variables:
        model = self.rule().global_model(self._unpacked(state))
        with refusing("global_model must return variables of the config's model."):
            chex.assert_trees_all_equal_shapes(model, self.trainer.model.shapes)
        return dict(model)

    def _stack_of(self, rows: int) -> Tree:
        return jax.eval_shape(lambda one: trees.repeat(one, rows), self.trainer.model.shapes)

    def _packed(self, own: Tree, federation: Federation) -> tuple[Parts, Parts]:
        own = jax.tree.map(jnp.asarray, own)
        models = self.rule().client_models(own)
        with refusing("client_models must return a stack of the config's model, a row a client."):
            chex.assert_trees_all_equal_shapes(models, self._stack_of(self.clients))
        per_client = {"model": federation.axis.pad(models)}
        if not isinstance(own, State):
            return per_client, {"own": own}
        with refusing("Each stack in a State's per_client needs len(federation.ids) rows."):
            chex.assert_tree_shape_prefix(own.per_client, federation.ids.shape)
        return per_client | {"own": own.per_client}, {"own": own.replace(per_client={})}

    def _unpacked(self, state: State) -> Tree:
        own = state.shared["own"]
        return own.replace(per_client=state.per_client["own"]) if isinstance(own, State) else own


def _itself(method: Method) -> Method:
    return method
