"""Rounds at the precision that a GPU gives by default. On a CPU, its rounding is imitated."""

import jax
import numpy as np
import pytest
from jax.extend import core

from lightyear_jax import build
from tests.helpers import TINY, NormalisedCNN, flat, slow, small_images
from tests.programs import KEY, in_tf32

SGD = {"train.optimizer": "sgd", "train.lr": 0.05}


def a_round(settings, model, is_rounded):
    """The update of all models, and the round's info."""
    settings |= {"compute.path": "accelerator", "model.hidden": None if model else 16}
    method, federation = build(TINY | settings, data=small_images(), model=model)
    arguments = (KEY, jax.jit(method.init)(KEY, federation), federation)
    with jax.default_matmul_precision(None if is_rounded else "highest"):
        program, shapes = jax.make_jaxpr(method.step, return_shape=True)(*arguments)
    if is_rounded and jax.default_backend() == "cpu":
        program = in_tf32(program)
    results = jax.jit(core.jaxpr_as_fun(program))(*jax.tree.leaves(arguments))
    state, info = jax.tree.unflatten(jax.tree.structure(shapes), results)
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
    if jax.default_backend() == "cpu":
        assert error > 1e-6 or name == "ntk_dfl", "the imitation acts, but kernels keep all bits"
    for key in info.keys() & {"scores", "weights", "accepted", "best_step"}:
        np.testing.assert_allclose(info[key], exact[key], atol=2e-3, err_msg=key)
