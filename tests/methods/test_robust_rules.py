"""The robust server rules, on worked numbers and on random cohorts."""

import itertools

import jax
import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st
from scipy.cluster.hierarchy import cut_tree, linkage
from scipy.special import betainc

from lightyear_jax import InputError
from lightyear_jax.methods import Cohort
from lightyear_jax.methods.catalogue import METHODS
from lightyear_jax.methods.server import afa
from tests.helpers import FIXTURES, assert_close, run_tiny
from tests.methods import toy as plain
from tests.methods.toy import Toy

RULES = {
    "fedavg": METHODS["fedavg"](),
    "krum": METHODS["krum"](f=1, keep=2),
    "afa": METHODS["afa"](),
    "asmr": METHODS["asmr"](),
    "cfl": METHODS["cfl"](),
    "median": METHODS["median"](),
    "trimmed_mean": METHODS["trimmed_mean"](f=1),
    "multi_krum": METHODS["multi_krum"](f=1),
    "geometric_median": METHODS["geometric_median"](),
}
OTHERS = {"centered_clipping": METHODS["centered_clipping"](), "flame": METHODS["flame"]()}
OTHERS["bulyan"] = METHODS["bulyan"](f=1)  # its last choices tie, so the order matters
seeds = st.integers(0, 2**31)


@jax.jit
def _apply(rule, cohort):
    weights = rule.weigh(cohort)
    return weights, *rule.update(cohort, weights)


def apply(rule, models, sizes=None, memory=None):
    """The weights, the server's next model and its memory, starting from θ = 0."""
    models, n = np.array(models, np.float32), len(models)
    cohort = Cohort(
        round=0,
        present=np.ones(n, bool),
        start=None,
        trainer=None,
        ids=np.arange(n),
        sizes=np.ones(n, int) if sizes is None else np.array(sizes),
        params=0 * models[0],
        models={"params": models},
        updates=models,
        reports=None,
        memory=rule.new_server_memory(models[0], n) if memory is None else memory,
        validation=None,
        population=n,
        axis=None,
        key=jax.random.key(0),
    )
    return jax.device_get(_apply(rule, cohort))


def random_cohort(seed):
    rng = np.random.default_rng(seed)
    models = rng.normal(size=(7, 5)) * rng.choice([0.3, 3], (7, 1)) + 1
    return models, rng.permutation([1, 2, 4, 8, 16, 32, 64])


def at_angles(*degrees):
    return np.stack([np.cos(np.radians(degrees)), np.sin(np.radians(degrees))], axis=1)


@pytest.mark.parametrize(("keep", "wanted"), [(1, 3), (2, 2), (3, 11 / 3)])
def test_krum_squares_its_distances(keep, wanted):
    # Over the 3 nearest, 3 scores 4 + 9 + 16 = 29, 1 scores 41, 7 scores 53 and 0 scores 59.
    models = [[0], [1], [3], [7], [8], [100]]
    assert apply(METHODS["krum"](f=1, keep=keep), models)[1] == pytest.approx(wanted)


@given(seeds)
def test_krum_is_its_definition(seed):
    models, _ = random_cohort(seed)
    scores = [sum(sorted(((models - m) ** 2).sum(1))[1 : 1 + 7 - 1 - 2]) for m in models]
    wanted = models[np.argsort(scores)[:2]].mean(0)
    np.testing.assert_allclose(apply(RULES["krum"], models)[1], wanted, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "f", "message"),
    [
        ("krum", 2, r"f = 2, Krum needs more than 6 .* there are 5. Set method.f to 1 or less"),
        ("multi_krum", 2, "MultiKrum needs more than 6"),
        ("bulyan", 1, "Bulyan needs more than 6 .* to 0 or less"),
        ("trimmed_mean", 3, "needs more than 6 .* to 2 or less"),
        ("cs_plus", 3, "needs 6 neighbours, and no client has over 4. Set method.f to 2"),
    ],
)
def test_an_f_beyond_a_rules_bound_is_refused_with_the_numbers(name, f, message):
    with pytest.raises(InputError, match=message):
        run_tiny({"method.name": name, "method.f": f})


@pytest.mark.parametrize("case", [1, 2])
def test_the_rules_give_byzfls_results(case):
    wanted = np.load(FIXTURES / f"byzfl_case{case}.npz")
    x, clip = wanted["vectors"], METHODS["centered_clipping"](radius=8.0)
    _, clipped, memory = apply(clip, x)
    found = {
        "multi_krum": apply(METHODS["multi_krum"](f=int(wanted["f"])), x)[1],
        "geometric_median_converged": apply(METHODS["geometric_median"](steps=200), x)[1],
        "centered_clipping": clipped,
        "centered_clipping_second": apply(clip, x, memory=memory)[1],
    }
    for name, step in found.items():
        np.testing.assert_allclose(step, wanted[name], atol=1e-5, err_msg=name)


def test_centred_clipping_takes_the_median_distance_by_default():
    assert apply(OTHERS["centered_clipping"], [[1], [-2], [90]])[1] == pytest.approx(1 / 3)


def test_bulyan():
    # Krum takes 1, 3, 2, 4 and 0, in some order. Of those, 1, 2 and 3 are nearest the median.
    weights, step, _ = apply(OTHERS["bulyan"], [[0], [1], [2], [3], [4], [60], [90]])
    assert step == pytest.approx(2)
    assert weights[-1] == 0


@given(seeds)
def test_flame_is_its_definition(seed):
    models, _ = random_cohort(seed)
    levels = cut_tree(linkage(models, "single", "cosine")).T
    labels = next(labels for labels in levels if np.bincount(labels).max() >= 4)
    kept, lengths = labels == np.bincount(labels).argmax(), np.linalg.norm(models, axis=1)
    clipped = models * np.minimum(1, np.median(lengths) / lengths)[:, None]
    weights, step, _ = apply(METHODS["flame"](noise=0.0), models)
    np.testing.assert_array_equal(weights > 0, kept)
    np.testing.assert_allclose(step, clipped[kept].mean(0), atol=1e-5)


def test_flames_noise_follows_the_median_length():
    models = np.array([1, 2, 3])[:, None] * np.ones(10_000)
    assert apply(OTHERS["flame"], models)[1].std() == pytest.approx(0.001 * 200, rel=0.03)


def test_fltrust():
    toy = Toy("fltrust", {"attack.name": "ipm", "attack.clients": [1], "train.batch_size": 64})
    root = [np.concatenate(part) for part in zip(*toy.validation, strict=True)]
    for t in range(2):
        theta = own = toy.models(t)[0]
        for _ in range(plain.EPOCHS):
            own = own - plain.LR * plain.gradient(own, *root)
        updates = np.array([toy.sgd(theta, k) - theta for k in range(5)])
        updates[1] = -np.delete(updates, 1, 0).mean(0)
        units = updates / np.linalg.norm(updates, axis=1, keepdims=True)
        trust = np.maximum(0, units @ (own - theta))
        step = np.linalg.norm(own - theta) * trust @ units / trust.sum()
        assert trust[1] == toy.infos[t]["weights"][1] == 0
        assert_close(toy.models(t + 1)[0], theta + step, 1e-5)


@given(seeds)
def test_median_and_trimmed_mean(seed):
    models, _ = random_cohort(seed)
    np.testing.assert_allclose(apply(RULES["median"], models)[1], np.median(models, 0), atol=1e-5)
    trimmed = scipy.stats.trim_mean(models, 0.15, axis=0)
    np.testing.assert_allclose(apply(RULES["trimmed_mean"], models)[1], trimmed, atol=1e-5)


def test_the_median_leaves_out_broken_models():
    assert apply(RULES["median"], [[1], [np.nan], [2], [4], [10]])[1] == pytest.approx(3)


def test_asmr_drops_all_below_the_widest_gap():
    # r is 1.04, 1.09, 1.14, 0.78 and 0.65, so the widest gap lies above the last two.
    models = at_angles(0, 10, 20, 140, 180)
    np.testing.assert_allclose(apply(RULES["asmr"], models)[0], [1 / 3] * 3 + [0] * 2)


@given(seeds)
def test_cfl_finds_the_best_bipartition(seed):
    models, sizes = random_cohort(seed)
    unit = models / np.linalg.norm(models, axis=1, keepdims=True)
    sides = [np.array(s) for s in itertools.product([True, False], repeat=7) if 3 < sum(s) < 7]
    larger = min(sides, key=lambda side: (unit[side] @ unit[~side].T).max())
    kept = larger | ((unit[larger] @ unit[~larger].T).max() >= 0.02)
    wanted = kept * sizes / (kept * sizes).sum()
    np.testing.assert_allclose(apply(RULES["cfl"], models, sizes)[0], wanted, atol=1e-6)


@pytest.mark.parametrize(("last", "weight"), [(100, 0.25), (115, 0)])
def test_cfl_splits_only_below_its_threshold(last, weight):
    assert apply(RULES["cfl"], at_angles(0, 10, 20, last))[0][-1] == weight


@given(seeds)
def test_afa_is_its_definition(seed):
    models, sizes = random_cohort(seed)
    good, bad = history = np.random.default_rng(seed).integers(3, size=(2, 7), dtype=np.int32)
    trust, kept = (3 + good) / (6 + good + bad) * sizes, np.ones(7, bool)
    for slack in itertools.count(2, 0.5):
        average = np.average(models[kept], axis=0, weights=trust[kept])
        s = models @ average / np.linalg.norm(models, axis=1) / np.linalg.norm(average)
        median, reach = np.median(s[kept]), slack * s[kept].std()
        leaving = kept & (s < median - reach if s[kept].mean() < median else s > median + reach)
        if not leaving.any():
            break
        kept &= ~leaving
    _, found, memory = apply(RULES["afa"], models, sizes, history)
    np.testing.assert_allclose(found, average, atol=1e-5)
    np.testing.assert_array_equal(memory, [good + kept, bad + ~kept])


def test_afa_blocks_a_repeat_offender_for_good():
    # Beta(3, 8) has 0.945 of its mass below ½, and Beta(3, 9) has 0.967.
    honest, memory = at_angles(0, 1, 2, 3, 4, 5, 2), None
    for offences in range(1, 7):
        _, _, memory = apply(RULES["afa"], at_angles(0, 1, 2, 3, 4, 5, 170), memory=memory)
        assert (apply(RULES["afa"], honest, memory=memory)[0][-1] > 0) == (offences < 6)


@pytest.mark.parametrize("name", RULES)
@given(seeds)
def test_order_does_not_matter_and_the_result_is_within_the_inputs(name, seed):
    models, sizes = random_cohort(seed)
    order = np.random.default_rng(seed).permutation(7)
    found = apply(RULES[name], models, sizes)[1]
    np.testing.assert_allclose(apply(RULES[name], models[order], sizes[order])[1], found, atol=1e-5)
    assert (models.min(0) - 1e-5 <= found).all()
    assert (found <= models.max(0) + 1e-5).all()


@pytest.mark.parametrize("name", [name for name in RULES | OTHERS if name != "fedavg"])
def test_a_cohort_of_broken_models_changes_nothing(name):
    assert not apply((RULES | OTHERS)[name], np.full((7, 5), np.nan))[1].any()


@pytest.mark.parametrize("prior", [0.1, 3, 50])
def test_afas_verdict_is_the_beta_distributions(prior):
    counts = prior + np.array([0, 1, 2, 5, 6, 30, 40, 200, 230])
    good, bad = (grid.ravel() for grid in np.meshgrid(counts, counts))
    np.testing.assert_allclose(afa._likely_bad(good, bad), betainc(good, bad, 0.5), atol=1e-4)
