"""What precedes a server's rule."""

import jax
import numpy as np
import pytest

from lightyear_jax import InputError, aggregators, build
from lightyear_jax.config import parsing
from lightyear_jax.methods import ServerRule
from lightyear_jax.methods.catalogue import METHODS
from lightyear_jax.stages.defence import Defence
from tests.helpers import FIXTURES, TINY, assert_close, flat, run_tiny, small_images
from tests.methods.test_contract import OWN
from tests.methods.toy import Toy
from tests.stages.vectors import applied, messages_of, on_vectors


@pytest.mark.parametrize("case", [1, 2])
@pytest.mark.parametrize("step", ["arc", "nnm"])
def test_byzfl(step, case):
    wanted = np.load(FIXTURES / f"byzfl_case{case}.npz")
    found, _ = on_vectors(Defence(before=(step,), f=int(wanted["f"])), wanted["vectors"], 0)
    np.testing.assert_allclose(found, wanted[step], atol=1e-5)


def test_buckets_part_the_sound_messages_anew_each_time():
    x, seen = np.eye(8, dtype="f4"), set()
    x[7] = np.nan
    for seed in range(4):
        after, _ = applied(Defence(before=("bucketing",), f=1), messages_of(x), 0, None, seed)
        means = np.asarray(after.models["params"])[after.present]
        members = means > 0
        assert sorted(members.sum(1)) == [1, 2, 2, 2]
        assert members.sum(0).tolist() == [1] * 7 + [0]
        np.testing.assert_array_equal(means, members / members.sum(1, keepdims=True))
        np.testing.assert_array_equal(after.sizes[after.present], members @ np.arange(1, 9))
        seen.add(members.tobytes())
    assert len(seen) == 4


def test_statistics_are_mixed_as_the_parameters_are():
    messages = messages_of(np.float32([[0], [2], [90]]))
    messages = messages.replace(
        models=messages.models | {"batch_stats": np.float32([[1], [3], [1001]])},
        starts=messages.starts | {"batch_stats": np.ones((3, 1), "f4")},
    )
    after, _ = applied(Defence(before=("arc", "nnm"), f=1), messages, 0, None, 0)
    assert_close(after.models["batch_stats"][:2], [[2], [(3 + 1 + 1000 * 2 / 90) / 2]], 1e-6)


def test_the_steps_act_in_order_before_the_rule():
    attack = {"attack.name": "sign_flip", "attack.clients": [1]}
    toy = Toy("trimmed_mean", attack | {"defence.before": ["arc", "nnm"]})
    theta = toy.models(0)[0]
    updates = np.array([toy.sgd(theta, k) * (-1 if k == 1 else 1) - theta for k in range(5)])
    step = aggregators.trimmed_mean(aggregators.nnm(aggregators.arc(updates, 1), 1), 1)
    assert_close(toy.models(1)[0], theta + step, 1e-5)


def test_a_rule_counts_buckets_and_not_clients():
    settings = {"method.name": "multi_krum", "data.clients": 12, "data.samples_per_client": 40}
    settings |= {"defence.before": "bucketing", "defence.f": 1}
    method, federation = build(TINY | settings, data=small_images())
    key = jax.random.key(0)
    _, info = jax.jit(lambda: method.step(key, method.init(key, federation), federation))()
    assert np.count_nonzero(info["weights"]) == 6 - 1
    with pytest.raises(InputError, match="more than 6 buckets a round, and there are 6"):
        build(TINY | settings | {"defence.f": 2}, data=small_images())


def test_a_broken_client_poisons_no_mean():
    settings = {"method.name": "geometric_median", "attack.name": "nan", "attack.clients": 1}
    settings |= {"defence.before": ["arc", "nnm", "bucketing"], "compute.devices": 2}
    result = run_tiny(settings | {"train.lr": 0.01, "train.epochs": 3})
    assert np.isfinite(flat(result.models)).all()
    assert result.summary["honest_mean"] > 0.5


@pytest.mark.parametrize("name", METHODS)
def test_it_precedes_any_rule_with_a_cohort_and_no_other(name):
    settings = {"method.name": name, "defence": {"before": ["nnm", "bucketing"], "f": 0}}
    settings |= OWN.get(name, {})
    if issubclass(METHODS[name], ServerRule) and name not in ("fednova", "fedasync"):
        method, federation = build(TINY | settings, data=small_images())
        state = jax.eval_shape(method.init, jax.random.key(0), federation)
        assert jax.eval_shape(method.step, jax.random.key(0), state, federation)[1]["weights"].shape
    else:
        with pytest.raises(InputError, match=r"\[defence\] .* has no meaning"):
            build(TINY | settings, data=small_images())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"defence": {"before": "nnm", "f": 3}}, r"nnm needs more than 6 .* defence\.f to 2"),
        ({"defence": {"before": ["bucketing", "arc"], "f": 2}}, "more than 4 buckets .* are 3"),
        ({"defence.before": ["mnn"]}, "one of arc, nnm, bucketing"),
    ],
)
def test_refusals(settings, message):
    with pytest.raises(InputError, match=message):
        build(TINY | settings | {"method.name": "median"}, data=small_images())


def test_f_without_a_step_is_said_to_be_ignored():
    with pytest.warns(UserWarning, match=r"Ignored.*: defence\.f\.$"):
        parsing.load({"defence": {"before": [], "f": 1}}).warn_of_ignored()
