"""What a round holds on one device, estimated before anything compiles."""

from typing import NamedTuple

from lightyear_jax.core import trees
from lightyear_jax.data.client_arrays import ClientArrays
from lightyear_jax.data.dataset import Role
from lightyear_jax.methods.rounds.method import State
from lightyear_jax.methods.rounds.rule import Round, Rule, RunFacts
from lightyear_jax.network.attacks import Attack


class Needs(NamedTuple):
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


def of_round(method: Round[Rule], facts: RunFacts, arrays: ClientArrays, state: State) -> Needs:
    axis, dataset, rule = arrays.axis, arrays.dataset, method.rule
    count, weights = int(axis.mesh.size), trees.nbytes(facts.trainer.model.shapes)
    clients = axis.padded(rule.clients_at_once(facts)) // count
    common = len(dataset.rows(Role.TEST)) + facts.shared_validation
    resting = (trees.nbytes(state.per_client) + arrays.nbytes) // count
    resting += trees.nbytes(state.shared) + common * dataset.row_bytes
    own = {name: part for name, part in state.per_client.items() if name != "model"}
    kept = trees.nbytes(own) // axis.padded(facts.clients)
    copies = rule.working_copies(facts) * (1 if type(facts.attack) is Attack else 1.5)
    combining = clients * kept + int(copies * weights / count)
    return Needs(resting, kept + weights, rule.client_memory(facts), combining, clients)
