"""The robust aggregators, against ByzFL 0.0.11's outputs and against plain NumPy."""

from functools import partial

import jax
import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

from lightyear_jax import InputError, aggregators
from tests.helpers import FIXTURES, assert_close

WITH_F = ["trimmed_mean", "krum", "multi_krum", "bulyan", "nnm", "arc"]
RULES = {name: jax.jit(partial(getattr(aggregators, name), f=2)) for name in WITH_F} | {
    "median": jax.jit(aggregators.median),
    "geometric_median": jax.jit(aggregators.geometric_median),
    "centered_clipping": jax.jit(partial(aggregators.centered_clipping, radius=5.0)),
}


def cloud(seed):
    rng = np.random.default_rng(seed)
    return (rng.normal(size=(12, 5)) * rng.choice([0.3, 3], (12, 1)) + 1).astype(np.float32)


@pytest.mark.parametrize("case", [1, 2])
def test_byzfl(case):
    wanted = np.load(FIXTURES / f"byzfl_case{case}.npz")

    @jax.jit
    def outputs(x, f):
        clip = partial(aggregators.centered_clipping, x, radius=8)
        return {
            "geometric_median_converged": aggregators.geometric_median(x, steps=200),
            "centered_clipping": clip(),
            "centered_clipping_second": clip(start=clip()),
            "centered_clipping_l3": clip(steps=3),
            "multi_krum": aggregators.multi_krum(x, f),
            "nnm": aggregators.nnm(x, f),
            "arc": aggregators.arc(x, f),
            "nnm_trimmed_mean": aggregators.trimmed_mean(aggregators.nnm(x, f), f),
        }

    for name, found in outputs(wanted["vectors"], wanted["f"]).items():
        np.testing.assert_allclose(found, wanted[name], atol=1e-5, err_msg=name)


@pytest.mark.parametrize("idle", [1, 3])
def test_rows_of_zeros_do_not_hold_the_geometric_median(idle):
    x = np.random.default_rng(0).normal(1, 0.1, (8, 20)) * (np.arange(8) >= idle)[:, None]
    centre = np.median(x, axis=0)
    for _ in range(3):
        centre = np.average(x, 0, 1 / np.linalg.norm(x - centre, axis=1))
    assert_close(aggregators.geometric_median(x), centre, 1e-5)
    assert np.abs(centre - 1).max() < 0.25


def krums_index(x, f):
    nearest = np.sort(cdist(x, x, "sqeuclidean"), axis=1)[:, 1 : 1 + max(1, len(x) - f - 2)]
    return nearest.sum(1).argmin()


@given(st.integers(0, 2**31))
def test_numpy(seed):
    x = cloud(seed)
    assert_close(RULES["median"](x), np.median(x, axis=0), 1e-6)
    assert_close(RULES["trimmed_mean"](x), scipy.stats.trim_mean(x, 2.1 / 12), 1e-6)
    assert_close(RULES["krum"](x), x[krums_index(x, 2)], 0)
    left = list(x)
    taken = np.array([left.pop(krums_index(np.array(left), 2)) for _ in range(12 - 4)])
    order = np.abs(taken - np.median(taken, axis=0)).argsort(axis=0)
    assert_close(RULES["bulyan"](x), np.take_along_axis(taken, order, 0)[: 12 - 8].mean(0), 1e-6)


@pytest.mark.parametrize("name", RULES)
def test_a_masked_row_is_as_if_not_given(name):
    x = np.concatenate([100 * cloud(1)[:3], cloud(0)])
    found = RULES[name](x, mask=np.arange(15) > 2)
    assert_close(found[3:] if found.ndim == 2 else found, RULES[name](x[3:]), 1e-6)


@pytest.mark.parametrize("name", RULES)
def test_a_broken_row_is_left_out_and_counts_as_an_attacker(name):
    x = cloud(0)
    broken, far = x.copy(), x.copy()
    broken[0, 3], broken[1], far[:2] = np.nan, -np.inf, [[1e6], [-1e6]]
    found, wanted = jax.vmap(RULES[name])(np.stack([broken, far]))
    if name in ("trimmed_mean", "geometric_median", "centered_clipping"):  # which ignore n
        wanted = RULES[name](x[2:])
    if found.ndim == 2:
        np.testing.assert_array_equal(found[:2], broken[:2])
        found, wanted = found[2:], wanted[2:]
    assert_close(found, wanted, 1e-6)


def test_f_falls_to_what_the_rows_under_a_mask_allow():
    x = cloud(0)
    found = aggregators.multi_krum(x, 4, mask=np.arange(12) < 5)
    assert_close(found, aggregators.multi_krum(x[:5], 1), 1e-6)


@pytest.mark.parametrize(
    ("name", "shape", "f", "message"),
    [
        ("krum", (6, 2), 2, r"more than 2f \+ 2 vectors"),
        ("bulyan", (10, 2), 2, r"more than 4f \+ 2 vectors"),
        ("trimmed_mean", (4, 2), 2, "Lower f"),
        ("nnm", (4, 2), -1, "f ≥ 0"),
        ("arc", (4,), 1, r"as \[n, d\]"),
    ],
)
def test_refusals(name, shape, f, message):
    with pytest.raises(InputError, match=message):
        getattr(aggregators, name)(np.ones(shape), f)
