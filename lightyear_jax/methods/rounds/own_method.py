"""A user's whole method, written by hand, as an algorithm."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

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
from lightyear_jax.methods.rounds.algorithm import Algorithm, Start
from lightyear_jax.methods.rounds.federation import Federation
from lightyear_jax.methods.rounds.method import Info, Method, State, check_stacks
from lightyear_jax.methods.rounds.needs import Facts, Needs
from lightyear_jax.methods.rounds.round import Round
from lightyear_jax.models.adapter import Model

PROTOCOL = ("init", "step", "global_model", "client_models")
_SUPPLIED = ("clients", "trainer")
# On one device, unless more are asked for, it need not deal with padded stacks.
_NEEDS = Needs(links="none", trains=False, parallel=False)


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
    def unused(self) -> set[str]:
        return set()

    @property
    def needs(self) -> Needs:
        """Its source need not be a `Method`, and then has the two flags only if it sets them."""
        uses_graph, validates = (
            getattr(self.source, flag, getattr(Method, flag))
            for flag in ("uses_graph", "needs_shared_validation")
        )
        return _NEEDS.but(
            links="graph" if uses_graph else "none",
            shared_validation=bool(validates),
            train_keys="all" if "trainer" in self.awaited else "none",
        )

    def resolve(self, facts: Facts) -> "Adapted":
        remedy = "a whole method decides what is sent. Write it as an Algorithm instead."
        facts.refuse(remedy, "stages", "network", "server", "clock")
        if facts.pipeline.amounts is not None:
            raise InputError(f"Epochs or steps for each client have no meaning here: {remedy}")
        if facts.model.whole is not facts.model:
            raise InputError(f"model.frozen and model.personal have no meaning here: {remedy}")
        if facts.attackers:
            facts.refuse(remedy, "poison")
        method, given = self.source, {"clients": facts.clients, "trainer": facts.trainer}
        if supplied := {name: given[name] for name in self.awaited}:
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
        numbers = int | float | np.ndarray | Array
        is_tree = isinstance(method, Method)
        if is_tree and all(isinstance(leaf, numbers) for leaf in jax.tree.leaves(method)):
            held = Partial(_itself, method)
        else:  # it then compiles for each run
            held = Partial(lambda: method)
        return Adapted(held, facts.model, self.needs.shared_validation)


class Adapted(Algorithm):
    """`method()` gives the user's. Its models are kept beside its state, for `load` to find.

    The stacks of a `State` are sharded. Any other state is replicated.
    """

    method: Callable[[], Any]
    model: Model = options.resolved()
    validates: bool = options.resolved()

    @property
    def needs(self) -> Needs:
        return _NEEDS.but(shared_validation=self.validates)

    def first_state(self, start: Start) -> State:
        return self._packed(0, self.method().init(start.key, start.federation), start.federation)

    def run_round(self, round: Round) -> tuple[State, Info]:
        state, federation = round.state, round.federation
        own, info = self.method().step(round.seed, self._unpacked(state), federation)
        after = self._packed(state.round + 1, own, federation)
        with refusing("A method's step must return a state of the shapes and types that it got."):
            chex.assert_trees_all_equal_shapes_and_dtypes(after, state)
        return after, dict(info or {})

    def global_model(self, state: State, mean: Callable[[Tree], Tree]) -> Variables:
        model = self.method().global_model(self._unpacked(state))
        with refusing("global_model must return variables of the config's model."):
            chex.assert_trees_all_equal_shapes(model, self.model.shapes)
        return dict(model)

    def _packed(self, round: Any, own: Tree, federation: Federation) -> State:
        own = jax.tree.map(jnp.asarray, own)
        models = self.method().client_models(own)
        stack = jax.eval_shape(lambda one: trees.repeat(one, federation.clients), self.model.shapes)
        with refusing("client_models must return a stack of the config's model, a row a client."):
            chex.assert_trees_all_equal_shapes(models, stack)
        per_client = {"model": federation.axis.pad(models)}
        if not isinstance(own, State):
            return State(round, per_client, {"own": own})
        check_stacks(own, federation)
        shared = {"own": own.replace(per_client={})}
        return State(round, per_client | {"own": own.per_client}, shared)

    def _unpacked(self, state: State) -> Tree:
        own = state.shared["own"]
        return own.replace(per_client=state.per_client["own"]) if isinstance(own, State) else own


def _itself(method: Method) -> Method:
    return method
