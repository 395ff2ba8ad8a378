"""How many devices a run takes, how many clients each works on at once, and in what memory."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import jax
import numpy as np
from jax.sharding import Mesh

from lightyear_jax.core import plugins, trees
from lightyear_jax.core.errors import InputError, human_bytes
from lightyear_jax.core.federation import Federation
from lightyear_jax.core.mapping import AXIS, ClientAxis
from lightyear_jax.core.method import Method, State
from lightyear_jax.data.client_arrays import ClientArrays
from lightyear_jax.data.dataset import Role
from lightyear_jax.methods.rule import Round, Rule, Setting
from lightyear_jax.network.attacks import Attack
from lightyear_jax.runs import devices
from lightyear_jax.runs.sections import ComputeOptions

_RUNTIME_BYTES = 550_000_000  # Python, JAX and the compiler


class Footprint(NamedTuple):
    """Estimated bytes: on one device, in all of this process, and of one checkpoint."""

    device: int
    process: int
    checkpoint: int


def largest_budget(compute: ComputeOptions, offered: Sequence[Any]) -> int:
    """The bytes that a device may use, on the fewest devices that the run could take."""
    [fewest] = devices.counts_to_try(compute, len(offered), clients=1)
    return devices.memory_budget(compute, offered[:fewest])


def plan(
    compute: ComputeOptions,
    offered: Sequence[Any],
    method: Round[Rule],
    setting: Setting,
    arrays_on: Callable[[ClientAxis], ClientArrays],
) -> tuple[ClientAxis, Footprint]:
    """The most of the `offered` devices that the run keeps busy, and that its memory allows."""

    def on(count: int) -> tuple[ClientAxis, Footprint]:
        mesh = Mesh(np.array(offered[:count]), (AXIS,))
        own = dataclasses.replace(setting, memory=devices.memory_budget(compute, offered[:count]))
        chunk, footprint = _plan_memory(method, own, arrays_on(ClientAxis(mesh)))
        return ClientAxis(mesh, chunk), footprint

    clients = method.rule.clients_at_once(setting)
    *more, fewest = devices.counts_to_try(compute, len(offered), clients)
    for count in more:
        with contextlib.suppress(InputError):
            return on(count)
    return on(fewest)


def state_shapes(method: Method, axis: ClientAxis) -> State:
    """The state's shapes, from a federation without data."""
    fields: dict[str, Any] = dict.fromkeys(field.name for field in dataclasses.fields(Federation))
    fields.update(clients=method.clients, axis=axis)
    hollow = Federation(**fields)
    with plugins.blame_user_code():
        return cast(State, jax.eval_shape(lambda: method.init(jax.random.key(0), hollow)))


def _plan_memory(
    method: Round[Rule], setting: Setting, arrays: ClientArrays
) -> tuple[int, Footprint]:
    """How many clients a device works on at once, and the memory that the run then takes."""
    axis, dataset = arrays.axis, arrays.dataset
    state = state_shapes(method, axis)
    attack_copies = 0 if type(setting.attack) is Attack else 1
    copies = method.rule.working_copies(setting) * (1 + attack_copies / 2)
    stacks = trees.nbytes(state.per_client) + copies * trees.nbytes(setting.trainer.model.shapes)
    test_bytes = len(dataset.rows(Role.TEST)) * dataset.x[0].nbytes
    held = (
        int((stacks + arrays.nbytes) / axis.mesh.size) + 2 * trees.nbytes(state.shared) + test_bytes
    )
    working = method.rule.client_memory(setting)
    if held + working > setting.memory:
        raise InputError(
            f"The run needs about {human_bytes(held + working)} a device: "
            f"{human_bytes(arrays.nbytes)} of padded data and {human_bytes(stacks)} of models in "
            f"all, and {human_bytes(working)} to train one. The budget is "
            f"{human_bytes(setting.memory)}. Lower data.clients, data.samples_per_client, "
            "data.size, train.batch_size or the model's size; use more devices; or raise "
            "compute.memory."
        )
    chunk = 1
    if not setting.trainer.model.on_cpu:
        local = axis.padded(setting.clients) // axis.mesh.size
        passes = -(-local // max(1, (setting.memory - held) // (2 * working)))
        chunk = -(-local // passes)
    device = held + chunk * working
    in_process = len(axis.mesh.local_devices) * device if jax.default_backend() == "cpu" else 0
    process = _RUNTIME_BYTES + dataset.x.nbytes + dataset.y.nbytes + in_process
    return chunk, Footprint(device, process, trees.nbytes((state, setting.trainer.model.shapes)))
