"""A finished run's scores by client, site and class, and its best and worst masks."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from lightyear_jax.compute.samples import Samples, map_clients
from lightyear_jax.core import trees
from lightyear_jax.core.tasks import Task
from lightyear_jax.core.trees import Tree, Variables
from lightyear_jax.data.dataset import Rows, Subset
from lightyear_jax.methods import Federation, State
from lightyear_jax.methods.rounds.bound import BoundMethod
from lightyear_jax.runs.evaluating import cases, evaluation
from lightyear_jax.runs.evaluating.scorecard import Answers, Scorecard
from lightyear_jax.runs.placing.compiled import Programs
from lightyear_jax.runs.preparing.experiment import Experiment
from lightyear_jax.runs.storing.folder import Record
from lightyear_jax.training import metrics
from lightyear_jax.training.losses import outputs_for

_MOST_ROWS = 20_000
_MOST_BYTES = 2**29


def are_wanted(experiment: Experiment) -> bool:
    if experiment.config.eval.cases:
        return True
    if (asked := experiment.config.eval.details) is not None:
        return asked
    dataset, clients = experiment.loaded.dataset, experiment.method.clients
    classes = 1 if dataset.task is Task.NEXT_TOKEN else len(dataset.classes)
    each = dataset.y[0].size if dataset.segmentation else 4 * classes
    rows = clients * experiment.arrays.capacities[Subset.TEST] + len(dataset.global_test)
    return clients * classes <= _MOST_ROWS and rows * each <= _MOST_BYTES


def of(
    experiment: Experiment, programs: Programs, state: State, has_global: bool
) -> tuple[Record, dict[str, Rows] | None]:
    """The content of `details.json`, and that of `cases.npz` if it is asked for."""
    dataset, hands = experiment.loaded.dataset, experiment.arrays.assignment.test
    capacity = experiment.arrays.capacities[Subset.TEST]
    own, overall = jax.device_get(programs.read(_outputs, state, capacity, has_global))
    honest = [c for c, hand in enumerate(hands) if len(hand) and c not in experiment.attackers]
    answers = {}
    if honest:
        answers["clients"] = Answers(
            np.concatenate([hands[client] for client in honest]),
            np.concatenate([own[client, : len(hands[client])] for client in honest]),
            np.repeat(honest, [len(hands[client]) for client in honest]),
        )
    if has_global:
        answers["global"] = Answers(dataset.global_test, overall, None)
    cards = {model: Scorecard(dataset, one) for model, one in answers.items()}
    record = {
        "round": int(state.round),
        "scores": [{"model": model, **row} for model, card in cards.items() for row in card.rows()],
        "confusion": {model: card.confusion() for model, card in cards.items()},
    }
    if not experiment.config.eval.cases:
        return record, None
    shown = next(iter(cards.values()), None)
    return record, cases.of(shown) if shown else {}


def _outputs(
    capacity: int, has_global: bool, method: BoundMethod, state: State, federation: Federation
) -> Tree:
    """[clients, capacity, ...] on the clients' test splits, and [rows, ...] on the source's."""
    predictor = method.trainer.model.whole.predictor
    common, own = method.model_parts(state)

    def of_client(samples: Samples, own: Variables, common: Variables) -> Array:
        found = _answered(*predictor(trees.joined(own, common), samples))
        # In lockstep a client's split is cut to its group's length.
        return jnp.pad(found, [(0, capacity - len(found))] + [(0, 0)] * (found.ndim - 1))

    def of_global(model: Variables, samples: Samples) -> Array:
        return _answered(*predictor(model, samples))

    by_client = map_clients(federation.axis, of_client, federation.test, own, shared=(common,))
    if not has_global:
        return by_client, None
    return by_client, evaluation.on_test_set(of_global, method.global_model(state), federation)


def _answered(predict: Callable[[Array], Array], samples: Samples) -> Array:
    """A class a pixel, sums over tokens, or else the logits, or the quantities."""

    def of_batch(x: Array, y: Array) -> Array:
        if Task.of(y) is Task.SEGMENTATION:
            return predict(x).argmax(-1).astype(jnp.uint8)
        if Task.of(y) is Task.NEXT_TOKEN:
            return metrics.token_sums(predict(x), y)
        return samples.in_own_units(outputs_for(predict(x), y))

    return jnp.asarray(samples.map(of_batch))
