"""NTK-DFL and NTK-FL against explicit Jacobians and SciPy's ODE solver."""

import math
from functools import partial

import jax
import numpy as np
import pytest
from scipy.integrate import solve_ivp
from scipy.special import softmax

from lightyear_jax import InputError
from lightyear_jax.core import keys
from lightyear_jax.methods.rounds import pooling
from tests.helpers import NormalisedCNN, assert_close, discs, flat, run_tiny
from tests.methods import toy as plain
from tests.methods.toy import CLIENTS, CUTS, KEY, ROUNDS, Toy

STEPS = [10, 40]
TIGHT = {"method.steps": STEPS, "method.tolerance": 1e-5}
LINE = TIGHT | {"topology.name": "line"}
WEIGHTS, SAMPLE = 51 * 4, 3 * 51 * 4 + 3 * 4 + 4


def evolved(theta, parts, t, decode=lambda j: j):
    """Steps 2 to 5. The first of the (x, y) `parts` is the client's own."""
    x, y = (np.concatenate(column) for column in zip(*parts, strict=True))
    own, *others = (plain.jacobian(theta, part[0]) for part in parts)
    j, rate = np.concatenate([own, *map(decode, others)]), 0.01 * math.exp(-0.07 * t) / len(y)
    kernel = np.einsum("mcp,ncp->mn", j, j) / 3

    def residual(f):
        return softmax(f.reshape(-1, 3), axis=1) - np.eye(3)[y]

    start, times = plain.logits(theta, x).ravel(), np.arange(STEPS[-1])
    path = solve_ivp(
        lambda _, f: -rate * (kernel @ residual(f)).ravel(), (0, 40), start, t_eval=times, rtol=1e-8
    )
    sums = np.cumsum([residual(f) for f in path.y.T], axis=0)
    candidates = [theta - rate * np.einsum("ncp,nc->p", j, sums[step - 1]) for step in STEPS]
    return min(candidates, key=lambda candidate: plain.loss(candidate, x, y))


def averaged(toy, t, i, stack):
    group = [i, *toy.neighbours(t, i)]
    return group, np.average(stack[group], axis=0, weights=toy.sizes[group])


def check(toy, update, tolerance=1e-3):
    """`update(round, the neighbourhood, w̄)` gives the client's next model."""
    for t in range(ROUNDS):
        for i in range(CLIENTS):
            group, start = averaged(toy, t, i, toy.models(t))
            assert_close(toy.models(t + 1)[i] - start, update(t, group, start) - start, tolerance)


def samples_heard(toy, sizes):
    return sum(sizes[toy.neighbours(0, i)].sum() for i in range(CLIENTS))


def test_ntk_dfl():
    toy = Toy("ntk_dfl", LINE, train={})
    check(toy, lambda t, group, start: evolved(start, [toy.train[k] for k in group], t))
    assert (
        int(toy.infos[0]["bytes_sent"]) == 8 * 2 * WEIGHTS + samples_heard(toy, toy.sizes) * SAMPLE
    )


@pytest.mark.parametrize(
    ("needs", "sides"),
    [([1200] * 30, ()), ([2400] + [400] * 11, (400,)), ([90, 20, 20], ()), ([1200, 1150], ())],
)
def test_only_sides_that_save_much_are_compiled(needs, sides):
    assert pooling.shorter_sides(np.array(needs), max(needs)) == sides


def test_each_neighbourhood_of_a_star_evolves_on_its_own_side(monkeypatch):
    monkeypatch.setattr(pooling, "LEAST_SIDE", 1)
    toy = Toy("ntk_dfl", TIGHT | {"topology.name": "star"}, train={})
    assert len(toy.method.algorithm.pooling.sides) > 1
    check(toy, lambda t, group, start: evolved(start, [toy.train[k] for k in group], t))


def test_momentum_is_averaged_and_counted():
    toy = Toy("ntk_dfl", LINE | {"method.momentum": 0.8}, train={})

    def update(t, group, start):
        _, velocity = averaged(toy, t, group[0], plain.rows(toy.states[t].per_client["velocity"]))
        d = evolved(start, [toy.train[k] for k in group], t) - start
        kept = plain.rows(toy.states[t + 1].per_client["velocity"])[group[0]]
        assert_close(kept, 0.8 * velocity + d, 1e-3)
        return start + d + 0.8 * (0.8 * velocity + d)

    check(toy, update)
    assert (
        int(toy.infos[0]["bytes_sent"]) == 8 * 3 * WEIGHTS + samples_heard(toy, toy.sizes) * SAMPLE
    )


def test_batching_and_subsampling_use_disjoint_parts_of_half_the_data():
    toy = Toy("ntk_dfl", LINE | {"method.batches": 2, "method.subsample": 2}, train={})
    used = -(-toy.sizes // 2)
    seeds = [keys.per_client(keys.derive(KEY, "samples", t), np.arange(5)) for t in range(ROUNDS)]
    shuffle = jax.vmap(partial(keys.shuffled, capacity=toy.federation.train.capacity))
    orders = [np.asarray(shuffle(one, toy.sizes)) for one in seeds]
    assert sorted(orders[0][0, : toy.sizes[0]]) == list(range(toy.sizes[0]))
    assert (orders[0] != orders[1]).any()

    def update(t, group, theta):
        for part in range(2):
            rows = {k: orders[t][k, part : used[k] : 2] for k in group}
            theta = evolved(theta, [[a[rows[k]] for a in toy.train[k]] for k in group], t)
        return theta

    check(toy, update)
    assert int(toy.infos[0]["bytes_sent"]) == 8 * 3 * WEIGHTS + samples_heard(toy, used) * SAMPLE


def test_factors_give_the_same_update_for_fewer_bytes():
    toy = Toy("ntk_dfl", LINE | {"method.send": "factors"}, train={})
    check(toy, lambda t, group, start: evolved(start, [toy.train[k] for k in group], t))
    # 4 inputs, 3 × 6 sensitivities and 6 features; then 3 outputs and a label.
    wanted = 8 * 2 * WEIGHTS + samples_heard(toy, toy.sizes) * 4 * (4 + 18 + 6 + 3 + 1)
    assert int(toy.infos[0]["bytes_sent"]) == wanted


def test_top_k_and_quantisation_change_the_jacobians_that_are_used():
    toy = Toy("ntk_dfl", LINE | {"method.top_k": 0.25, "method.bits": 3}, train={})

    def compressed(tensor):
        levels = np.linspace(tensor.min(), tensor.max(), 8)
        threshold = np.sort(abs(tensor).ravel())[-math.ceil(tensor.size / 4)]
        rounded = levels[np.abs(tensor[..., None] - levels).argmin(-1)]
        return np.where((abs(tensor) >= threshold) & (tensor != 0), rounded, 0)

    def decode(j):
        return np.concatenate(list(map(compressed, np.split(j, CUTS, axis=2))), axis=2)

    check(toy, lambda t, group, start: evolved(start, [toy.train[k] for k in group], t, decode))
    # A sample's 153 entries take a bitmap, and 5 + 18 + 3 + 14 values of 3 bits: 35 bytes.
    wanted = 8 * (2 * WEIGHTS + 4 * 8) + samples_heard(toy, toy.sizes) * (35 + 16)
    assert int(toy.infos[0]["bytes_sent"]) == wanted


def test_label_flip_corrupts_only_the_labels_that_are_shared():
    toy = Toy("ntk_dfl", LINE | {"attack.name": "label_flip", "attack.clients": [1]}, train={})
    x, y = toy.train[1]

    def update(t, group, start):
        heard = [(x, 2 - y) if k == 1 else toy.train[k] for k in group[1:]]
        return evolved(start, [toy.train[group[0]], *heard], t)

    check(toy, update)


def test_ntk_fl():
    toy = Toy("ntk_fl", TIGHT | {"method.clients_per_round": CLIENTS}, train={})
    for t in range(ROUNDS):
        start = toy.models(t)[0]
        assert_close(toy.models(t + 1)[0] - start, evolved(start, toy.train, t) - start, 1e-3)
    assert int(toy.infos[0]["bytes_sent"]) == CLIENTS * WEIGHTS + toy.sizes.sum() * SAMPLE


RING = {"method.name": "ntk_dfl", "topology.name": "ring", "rounds": 2}


@pytest.mark.parametrize(
    "settings",
    [
        {"method.loss": "squared", "method.solver": "expm", "model.hidden": []},
        {"method.backend": "jacrev", "method.average": False},
    ],
)
def test_options_learn(settings):
    assert run_tiny(RING | settings).summary["honest_mean"] > 0.35


def test_a_cnn_learns():
    assert run_tiny(RING, model=NormalisedCNN).summary["global"] > 0.4


def test_projection_shrinks_the_model_and_survives_reloading(tmp_path):
    result = run_tiny(RING | {"method.projection": 20, "eval.ranked_average": True}, tmp_path)
    assert flat(result.global_model).size == 21 * 16 + 17 * 10
    assert result.summary["global"] > 0.4
    curves = result.summary["ranked_average"]
    assert len(curves["best_first"]) == 5
    assert curves["best_first"][-1] == pytest.approx(curves["worst_first"][-1], abs=0.01)
    again = run_tiny(RING | {"method.projection": 20, "eval.ranked_average": True}, tmp_path)
    assert_close(again.models, result.models, 0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"compute.memory": 0.0001}, "kernel over 240 samples .* Lower data.samples_per_client"),
        ({"method.batches": 500}, "method.batches × method.subsample exceeds the 80"),
        ({"method.solver": "eigh"}, "cannot solve"),
        (
            {
                "method.name": "ntk_fl",
                "topology.name": None,
                "attack": {"name": "ipm", "clients": 1},
            },
            "has no meaning here: .* but no weights",
        ),
    ],
)
def test_refusals(settings, message):
    with pytest.raises(InputError, match=message):
        run_tiny(RING | settings)


def test_masks_are_refused():
    with pytest.raises(InputError, match="train classifiers"):
        run_tiny(RING | {"model.name": "unet", "model.hidden": None}, data=discs(100))
