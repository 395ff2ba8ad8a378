"""How many devices a run takes, how many clients each works on at once, and in what memory."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from lightyear_jax.compute.mapping import AXIS, ClientAxis
from lightyear_jax.compute.rows import even_chunk
from lightyear_jax.compute.samples import Samples
from lightyear_jax.config.sections import ComputeOptions
from lightyear_jax.core import trees
from lightyear_jax.core.errors import InputError, human_bytes
from lightyear_jax.data.client_arrays import ClientArrays
from lightyear_jax.data.dataset import Subset
from lightyear_jax.data.splits import RAM_BYTES_A_CLIENT
from lightyear_jax.data.statistics import Scales
from lightyear_jax.host import plugins
from lightyear_jax.methods import Federation, State
from lightyear_jax.methods.rounds.bound import BoundMethod
from lightyear_jax.methods.rounds.federation import Graph
from lightyear_jax.methods.rounds.needs import Facts
from lightyear_jax.runs.placing import devices, round_bytes

_RUNTIME_BYTES = 550_000_000  # Python, JAX and the compiler
_LEAST_EVALUATED_BYTES = 2**24
_MOST_EVALUATED_BYTES = 2**32  # more would overflow 32-bit indices
_MOST_COPIED_CLIENTS = 100_000
_MOST_GATHERED_BYTES = 2**26  # copying more slows a round on a sparse graph


class Footprint(NamedTuple):
    """Estimated bytes: on one device, in all of this process, and of one checkpoint."""

    device: int
    process: int
    checkpoint: int


def largest_budget(compute: ComputeOptions, offered: Sequence[Any]) -> int:
    """The bytes that a device may use, on the fewest devices that the run could take."""
    [fewest] = devices.counts_to_try(compute, len(offered), clients=1, busy=1)
    return devices.byte_budget(compute, offered[:fewest])


def plan(
    compute: ComputeOptions,
    offered: Sequence[Any],
    method: BoundMethod,
    facts: Facts,
    arrays_on: Callable[[ClientAxis], ClientArrays],
) -> tuple[ClientArrays, Footprint]:
    """The most of the `offered` devices that the run keeps busy, and that its memory allows."""

    def on(count: int) -> tuple[ClientArrays, Footprint]:
        mesh = Mesh(np.array(offered[:count]), (AXIS,))
        own = dataclasses.replace(facts, budget=devices.byte_budget(compute, offered[:count]))
        lockstep = not devices.on_cpu(compute)
        arrays = arrays_on(
            ClientAxis(mesh, lockstep=lockstep, differentiable=compute.differentiable)
        )
        return _plan_bytes(method, own, _listed_if_large(method, own, arrays), compute.chunk)

    clients, busy = method.clients_at_once, method.needs.busy_devices or method.clients
    *more, fewest = devices.counts_to_try(compute, len(offered), clients, busy)
    for count in more:
        with contextlib.suppress(InputError):
            return on(count)
    return on(fewest)


def with_chunk(
    method: BoundMethod, facts: Facts, arrays: ClientArrays, chunk: int
) -> tuple[ClientArrays, Footprint]:
    """The plan on the same devices, if at most `chunk` clients work side by side."""
    known = Scales(np.array(arrays.statistics), arrays.target_scale)
    arrays = dataclasses.replace(arrays, known=known)
    return _plan_bytes(method, facts, arrays, min(chunk, arrays.axis.chunk))


def state_shapes(method: BoundMethod, facts: Facts, arrays: ClientArrays) -> State:
    """The state's shapes, before any data is on the devices."""
    rows, dataset = arrays.axis.padded(facts.clients), arrays.dataset

    def like(dtype: Any, *shape: int) -> Any:
        return jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(dtype))

    def samples(*leading: int) -> Any:
        x, y = (like(one.dtype, *leading, *one.shape[1:]) for one in (dataset.x, dataset.y))
        mean = like(np.float32, *leading[:-1], dataset.x.shape[-1])
        return Samples(x, y, like(np.int32, *leading[:-1]), mean, mean)

    graph = facts.graph and Graph(*(like(t.dtype, len(t), rows, t.shape[2]) for t in facts.graph))
    common = [
        samples(n) if n else None for n in (facts.shared_validation, len(dataset.global_test))
    ]
    splits = [samples(rows, capacity) for capacity in facts.capacities]
    rest: Any = (graph, like(bool, rows), facts.rounds, None, facts.clients, arrays.axis)
    with plugins.blame_user_code():
        return jax.eval_shape(  # type: ignore[no-any-return]
            lambda federation: method.init(jax.random.key(0), federation),
            Federation(*splits, *common, *rest),
        )


def side_by_side(method: BoundMethod, axis: ClientAxis) -> int:
    """How many of a round's clients a device vmaps."""
    return min(axis.chunk, axis.padded(method.clients_at_once) // int(axis.mesh.size))


def _listed_if_large(method: BoundMethod, facts: Facts, arrays: ClientArrays) -> ClientArrays:
    """A server reads only its cohort's rows, so a large population need not hold copies."""
    is_large = facts.clients > _MOST_COPIED_CLIENTS or (
        arrays.nbytes > facts.budget * arrays.axis.mesh.size / 2
    )
    trains_cohort = method.needs.links == "server" and method.needs.trains
    if not (is_large and trains_cohort and jax.process_count() == 1):
        return arrays
    return min(arrays, dataclasses.replace(arrays, listed=True), key=lambda one: one.nbytes)


def _gathered_bytes(method: BoundMethod, axis: ClientAxis, room: int) -> int:
    """All peers' messages, if each device should take a copy of them; else 0.

    A CPU's devices then wait for each other once a round, and the compile cache can serve it.
    """
    needs = method.needs
    size = method.clients * trees.nbytes(needs.sent(method.trainer.model.shapes))
    is_small = (
        needs.links == "graph" and needs.trains and size <= min(room // 4, _MOST_GATHERED_BYTES)
    )
    return size * (is_small and axis.mesh.size > 1 and not axis.lockstep and devices.is_one_cpu())


def _plan_bytes(
    method: BoundMethod, facts: Facts, arrays: ClientArrays, chunk: int | None
) -> tuple[ClientArrays, Footprint]:
    """How many clients and images a device works on at once, and the memory that it then takes."""
    axis, dataset, model = arrays.axis, arrays.dataset, facts.trainer.model
    state = state_shapes(method, facts, arrays)
    held = round_bytes.of_round(method, facts, arrays, state)
    local = axis.padded(facts.clients) // axis.mesh.size
    room = (facts.budget - held.resting - held.combining) // 2  # the rest is for error
    if chunk is None and axis.lockstep:
        chunk = even_chunk(local, max(1, room // held.training))
    if gathered := _gathered_bytes(method, axis, room):
        axis = dataclasses.replace(axis, gathers=True)
        held = held._replace(resting=held.resting + gathered)
    axis = dataclasses.replace(axis, chunk=min(chunk or 1, local))
    arrays = dataclasses.replace(arrays, axis=axis)
    if axis.lockstep:
        held = round_bytes.of_round(method, facts, arrays, state)
    width = judges = side_by_side(method, axis)
    if (profile := arrays.profile(Subset.TRAIN)) and method.needs.trains:
        width = profile.widest(held.clients, width, method.clients_at_once < method.clients)
    if held.peak(width) > facts.budget:
        raise InputError(
            f"The run needs about {human_bytes(held.peak(width))} a device: "
            f"{human_bytes(held.resting)} of padded data and state, "
            f"{human_bytes(held.combining)} of new models, and {human_bytes(held.training)} to "
            f"train one. The budget is {human_bytes(facts.budget)}. Lower "
            f"{'compute.chunk, ' * (width > 1)}data.clients, data.samples_per_client, data.size, "
            "train.batch_size or the model's size; use more devices; or raise compute.memory."
        )
    images = model.chunk
    if axis.lockstep:  # in the room that training has left, which is enough to keep a card busy
        spare = max(held.training, min(room, _LEAST_EVALUATED_BYTES) // judges)
        fitting = min(spare, _MOST_EVALUATED_BYTES // judges) // model.forward_bytes
        images = judges << (fitting >> 1).bit_length()  # a power of two, which seeds share
    arrays = dataclasses.replace(arrays, images=images)
    judging = round_bytes.of_judging(method.needs, facts, arrays.chunk(judges), axis.mesh.size)
    device = held.peak(width, judges * judging)
    in_process = len(axis.mesh.local_devices) * device if jax.default_backend() == "cpu" else 0
    lists = facts.clients * RAM_BYTES_A_CLIENT + 8 * int(arrays.assignment.sizes.sum())
    used = int(arrays.assignment.sizes.sum()) + len(dataset.global_test) + facts.shared_validation
    features = 8 * min(used, len(dataset.y)) * max(arrays.widths)  # those kept, and a split's copy
    process = _RUNTIME_BYTES + dataset.x.nbytes + dataset.y.nbytes + lists + features + in_process
    return arrays, Footprint(device, process, trees.nbytes((state, model.whole.shapes)))
