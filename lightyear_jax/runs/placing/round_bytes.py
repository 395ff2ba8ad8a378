"""What a round holds on one device, estimated before anything compiles."""

from typing import Any, NamedTuple

from lightyear_jax.core import trees
from lightyear_jax.data.client_arrays import ClientArrays
from lightyear_jax.methods import State
from lightyear_jax.methods.rounds.round import Round
from lightyear_jax.methods.rounds.rule import RunFacts, Traits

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


def of_round(method: Round[Any], facts: RunFacts, arrays: ClientArrays, state: State) -> RoundBytes:
    axis, dataset = arrays.axis, arrays.dataset
    count, weights = int(axis.mesh.size), trees.nbytes(facts.trainer.model.shapes)
    clients = axis.padded(method.clients_at_once) // count
    common = len(dataset.global_test) + facts.shared_validation
    resting = (trees.nbytes(state.per_client) + arrays.nbytes) // count
    resting += trees.nbytes(state.shared) + common * dataset.row_bytes
    own = {name: part for name, part in state.per_client.items() if name != "model"}
    kept = trees.nbytes(own) // axis.padded(facts.clients)
    is_staged = (
        facts.pipeline.at()
        or not facts.pipeline.network.is_perfect
        or facts.pipeline.attack.poisons_data
    )
    each = Traits.of(method.rule).copies_a_client * (1.5 if is_staged else 1)
    each += _TAILORING * facts.pipeline.attack.tailors
    combining = clients * kept + int(each * method.clients_at_once * weights / count)
    return RoundBytes(resting, kept + weights, method.training_bytes(facts), combining, clients)
