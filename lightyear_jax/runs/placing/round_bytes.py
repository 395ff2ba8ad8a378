"""What a round holds on one device, estimated before anything compiles."""

from typing import NamedTuple

import jax

from lightyear_jax.compute.rows import gradient_chunk
from lightyear_jax.core import trees
from lightyear_jax.data.client_arrays import ClientArrays
from lightyear_jax.data.dataset import Subset
from lightyear_jax.methods import Needs, State
from lightyear_jax.methods.rounds.bound import BoundMethod
from lightyear_jax.methods.rounds.needs import Facts
from lightyear_jax.training import sample_space

_LEAST_GAPS = 5 * 2**20
_COUNTS = 13  # bytes a client: its splits' sizes, and whether it attacks
_KERNEL_ROWS = 1024  # images that a scorer standardises once, for all neighbours
_TAILORING = 4  # models a client: its consensus, a message on trial, the outcome and the best


class RoundBytes(NamedTuple):
    """Bytes on one device. A round first trains, and then judges and combines.

    Attributes:
      resting: the data and the state.
      result: what one client's training leaves behind.
      training: what it holds meanwhile.
      combining: all clients' results, and the copies that are made of them.
      clients: how many the device trains in a round.
      in_place: whether the results take the place of the state before they are judged.
      has_gaps: whether to allow for those that a GPU's compiler leaves between arrays.
    """

    resting: int
    result: int
    training: int
    combining: int
    clients: int
    in_place: bool = False
    has_gaps: bool = False

    def peak(self, width: int, judging: int = 0) -> int:
        """With `width` clients training side by side, and `judging` bytes to judge the results."""
        results = self.clients * self.result
        training = results + width * (self.training - self.result)
        judging += 0 if self.in_place else results
        working = max(training, judging, self.combining)
        return self.resting + working + self.has_gaps * max(working // 10, _LEAST_GAPS)


def of_round(method: BoundMethod, facts: Facts, arrays: ClientArrays, state: State) -> RoundBytes:
    axis, dataset = arrays.axis, arrays.dataset
    count, weights = int(axis.mesh.size), trees.nbytes(facts.trainer.model.shapes)
    clients = axis.padded(method.clients_at_once) // count
    common = len(dataset.global_test) + facts.shared_validation
    resting = (trees.nbytes(state.per_client) + arrays.nbytes + _COUNTS * facts.clients) // count
    resting += trees.nbytes(state.shared) + common * (dataset.row_bytes + 4 * arrays.widths[1])
    own = {name: part for name, part in state.per_client.items() if name != "model"}
    kept = trees.nbytes(own) // axis.padded(facts.clients)
    each = method.needs.copies * (1.5 if _is_staged(facts) else 1)
    each += _TAILORING * facts.uses("tailoring")
    combining = clients * kept + int(each * method.clients_at_once * weights / count)
    working = method.needs.work_bytes(facts)
    is_trained = method.needs.trains or not working
    held = RoundBytes(resting, kept + weights, _training(facts) * is_trained, combining, clients)
    if axis.lockstep:
        held = _on_accelerator(held, method, facts, arrays, state)
        working += held.result * is_trained
    return held._replace(training=max(working, held.training))


def _on_accelerator(
    held: RoundBytes, method: BoundMethod, facts: Facts, arrays: ClientArrays, state: State
) -> RoundBytes:
    """Where a GPU's compiler differs from the CPU's, as `make check-compile` shows."""
    held = held._replace(has_gaps=True)
    if not held.training:
        return held
    result, combining, weights = held.result, held.combining, trees.nbytes(facts.model.shapes)
    training = held.training + result  # with the weights again, in its kernels' layout
    has_models = "params" in state.per_client.get("model", {})
    if has_models and "optimizer" in state.per_client:
        training -= _optimizer(facts)
    profile, is_everyone = arrays.profile(Subset.TRAIN), method.clients_at_once == method.clients
    groups = (profile.on_device if is_everyone else profile.overall) if profile else ()
    is_one_stack = len(groups) == 1 and arrays.axis.chunk >= held.clients
    is_plain = is_one_stack and not _is_staged(facts)
    is_dense = not facts.model.anatomy.convolves
    is_lean = is_dense and sample_space.is_exact(facts.trainer.options) and method.needs.copies < 2
    if is_plain and has_models:  # it trains in place
        combining -= held.clients * (result - weights)
        training, result = training - result, 0
    elif is_plain and is_lean:  # each step goes straight into the weights
        training -= 2 * weights
    elif not is_one_stack or result > weights:  # each is copied out of its stack, and back
        training, combining = training + result, combining + held.clients * result
    if not (is_one_stack and is_everyone):
        training += facts.capacities[Subset.TRAIN] * arrays.dataset.row_bytes
    return held._replace(result=result, training=training, combining=combining, in_place=has_models)


def of_judging(needs: Needs, facts: Facts, images: int, devices: int) -> int:
    """What judging one model on validation data holds, of which it takes `images` at once."""
    model, weights = facts.model, trees.nbytes(facts.model.shapes)
    if needs.links == "server" and needs.shared_validation:
        most = None if model.on_cpu else model.differentiated(images)
        chunk = gradient_chunk(model.input_shape, facts.shared_validation, most)
        return (2 if model.on_cpu else 3) * weights + chunk * model.activation_bytes
    if needs.scores != "outputs":
        return 0
    if model.on_cpu:
        return weights + min(images, int(facts.validation_sizes.mean())) * model.forward_bytes
    copies = needs.copies + (needs.copies - 1) * (devices > 1)  # others' models pass through
    rows = int(facts.validation_sizes.max())
    passes = min(images, rows) * model.forward_bytes
    passes += min(rows, _KERNEL_ROWS) * trees.nbytes(model.example)
    return int(copies * weights + max(passes, needs.work_bytes(facts)))


def _training(facts: Facts) -> int:
    """About what one client's training holds while it runs."""
    trainer, model = facts.trainer, facts.model
    each = trees.nbytes(model.example) + model.activation_bytes
    activations = each * trainer.options.batch_size
    if trainer.after_first_layer:
        rows = facts.capacities[Subset.TRAIN]
        activations = max(activations, rows * (4 * rows + each))
    return 2 * trees.nbytes(model.shapes) + _optimizer(facts) + activations


def _optimizer(facts: Facts) -> int:
    return trees.nbytes(jax.eval_shape(facts.trainer.new_optimizer, facts.model.shapes))


def _is_staged(facts: Facts) -> bool:
    return bool(facts.pipeline.features.keys() & {"stages", "network", "deadline", "poison"})
