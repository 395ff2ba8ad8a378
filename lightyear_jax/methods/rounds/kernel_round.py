"""What NTK-DFL and NTK-FL share: pooling clients' samples, and evolving a model on them."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, ClassVar, Literal, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax
from numpy.typing import NDArray

from lightyear_jax.compute.coding import sparse_bits
from lightyear_jax.compute.samples import Samples, Split
from lightyear_jax.core import keys, trees
from lightyear_jax.core.errors import InputError, human_bytes
from lightyear_jax.core.options import Options, declared, option
from lightyear_jax.core.tasks import Task
from lightyear_jax.core.trees import Tree, Variables
from lightyear_jax.kernels import evolution
from lightyear_jax.kernels.network_function import Network
from lightyear_jax.kernels.ntk import Backend
from lightyear_jax.kernels.structured import DEFAULT_BUDGET
from lightyear_jax.methods.rounds import kernel_sides
from lightyear_jax.methods.rounds.compressed_jacobians import JacobianCodec
from lightyear_jax.methods.rounds.round import Round
from lightyear_jax.methods.rounds.rule import RunFacts
from lightyear_jax.methods.rounds.turn import Turn
from lightyear_jax.models.adapter import Model
from lightyear_jax.training.options import TrainOptions

MAX_KERNEL_SIDE = 46_000  # its entries must be countable in 32 bits
_GRAPHS_READ = 8  # of a dynamic topology, whose later ones are drawn alike


class NtkRule(Options):
    """The options of a method that trains by kernel evolution. η is `train.lr`."""

    train_defaults: ClassVar[Mapping[str, Any]] = {"lr": 0.01, "lr_decay": math.exp(-0.07)}
    ignored_train_keys: ClassVar[frozenset[str]] = frozenset(declared(TrainOptions)) - {
        *("lr", "lr_decay", "schedule", "warmup", "step_rounds", "step_factor")
    }

    steps: tuple[int, ...] = option(
        evolution.STEPS, "the numbers of steps to choose among", ge=1, le=1_000_000
    )
    loss: evolution.Loss = option("cross_entropy", "the loss that the outputs descend")
    solver: evolution.Solver = option(
        "auto", "chebyshev for cross_entropy; eigh or expm for squared"
    )
    tolerance: float = option(
        evolution.TOLERANCE, "relative error of a chebyshev step", ge=1e-6, lt=1
    )
    backend: Backend = option("auto", "how the kernel is computed")
    batches: int = option(1, "Jacobian batching: evolve on this many parts in turn", ge=1)
    subsample: int = option(1, "use one in this many samples a round", ge=1)
    projection: int | None = option(None, "project the inputs to this many dimensions", ge=1)
    top_k: float | None = option(None, "share of each Jacobian tensor that is sent", gt=0, le=1)
    bits: int | None = option(None, "quantise each Jacobian tensor to this many bits", ge=1, le=24)
    send: Literal["jacobian", "factors"] = option(
        "jacobian", "or each layer's inputs and sensitivities, whose product it is", added=True
    )

    @property
    def input_projection(self) -> int | None:
        return self.projection

    @property
    def codec(self) -> JacobianCodec | None:
        compressed = self.top_k is not None or self.bits is not None
        return JacobianCodec(self.top_k, self.bits) if compressed else None

    def members(self, facts: RunFacts) -> int:
        """The most clients whose samples enter one kernel."""
        raise NotImplementedError

    def bind(self, facts: RunFacts) -> Round[Any]:
        raise NotImplementedError

    def part_sizes(self, facts: RunFacts) -> list[int]:
        """How many samples the largest members bring to one kernel."""
        sizes = np.sort(facts.train_sizes)[::-1][: self.members(facts)]
        return list(map(int, -(-sizes // (self.subsample * self.batches))))

    def kernel_side(self, facts: RunFacts) -> int:
        """N, rounded up so that partitions of about one size share their compiled round."""
        parts = self.part_sizes(facts)
        return min(-(-sum(parts) // 8) * 8, len(parts) * parts[0])

    def shorter_sides(self, facts: RunFacts) -> tuple[int, ...]:
        """Those that serve the smaller neighbourhoods of an uneven graph."""
        if facts.graph is None:
            return ()
        return kernel_sides.shorter_sides(self.real_sides(facts), self.kernel_side(facts))

    def real_sides(self, facts: RunFacts) -> NDArray[Any]:
        """[graphs, clients]: the samples in each neighbourhood's kernel."""
        assert facts.graph is not None
        parts = -(-facts.train_sizes // (self.subsample * self.batches))
        neighbours, mask = (table[:_GRAPHS_READ] for table in facts.graph)
        return np.asarray(parts + (parts[neighbours] * mask).sum(2))

    def kernel_bytes(self, facts: RunFacts) -> int:
        model, side = facts.trainer.model, self.kernel_side(facts)
        weights, activations = trees.nbytes(model.shapes), side * model.activation_bytes
        kernel = 4 * side**2 * (3 if self.loss == "cross_entropy" else 8)
        if self.codec:
            jacobians = 3 * weights * max(side, self.part_sizes(facts)[0] * model.classes)
        elif self.backend in ("jacrev", "neural_tangents"):
            jacobians = min(DEFAULT_BUDGET, (2 * side * weights + activations) * model.classes)
        else:
            sensitivities = side * trees.nbytes(model.anatomy.program.layer_results)
            jacobians = min(DEFAULT_BUDGET, 2 * sensitivities * model.classes)
        return kernel + max(jacobians, activations) + 3 * len(self.steps) * weights // 2

    def resolve(self, facts: RunFacts) -> Self:
        facts.pipeline.refuse_tables(
            "an NTK method's traffic is Jacobians. Set method.top_k or method.bits.", "compression"
        )
        if facts.task is not Task.CLASSIFICATION:
            raise InputError(
                f"NTK methods train classifiers, and the data has {facts.task.labels}. "
                "Choose another."
            )
        if facts.trainer.model.personal:
            raise InputError(
                "model.personal has no meaning here: others need all of a model's weights to take "
                "its Jacobian. Unset it, or choose another method."
            )
        evolution.check_settings(self.steps, self.loss, self.solver)
        if self.codec and self.backend != "auto":
            raise InputError("Compressed Jacobians are formed explicitly. Unset method.backend.")
        if self.codec and self.send == "factors":
            raise InputError("method.top_k and method.bits act on Jacobians. Unset method.send.")
        if self.batches * self.subsample > facts.train_sizes.max():
            raise InputError(
                f"method.batches × method.subsample exceeds the {facts.train_sizes.max()} "
                "samples of the largest client. Lower one of them."
            )
        side, needed = self.kernel_side(facts), self.kernel_bytes(facts)
        if side > MAX_KERNEL_SIDE or needed > facts.budget:
            raise InputError(
                f"A kernel over {side:,} samples of {self.members(facts)} clients needs about "
                f"{human_bytes(needed)}. The budget is {human_bytes(facts.budget)}, and the "
                f"limit {MAX_KERNEL_SIDE:,} samples. Lower data.samples_per_client or "
                "topology.degree, or raise method.batches or method.subsample."
            )
        return self


class Pool(NamedTuple):
    """Clients' samples, with the [clients, capacity] order in which this round uses them."""

    train: Samples
    orders: Array

    def read(self, clients: Array, places: Array) -> tuple[Array, Array]:
        """Pixels and labels."""
        rows = self.orders[clients, jnp.minimum(places, self.train.capacity - 1)]
        return self.train.x[clients, rows], self.train.y[clients, rows]


class Members(NamedTuple):
    """[members] facts about the clients whose samples enter one kernel.

    Attributes:
      ids: their rows of the pool.
      counts: how many samples each brings to the round; none for an empty slot.
      foreign: whether its Jacobians and labels cross the network.
    """

    ids: Array
    counts: Array
    foreign: Array
    attacks: Array


R = TypeVar("R", bound=NtkRule, covariant=True)


class KernelRound(Round[R]):
    """Steps 2 to 5 of NTK-DFL.

    Attributes:
      side: the rows of the largest kernel.
      part: the most rows that one client brings to it.
      shorter: the sides of smaller kernels, which clients take where they run one at a time.
    """

    groups_by_size = False

    side: int = struct.field(pytree_node=False)
    part: int = struct.field(pytree_node=False)
    shorter: tuple[int, ...] = struct.field(pytree_node=False)

    @classmethod
    def sized(cls, rule: NtkRule, facts: RunFacts) -> Self:
        side, part = rule.kernel_side(facts), rule.part_sizes(facts)[0]
        return cls.of(rule, facts, side, part, rule.shorter_sides(facts))

    def training_bytes(self, facts: RunFacts) -> int:
        return self.rule.kernel_bytes(facts)

    def pool(self, turn: Turn, train: Samples) -> Pool:
        """`train` is the stack of the turn's clients' splits."""
        shuffle = partial(keys.shuffled, capacity=train.capacity)
        return Pool(train, turn.federation.axis.map(shuffle, turn.seeds("samples"), train.size))

    def gather(self, pool: Pool, members: Members, fetch: Callable[..., Tree]) -> Tree:
        """[parts, N] images and labels, and the member that each came from: -1 for padding.

        `fetch(read, pool, ids, places)` applies `read` where the clients' rows lie.
        """

        def rows_of(part: Array) -> tuple[Array, Array, Array]:
            places = part + self.rule.batches * jnp.arange(self.part)
            used = (places[None] < members.counts[:, None]).ravel()
            first = jnp.argsort(~used)[: self.side]
            return first // self.part, places[first % self.part], used[first]

        senders, places, used = jax.vmap(rows_of)(jnp.arange(self.rule.batches))
        pixels, y = fetch(Pool.read, pool, members.ids[senders], places)
        return pixels, y.astype(jnp.int32), jnp.where(used, senders, -1)

    def evolve(
        self, gathered: Tree, model: Variables, members: Members, like: Samples, lr: Array
    ) -> tuple[Variables, Array]:
        """The evolved model, and the t chosen for each part. `like` standardises the pixels."""
        rule = self.rule

        def on_part(model: Variables, part: Tree) -> tuple[Variables, Array]:
            pixels, y, sender = part
            x = like.standardised(pixels)
            poisoned = self.pipeline.attack.poison(x, y, self.trainer.model.classes)
            x, y = trees.where((members.foreign & members.attacks)[sender], poisoned, (x, y))

            def tangent(network: Network, params: Tree, x: Array) -> evolution.Tangent:
                if rule.codec is None:
                    return evolution.exact_tangent(network, params, x, rule.backend)
                return rule.codec.tangent(network, params, x, sender, members.foreign, self.part)

            settings = (lr, rule.steps, rule.loss, rule.solver, rule.tolerance)
            model, info = evolution.evolve_along(
                tangent, self.trainer.model, model, x, y, sender >= 0, *settings
            )
            return model, info["best_step"]

        return lax.scan(on_part, model, gathered)

    def evolve_unpadded(self, gathered: Tree, *rest: Any) -> tuple[Variables, Array]:
        """`evolve`, on the shortest side that holds the real rows. Under `vmap` all would run."""

        def on_side(side: int) -> tuple[Variables, Array]:
            return self.evolve(jax.tree.map(lambda rows: rows[:, :side], gathered), *rest)

        *_, senders = gathered
        choice = jnp.sum(jnp.array(self.shorter, int) < (senders >= 0).sum(1).max())
        ways = [partial(on_side, side) for side in (*self.shorter, self.side)]
        return lax.switch(choice, ways)  # type: ignore[no-any-return]

    def samples_used(self, train: Split) -> Array:
        """[clients]: how many samples each brings to a round."""
        return -(-train.size // self.rule.subsample)

    def jacobian_traffic(self, links: Array | int, samples: Array) -> list[tuple[Array | int, int]]:
        """Each sample's Jacobian, outputs and label, and over each link the quantiser's ranges."""
        rule, model = self.rule, self.trainer.model
        sizes = [
            leaf.size
            for leaf in jax.tree.leaves(jax.eval_shape(trees.floats, model.shapes["params"]))
        ]
        bits = sum(sparse_bits(model.classes * size, rule.top_k, rule.bits or 32) for size in sizes)
        if rule.send == "factors":
            bits = 32 * _factor_entries(model)
        ranges = 8 * len(sizes) * rule.batches if rule.bits else 0
        return [(samples, -(-bits // 8) + 4 * model.classes + 4), (links, ranges)]


def _factor_entries(model: Model) -> int:
    """A sample's Jacobian in a linear layer is a ⊗ δ_c, for its input a and each class's δ_c.

    An output layer's δ is known. Other tensors go whole, as does a layer for which that is less.
    """
    leaves = trees.named_leaves(jax.eval_shape(trees.floats, model.shapes["params"]))
    entries = {name: model.classes * leaf.size for name, leaf in leaves.items()}
    for layer in model.anatomy.linear_layers(list(leaves)):
        inputs, results = layer.eqn.invars[1 - layer.side].aval.size, layer.eqn.outvars[0].aval.size
        factors = inputs + (0 if layer.is_output else model.classes * results)
        entries[layer.weight] = min(factors, sum(map(entries.pop, layer.names)))
    return int(sum(entries.values()))
