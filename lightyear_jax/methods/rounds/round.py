"""What every kind of round shares: its first state, its stages, and its size in bytes."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any, ClassVar, Generic, Self, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from lightyear_jax.compute.samples import map_clients, of_clients
from lightyear_jax.compute.unplaced import unplaced
from lightyear_jax.core import keys, trees
from lightyear_jax.core.trees import Tree, Variables
from lightyear_jax.data.dataset import Subset
from lightyear_jax.methods.rounds.federation import Federation
from lightyear_jax.methods.rounds.method import Info, Method, State
from lightyear_jax.methods.rounds.rule import RunFacts, Traits
from lightyear_jax.methods.rounds.turn import Turn
from lightyear_jax.models.divided import Divided
from lightyear_jax.stages import Context, Messages
from lightyear_jax.stages.pipeline import Pipeline
from lightyear_jax.stages.stage import Place
from lightyear_jax.training.trainer import Trainer

R = TypeVar("R", covariant=True)
Parts = dict[str, Tree]


class Round(Method, Generic[R]):
    """A rule, bound to a model, its training and the stages.

    Attributes:
      reads_listings: whether its clients' samples may be listed rows of one pool.
      groups_by_size: whether clients that train side by side are grouped by their sizes.
    """

    reads_listings: ClassVar[bool] = False
    groups_by_size: ClassVar[bool] = True

    rule: R
    trainer: Trainer
    pipeline: Pipeline

    @classmethod
    def of(cls, rule: Any, facts: RunFacts, *more: Any) -> Self:
        return cls(facts.clients, rule, facts.trainer, facts.pipeline, *more)

    @property
    def message(self) -> Variables:
        """The shapes of the collections that a client sends through the stages."""
        return {"params": self.trainer.model.shapes["params"]}

    def first_state(self, key: Array, federation: Federation) -> tuple[Parts, Parts]:
        """`per_client` and `shared`, without the stages'."""
        raise NotImplementedError

    def init(self, key: Array, federation: Federation) -> State:
        per_client, shared = self.first_state(key, federation)
        own, common = self.pipeline.init(key, self.message, federation.ids, federation.axis)
        if isinstance(model := self.trainer.model, Divided) and model.frozen:
            shared["frozen"] = model.frozen_part(self._whole_model(key, federation.pretrained))
        return State(jnp.zeros((), jnp.int32), per_client | own, shared | common)

    def step(self, key: Array, state: State, federation: Federation) -> tuple[State, Info]:
        return self.holding(state).advance(key, state, federation)

    def advance(self, key: Array, state: State, federation: Federation) -> tuple[State, Info]:
        """`step`, once the model holds its frozen parameters."""
        raise NotImplementedError

    def holding(self, state: State) -> Self:
        if not isinstance(model := self.trainer.model, Divided) or not model.frozen:
            return self
        held = model.holding(unplaced(state.shared["frozen"]))
        return self.replace(trainer=self.trainer.replace(model=held))

    def trained(
        self, train: Callable[..., Tree], turn: Turn, own: Parts, *shared: Tree
    ) -> tuple[Variables, Tree]:
        """Stacks of the models to send, and of all else that training gives.

        `train(trainer, samples, key, its row of own, *shared)` returns both for one client. Under
        an attack on data, attackers train a second time for the model that they send. The rows of
        the absent mean nothing.
        """
        federation, attack = turn.federation, self.pipeline.attack
        seeds = turn.seeds("train")
        stacks = (of_clients(federation.train, turn.rows), seeds, trees.take(own, turn.rows))
        each = partial(map_clients, federation.axis, shared=shared)
        present = None if turn.present is None else (turn.present, federation.train.profile)
        models, rest = each(partial(train, self.trainer), *stacks, only=present)
        if not attack.poisons_data or (federation.poisoners and federation.poisoners.is_empty):
            return models, rest
        poison = partial(attack.poison, classes=self.trainer.model.classes)
        poisoner, only = self.trainer.replace(poison=poison), (turn.attackers, federation.poisoners)
        if attack.persists and Traits.of(self.rule).keeps_own_models:
            poisoned = each(partial(train, poisoner), *stacks, only=only)
            return trees.where(turn.attackers, poisoned, (models, rest))  # type: ignore[no-any-return]
        poisoned = each(lambda *arguments: train(poisoner, *arguments)[0], *stacks, only=only)
        return trees.where(turn.attackers, poisoned, models), rest

    def staged(
        self, places: Collection[Place], turn: Turn, state: State, messages: Messages
    ) -> tuple[Messages, State]:
        """The messages after the stages at `places`, and the state with theirs renewed."""
        names = self.pipeline.at(places)
        own = {name: state.per_client[name] for name in names if name in state.per_client}
        common = {name: state.shared[name] for name in names if name in state.shared}
        before, context = trees.take(own, turn.rows), self.context(turn)
        messages, states = self.pipeline.apply(places, turn.key, before | common, messages, context)
        after = turn.unless_absent({name: states[name] for name in own}, before)
        own = turn.federation.axis.put(own, turn.rows, after)
        return messages, state.updated(own, {name: states[name] for name in common})

    def context(self, turn: Turn) -> Context:
        federation, roles = turn.federation, (turn.attackers, turn.honest)
        return Context(turn.round, federation.rounds, *roles, self.trainer.model, federation.axis)

    def initial_model(self, key: Array, pretrained: Tree) -> Variables:
        return self.trainer.model.divide(self._whole_model(key, pretrained))

    def _whole_model(self, key: Array, pretrained: Tree) -> Variables:
        fresh = self.trainer.model.whole.init(keys.derive(key, "init"))
        return dict(trees.merge(pretrained, fresh))

    def initial_models(self, key: Array, federation: Federation, same: bool) -> Variables:
        """A padded stack of starting models."""
        if same:
            return dict(
                trees.repeat(self.initial_model(key, federation.pretrained), len(federation.ids))
            )
        seeds = keys.per_client(key, federation.ids)
        return dict(federation.axis.map(self.initial_model, seeds, shared=(federation.pretrained,)))

    def mean_model(self, stack: Variables) -> Variables:
        """The mean of the real clients' rows of a padded stack."""
        if not (leaves := jax.tree.leaves(stack)):
            return stack
        real = jnp.arange(len(leaves[0])) < self.clients
        mean = trees.weighted_sum(trees.floats(stack), real / self.clients)
        return dict(trees.merge(mean, trees.take(stack, 0)))

    def global_model(self, state: State) -> Variables:
        common, own = Method.model_parts(self, state)
        return self.completed({**common, **self.mean_model(own)}, state)

    @property
    def states_epsilon(self) -> bool:
        return False

    def without_epsilon(self, reason: str) -> Self:
        return self

    @property
    def has_global_score(self) -> bool:
        return True

    def model_parts(self, state: State) -> tuple[Variables, Variables]:
        common, own = self.stored_parts(state)
        return self.completed(common, state), self.trainer.model.join(own)

    def stored_parts(self, state: State) -> tuple[Variables, Variables]:
        """`model_parts`, as the rounds keep them."""
        return super().model_parts(state)

    def completed(self, variables: Variables, state: State) -> Variables:
        """With the personal and the frozen parameters where the model's author put them."""
        return dict(trees.joined(self.trainer.model.join(variables), state.shared.get("frozen")))

    def summary(self, rounds: int) -> tuple[dict[str, Any], dict[str, str]]:
        """What it adds to the summary of so many rounds, and why any of that is None."""
        return {}, {}

    def planned_state(self, hollow: Federation) -> State:
        """The state's shapes, from a federation without data."""
        return jax.eval_shape(lambda: self.init(jax.random.key(0), hollow))  # type: ignore[no-any-return]

    @property
    def clients_at_once(self) -> int:
        """How many clients it works on side by side, and so how many devices it can use."""
        return self.clients

    @property
    def gathered_bytes(self) -> int:
        """What each device would hold of other clients on an axis that gathers; 0 if none may."""
        return 0

    def busy_devices(self, facts: RunFacts) -> int:
        """With more, the others would wait for the device of its costliest client."""
        return self.clients

    def training_bytes(self, facts: RunFacts) -> int:
        """About what one client's work holds while it runs."""
        trainer, model = self.trainer, self.trainer.model
        optimizer = trees.nbytes(jax.eval_shape(trainer.new_optimizer, model.shapes))
        each = trees.nbytes(model.example) + model.activation_bytes
        activations = each * trainer.options.batch_size
        if trainer.after_first_layer:
            rows = facts.capacities[Subset.TRAIN]
            activations += rows * (4 * rows + each)
        return 2 * trees.nbytes(model.shapes) + optimizer + activations

    def judging_bytes(self, facts: RunFacts, images: int) -> int:
        """The same for judging one model on validation data, of which it takes `images` at once."""
        return 0
