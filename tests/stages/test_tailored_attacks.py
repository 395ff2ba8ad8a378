"""Attacks that choose a message for each receiver, and may try the rule first."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from lightyear_jax import InputError, aggregators, build
from lightyear_jax.stages import Attack
from lightyear_jax.stages.attack import Receivers
from lightyear_jax.stages.attacks.catalogue import ATTACKS
from tests.helpers import FIXTURES, TINY, NormalisedCNN, assert_close, run_tiny, slow, small_images
from tests.methods.test_guard import UNCHECKED
from tests.methods.toy import CLIENTS, KEY, ROUNDS, Toy
from tests.programs import equations, traced
from tests.stages.vectors import messages_of

SPARSE = {"topology.name": "erdos_renyi", "topology.degree": 3, "topology.dynamic": True}
RULES = {
    # ByzFL scores one neighbour more than the paper does.
    "multi_krum": lambda x, f: aggregators.multi_krum(x, f - 1, keep=len(x) - f),
    "nnm_trimmed_mean": lambda x, f: aggregators.trimmed_mean(aggregators.nnm(x, f), f),
}


def attacked(name, clients=(1, 3), **options):
    return {"attack": {"name": name, "clients": list(clients), **options}}


@pytest.mark.parametrize("case", [1, 2])
@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("name", ["optimal_alie", "optimal_ipm"])
def test_byzfl(name, rule, case):
    wanted = np.load(FIXTURES / f"byzfl_case{case}.npz")
    x, f = wanted["vectors"], int(wanted["f"])
    honest = np.arange(len(x)) < len(x) - f

    def rehearse(sent):
        return {"params": RULES[rule](jnp.where(honest[:, None], x, sent["params"]), f)[None]}

    receivers = Receivers(messages_of(x), honest, None, None, np.ones(1), rehearse, *[None] * 7)
    found = jax.jit(lambda: ATTACKS[name]().tailor(KEY, receivers))()["params"][0]
    assert_close(found, wanted[f"{name}_{rule}"], 1e-5)


def test_the_search_meets_the_rule_in_use_and_leaves_its_state_alone():
    toy = Toy("centered_clipping", attacked("optimal_ipm", tries=6) | {"method.radius": 0.1})
    last = 0
    for t in range(ROUNDS):
        theta = toy.models(t)[0]
        honest = np.array([toy.sgd(theta, k) - theta for k in (0, 2, 4)])
        mean = honest.mean(0)

        def rule(tau, honest=honest, mean=mean, last=last):
            offsets = np.vstack([honest, -tau * mean, -tau * mean]) - last
            lengths = np.linalg.norm(offsets, axis=1, keepdims=True)
            return last + (offsets * np.minimum(1, 0.1 / lengths.clip(1e-30))).mean(0)

        tau, stride, factor = 0, 10, 2
        for _ in range(5):
            if np.linalg.norm(rule(tau + stride) - mean) > np.linalg.norm(rule(tau) - mean):
                tau += stride
            else:
                factor = 0.8
            stride *= factor
        last = rule(tau)
        assert_close(toy.models(t + 1)[0], theta + last, 1e-4)


@pytest.mark.parametrize("weighting", ["size", "metropolis"])
def test_dissensus_at_one_cancels_each_receivers_average(weighting):
    settings = attacked("dissensus", [1], epsilon=1.0) | SPARSE | {"method.weighting": weighting}
    toy, cancelled = Toy("dfedavg", settings), []
    for t, i in np.ndindex(ROUNDS, CLIENTS):
        alone = toy.sgd(toy.models(t)[i], i)
        cancelled.append(np.allclose(toy.models(t + 1)[i], alone, atol=1e-5))
        assert cancelled[-1] == (1 in toy.neighbours(t, i) or not toy.neighbours(t, i))
    assert set(cancelled) == {True, False}


def test_each_receiver_scores_the_message_made_for_it():
    toy = Toy("balance", attacked("dissensus"))
    trained = np.array([toy.sgd(toy.models(0)[k], k) for k in range(CLIENTS)])
    for i in (0, 2, 4):
        wanted = np.linalg.norm(trained - trained[i], axis=1)
        wanted[[1, 3]] = 1.5 / 2 * np.linalg.norm((trained[::2] - trained[i]).sum(0))
        assert_close(toy.infos[0]["scores"][i], wanted[toy.neighbours(0, i)], 1e-5)


def test_to_a_server_dissensus_is_the_reversed_honest_step():
    toy = Toy("fedavg", attacked("dissensus") | {"method.weighting": "uniform"})
    theta = toy.models(0)[0]
    pull = sum(toy.sgd(theta, k) - theta for k in (0, 2, 4)) / 5
    assert_close(toy.models(1)[0], theta - 0.5 * pull, 1e-5)


def test_no_array_holds_a_model_for_each_edge():
    settings = {"data.clients": 24, "data.samples_per_client": 20, "model.hidden": 64}
    method, federation = build(TINY | settings | attacked("dissensus"), data=small_images())
    shapes = [var.aval for eqn, _ in equations(traced(method, federation)) for var in eqn.outvars]
    assert max(np.prod(getattr(aval, "shape", ())) for aval in shapes) == 24 * 49 * 64


def test_attackers_never_see_the_honest_clients_data():
    class Curious(Attack):
        """Sends what it learns, whether or not the receiver would take it."""

        def tailor(self, key, receivers):
            images = receivers.draw(key, 64).x.mean()
            outcome = receivers.rehearse(receivers.consensus)
            jax.debug.callback(lambda *learnt: seen.append(learnt), images, outcome)
            return receivers.consensus

    seen, settings = [], TINY | {"method.name": "lightyear_guarded", "attack.clients": [1, 3]}
    method, federation = build(settings, data=small_images(), attack=Curious())
    step = jax.jit(lambda federation: method.step(KEY, method.init(KEY, federation), federation))
    validation, outcomes = federation.validation, []
    for spoilt in (np.zeros(5, bool), ~federation.attackers, federation.attackers):
        labels = jnp.where(spoilt[:, None], 0, validation.y)
        outcomes.append(step(federation.replace(validation=validation.replace(y=labels)))[1])
    jax.effects_barrier()
    assert (outcomes[0]["accepted"] != outcomes[1]["accepted"]).any()
    assert_close(seen[1], seen[0], 0)
    with pytest.raises(AssertionError):
        assert_close(seen[2], seen[0], 1e-6)


@pytest.mark.end_to_end
def test_adaptives_traps_shift_the_scale_only_without_the_checks_and_where_that_is_no_help():
    def scale(settings):
        params = run_tiny(common | settings).models["params"]
        head, hidden = (params[layer]["kernel"][3:] for layer in ("head", "Dense_0"))
        return np.linalg.norm(head) / np.linalg.norm(hidden)

    common = {"method.name": "lightyear_guarded", "train.lr": 0.02, "rounds": 6, "eval.every": 6}
    common |= attacked("adaptive", [0, 1, 2], rate=0.01, lies=[], blows=[])
    alone = scale({"method.name": "local"})
    assert scale(UNCHECKED) > 2 * alone
    assert scale({}) < 1.2 * alone
    assert scale(UNCHECKED | {"train.lr": 5e-4}) < 1.2 * alone, "it learns too slowly"


@pytest.mark.end_to_end
@pytest.mark.parametrize(
    "settings",
    [
        {"method.name": "ubar", "topology.name": "ring", **attacked("dissensus")},
        *slow(
            {
                "method.name": "fltrust",
                "method.clients_per_round": 4,
                **attacked("optimal_ipm", tries=2),
            },
            {"method.name": "lightyear_shielded", "method.margin": 9.0, **attacked("dissensus")},
        ),
    ],
    ids=lambda settings: settings["method.name"],
)
def test_devices_and_lockstep_change_only_the_rounding(settings):
    settings = settings | {"rounds": 2, "data.partition": "dirichlet", "data.alpha": 1.0}
    settings |= {"data.samples_per_client": None, "train.optimizer": "sgd", "train.lr": 0.05}
    elsewhere = {"compute.path": "accelerator", "compute.devices": 2}
    found, wanted = (run_tiny(settings | where, model=NormalisedCNN) for where in (elsewhere, {}))
    assert_close(found.models, wanted.models, 1e-4)


def test_a_message_of_the_wrong_shape_is_refused():
    class Single(Attack):
        def tailor(self, key, receivers):
            return jax.tree.map(lambda leaf: leaf[0], receivers.own)

    with pytest.raises(InputError, match=r"Single\.tailor must return the shape of receivers\.own"):
        run_tiny({"attack.clients": 1}, attack=Single())
