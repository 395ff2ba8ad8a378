"""Scoring a state. A score that does not exist is None, with a reason."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from lightyear_jax.compute.samples import Listing, Samples, map_clients
from lightyear_jax.core import keys, trees
from lightyear_jax.core.tasks import ERRORS
from lightyear_jax.core.trees import Tree, Variables
from lightyear_jax.data.dataset import Rows, Subset
from lightyear_jax.methods import Federation, State
from lightyear_jax.methods.rounds.bound import BoundMethod
from lightyear_jax.runs.placing.compiled import Programs
from lightyear_jax.runs.preparing.experiment import Experiment
from lightyear_jax.stages.pipeline import PLAN
from lightyear_jax.training import metrics

UNCOVERED = "epsilon does not cover the mean of what stays with the clients"


def evaluate(experiment: Experiment, programs: Programs, state: State) -> dict[str, Any]:
    """The scores of a round, and `diverged` if an honest client's model or output is not finite.

    `left_out` counts, for each score over clients, those that have no value to bring to it.
    """
    options, clients = experiment.config.eval, experiment.method.clients
    names = tuple(dict.fromkeys([options.metric, *options.also]))
    own, overall = jax.device_get(
        programs.read(_scores, state, names, bool(experiment.loaded.dataset.held_out))
    )
    own = trees.take(own, slice(clients))
    honest = ~np.isin(np.arange(clients), experiment.attackers)
    line: dict[str, Any] = {}
    left_out = {}

    def record(key: str, group: Rows, values: Rows, reduce: Any = np.mean) -> None:
        scored = values[group & np.isfinite(values)].astype(float)
        line[key] = float(reduce(scored)) if len(scored) and own["finite"][group].all() else None
        if line[key] is not None and len(scored) < group.sum():
            left_out[key] = int(group.sum()) - len(scored)

    for index, name in enumerate(names):
        prefix, test = f"{name}_" * bool(index), own["test"][index]
        line[f"{prefix}per_client"] = list(map(_number, test.tolist()))
        record(f"{prefix}honest_mean", honest, test)
        record(f"{prefix}honest_worst", honest, test, np.max if name in ERRORS else np.min)
        record(f"{prefix}all_mean", np.ones(clients, bool), test)
        record(f"{prefix}validation_mean", honest, own["validation"][index])
        line[f"{prefix}global"] = _number(overall[index]) if overall else None
        if "held_out" in own:
            held = own["held_out"][index]
            line[f"{prefix}held_out_by_client"] = list(map(_number, held.tolist()))
            record(f"{prefix}held_out_mean", honest, held)
            record(f"{prefix}held_out_worst", honest, held, np.max if name in ERRORS else np.min)
    if measure := experiment.config.attack.part.measure_name:
        record(measure, honest, own["attack"])
    line |= {"left_out": left_out} if left_out else {}
    return line if own["finite"][honest].all() else {**line, "diverged": True}


def null_reasons(experiment: Experiment, scores: dict[str, Any]) -> dict[str, str]:
    """Why each score that is None, or a list with a None, is so."""
    assignment = experiment.arrays.assignment
    reasons = {}
    for key, value in scores.items():
        if value is not None and not (isinstance(value, list) and None in value):
            continue
        subset = Subset.VALIDATION if key.endswith("validation_mean") else Subset.TEST
        name, sizes = subset.name.lower(), assignment.sizes[subset]
        options = experiment.config.eval
        metric = next((name for name in options.also if key.startswith(f"{name}_")), options.metric)
        causes = {
            "the source has no test set": key.endswith("global")
            and Subset.TEST not in experiment.loaded.dataset.subset,
            UNCOVERED: key.endswith("global") and not experiment.method.has_global_score,
            "a model or its output is not finite": scores.get("diverged", False),
            f"a {name} split is empty": not key.endswith("global")
            and "held_out" not in key
            and 0 in sizes,
            "AUROC needs two classes in a split": metric == "auroc",
            "balanced accuracy needs two classes in a split": metric == "balanced_accuracy",
            "F1 needs a label that is true or predicted": metric == "f1",
            "R² needs targets that vary in a split": metric == "r2",
        }
        found = [cause for cause, holds in causes.items() if holds]
        reasons[key] = (
            "; ".join(found) or "a model is not finite, or has no samples to be scored on"
        )
    return reasons


def ranked_average(experiment: Experiment, programs: Programs, state: State) -> dict[str, Any]:
    """The score of the mean of n clients' models, for each n from 1, in three orders.

    Clients are ranked on one half of the source's test set, and the means scored on the other.
    """
    curves = jax.device_get(programs.read(_ranked, state, experiment.config.eval.metric))
    return {order: [_number(score) for score in curve] for order, curve in curves.items()}


def on_test_set(
    fn: Callable[[Variables, Samples], Tree], model: Variables, federation: Federation
) -> Tree:
    """`fn`'s [rows, ...] results on the source's test set. Each device takes a part of it."""
    test, axis = federation.global_test, federation.axis
    assert test is not None
    part = -(-test.capacity // axis.mesh.size)

    def of_part(start: Array, model: Variables, test: Samples) -> Tree:
        rows = jnp.minimum(start + jnp.arange(part), test.capacity - 1)
        own = test.replace(**test.columns(rows), size=jnp.asarray(part))
        room = test.chunk and test.chunk * axis.chunk  # there is only one model
        return fn(model, own.replace(chunk=room))

    parts = axis.map(of_part, part * jnp.arange(axis.mesh.size), shared=(model, test))
    return jax.tree.map(lambda leaf: lax.collapse(leaf, 0, 2)[: test.capacity], parts)


def _number(value: Any) -> float | None:
    return float(value) if math.isfinite(value) else None


def _scores(
    names: tuple[metrics.Metric, ...],
    has_held_out: bool,
    method: BoundMethod,
    state: State,
    federation: Federation,
) -> Tree:
    model = method.trainer.model.whole
    common, own = method.model_parts(state)

    def is_finite(variables: Variables) -> Array:
        """Frozen weights never change, and would show in the outputs."""
        return trees.is_finite(method.trainer.model.divide(variables))

    def tally(variables: Variables, samples: Samples) -> metrics.Tally:
        return metrics.tally(names, *model.predictor(variables, samples))

    def of_client(samples: Samples, own: Variables, common: Variables) -> Tree:
        return metrics.combine(names, tally(trees.joined(own, common), samples), samples)

    def of_both(test: Samples, validation: Samples, own: Variables, common: Variables) -> Tree:
        """One loop compiles the model once, and needs half the scratch memory of two."""
        rows = tally(trees.joined(own, common), test.followed_by(validation))
        return [
            metrics.combine(names, trees.take(rows, start + jnp.arange(part.capacity)), part)
            for start, part in [(jnp.zeros_like(test.size), test), (test.size, validation)]
        ]

    def effect(samples: Samples, own: Variables, common: Variables) -> Array:
        predict = partial(model.logits, trees.joined(own, common))
        return method.pipeline.attack.briefed(state.shared.get(PLAN)).measure(predict, samples)

    def on_global_test(measure: Callable[[Samples, Variables, Variables], Tree]) -> Tree:
        return federation.axis.map(
            lambda _, own, common, test: measure(test, own, common),
            federation.ids,
            own,
            shared=(common, federation.global_test),
        )

    axis, each = federation.axis, partial(map_clients, federation.axis, shared=(common,))
    splits = (federation.test, federation.validation)
    (tested, tests_finite), (validated, validates_finite) = (
        [each(of_client, split, own) for split in splits]
        if axis.lockstep or isinstance(federation.test, Listing)
        else axis.map(of_both, *splits, own, shared=(common,))
    )
    finite = is_finite(common) & tests_finite & validates_finite
    finite &= axis.map(trees.is_finite, own) if jax.tree.leaves(own) else True
    per_client: dict[str, Any] = {"finite": finite}
    scores = {"test": tested, "validation": validated}
    if has_held_out:
        scores["held_out"] = on_global_test(lambda *inputs: of_client(*inputs)[0])
    for split, results in scores.items():
        per_client[split] = [jnp.where(finite, score, jnp.nan) for score in results]
    if method.pipeline.attack.measure_name and federation.global_test:
        per_client["attack"] = on_global_test(effect)
    elif method.pipeline.attack.measure_name:
        per_client["attack"] = each(effect, federation.test, own)
    if (test := federation.global_test) is None or not method.has_global_score:
        return per_client, None
    variables = method.global_model(state)
    overall, _ = metrics.combine(names, on_test_set(tally, variables, federation), test)
    return per_client, [jnp.where(is_finite(variables), score, jnp.nan) for score in overall]


def _ranked(
    metric: metrics.Metric, method: BoundMethod, state: State, federation: Federation
) -> Tree:
    test = federation.global_test
    assert test is not None
    rng = keys.host_rng(0, "ranked_average")
    ranking, scoring = (
        test.replace(**test.columns(rows), size=jnp.asarray(len(rows)))
        for rows in np.array_split(rng.permutation(test.capacity), 2)
    )
    method = method.holding(state)
    models = method.trainer.model.divide(method.client_models(state))

    def score(model: Variables, samples: Samples) -> Array:
        return metrics.score(metric, *method.trainer.model.predictor(model, samples))[0]

    def curve(order: Array) -> Array:
        def include(total: Tree, n: Array) -> tuple[Tree, Array]:
            model = trees.take(models, order[n])
            total = trees.add(total, trees.floats(model))
            return total, score(trees.merge(trees.scale(total, 1 / (n + 1)), model), scoring)

        nothing = trees.zeros_like(trees.floats(trees.take(models, 0)))
        return lax.scan(include, nothing, jnp.arange(method.clients))[1]

    scores = federation.axis.map(score, models, shared=(ranking,))
    best_first = jnp.argsort(scores if metric in ERRORS else -scores)
    orders = jnp.stack([best_first, jnp.asarray(rng.permutation(method.clients)), best_first[::-1]])
    return dict(zip(["best_first", "random", "worst_first"], lax.map(curve, orders), strict=True))
