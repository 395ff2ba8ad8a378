"""Rounds at the precision that a GPU gives by default. On a CPU, its rounding is imitated."""

import jax
import numpy as np
import pytest

from benchmarks.rounding import on_tensor_cores
from lightyear_jax import build
from tests.helpers import TINY, NormalisedCNN, flat, slow, small_images
from tests.programs import KEY

SGD = {"train.optimizer": "sgd", "train.lr": 0.05}


def a_round(settings, model, is_rounded):
    """The update of all models, and the round's info."""
    settings = settings | {"compute.path": "accelerator", "model.hidden": None if model else 16}
    settings |= {} if is_rounded else {"compute.matmul": "full"}
    method, federation = build(TINY | settings, data=small_images(), model=model)
    arguments = (KEY, jax.jit(method.init)(KEY, federation), federation)
    if is_rounded and jax.default_backend() == "cpu":
        state, info = on_tensor_cores(method.step, *arguments)(*arguments)
    else:
        with jax.default_matmul_precision(None if is_rounded else "highest"):
            state, info = jax.jit(method.step)(*arguments)
    before, after = (flat(method.client_models(one)["params"]) for one in (arguments[1], state))
    return after - before, info


@pytest.mark.end_to_end
@pytest.mark.parametrize(
    "case",
    [
        ("lightyear", NormalisedCNN),
        ("ntk_dfl", None),
        *slow(("lightyear_shielded", None), ("fedvg", NormalisedCNN), ("krum", None)),
    ],
    ids=lambda case: case[0],
)
def test_tf32_changes_a_round_only_by_its_rounding(case):
    name, model = case
    settings = {"method.name": name} | ({} if name == "ntk_dfl" else SGD)
    (found, info), (wanted, exact) = (a_round(settings, model, on) for on in (True, False))
    error = np.linalg.norm(found - wanted) / np.linalg.norm(wanted)
    assert error < 0.02
    assert error > 1e-6
    for key in info.keys() & {"scores", "weights", "accepted", "best_step"}:
        np.testing.assert_allclose(info[key], exact[key], atol=2e-3, err_msg=key)


@pytest.mark.end_to_end
def test_bfloat16_changes_a_round_more_but_accepts_alike():
    settings = {"method.name": "lightyear", "compute.matmul": "bfloat16"} | SGD
    (found, info), (wanted, exact) = (a_round(settings, NormalisedCNN, on) for on in (True, False))
    assert 1e-3 < np.linalg.norm(found - wanted) / np.linalg.norm(wanted) < 0.1
    np.testing.assert_array_equal(info["accepted"], exact["accepted"])
    np.testing.assert_allclose(info["scores"], exact["scores"], atol=1e-2)
