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

_TAILORING = 4  # models a client: its consensus, a message on trial, the outcome and the best


class RoundBytes(NamedTuple):
    """Bytes on one device. A round first trains, and then judges and combines.

    Attributes:
      resting: the data and the state.
      result: what one client's training leaves behind.
      training: what it holds meanwhile.
      combining: all clients' results, and the copies that are made of them.
      clients: how many the device trains in a round.
    """

    resting: int
    result: int
    training: int
    combining: int
    clients: int

    def peak(self, width: int, judging: int = 0) -> int:
        """With `width` clients training side by side, and `judging` bytes to judge the results."""
        results = self.clients * self.result
        working = max(width * (self.training - self.result), judging)
        return self.resting + max(results + working, self.combining)


def of_round(method: BoundMethod, facts: Facts, arrays: ClientArrays, state: State) -> RoundBytes:
    axis, dataset = arrays.axis, arrays.dataset
    count, weights = int(axis.mesh.size), trees.nbytes(facts.trainer.model.shapes)
    clients = axis.padded(method.clients_at_once) // count
    common = len(dataset.global_test) + facts.shared_validation
    resting = (trees.nbytes(state.per_client) + arrays.nbytes) // count
    resting += trees.nbytes(state.shared) + common * dataset.row_bytes
    own = {name: part for name, part in state.per_client.items() if name != "model"}
    kept = trees.nbytes(own) // axis.padded(facts.clients)
    is_staged = facts.uses("stages") or facts.uses("network") or facts.uses("poison")
    each = method.needs.copies * (1.5 if is_staged else 1) + _TAILORING * facts.uses("tailoring")
    combining = clients * kept + int(each * method.clients_at_once * weights / count)
    working = method.needs.work_bytes(facts)
    working = max(working, _training(facts)) if method.needs.trains or not working else working
    return RoundBytes(resting, kept + weights, working, combining, clients)


def of_judging(needs: Needs, facts: Facts, images: int) -> int:
    """What judging one model on validation data holds, of which it takes `images` at once."""
    model, weights = facts.model, trees.nbytes(facts.model.shapes)
    if needs.links == "server" and needs.shared_validation:
        most = None if model.on_cpu else images
        chunk = gradient_chunk(model.input_shape, facts.shared_validation, most)
        return 2 * weights + chunk * model.activation_bytes
    each = trees.nbytes(model.example) + model.activation_bytes // 4  # no gradient is taken
    rows = min(images, int(facts.validation_sizes.mean()))
    return weights + rows * each if needs.scores == "outputs" else 0


def _training(facts: Facts) -> int:
    """About what one client's training holds while it runs."""
    trainer, model = facts.trainer, facts.model
    optimizer = trees.nbytes(jax.eval_shape(trainer.new_optimizer, model.shapes))
    each = trees.nbytes(model.example) + model.activation_bytes
    activations = each * trainer.options.batch_size
    if trainer.after_first_layer:
        rows = facts.capacities[Subset.TRAIN]
        activations += rows * (4 * rows + each)
    return 2 * trees.nbytes(model.shapes) + optimizer + activations
