"""The linearised model, test points along the flow, and the flow's end."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, linalg, special

from lightyear_jax import InputError
from lightyear_jax.kernels import evolve, kernel_regression, linearize
from lightyear_jax.kernels.neural_tangents_backend import library
from tests.helpers import assert_close, flat
from tests.kernels.oracles import MODELS, images, jacobian, random_variables

MODEL, ALL = MODELS["mlp"], images(12)
VARIABLES, X, TEST = random_variables(MODEL), ALL[:8], ALL[8:]
Y, LABELS = np.float32(np.random.default_rng(2).normal(size=(8, 3))), np.arange(8) % 3
STEPS = (3, 40, 300)


@pytest.fixture(scope="module")
def exact():
    """The outputs, the Jacobian and the traced kernel of all twelve samples."""
    j = jacobian(MODEL, VARIABLES, ALL)
    return np.float64(MODEL.apply(VARIABLES, ALL)), j, np.einsum("ncp,mcp->nm", j, j) / 3


def regress(y, **options):
    return jax.jit(partial(kernel_regression, MODEL, **options))(VARIABLES, X, y, TEST)


def test_the_linearised_model(exact):
    f, j, _ = exact
    other = random_variables(MODEL, 1)
    found = jax.jit(linearize(MODEL, VARIABLES))(other, ALL)
    assert_close(found, f + j @ (flat(other) - flat(VARIABLES)), 1e-4)
    assert_close(found, library().linearize(MODEL.apply, VARIABLES)(other, ALL), 1e-4)
    with pytest.raises(InputError, match="another model's"):
        linearize(MODEL, VARIABLES)(random_variables(MODELS["shared"]), ALL)


@pytest.mark.parametrize("solver", ["eigh", "expm"])
def test_test_points_under_the_squared_loss_ignore_padding(exact, solver):
    f, _, h = exact
    along = partial(evolve, MODEL, steps=STEPS, loss="squared", solver=solver, x_test=TEST)
    x = np.concatenate([X, np.full_like(X[:1], np.nan)])
    _, info = jax.jit(along)(VARIABLES, x, np.concatenate([Y, Y[:1]]), mask=np.arange(9) < 8)
    for t, found in zip(STEPS, info["test_outputs"], strict=True):
        fitted = (np.eye(8) - linalg.expm(-0.01 * t * h[:8, :8] / 8)) @ (Y - f[:8])
        assert_close(found, f[8:] + h[8:, :8] @ np.linalg.solve(h[:8, :8], fitted), 1e-4)


def test_test_points_under_cross_entropy(exact):
    f, _, h = exact

    def slope(_, outputs):
        residual = special.softmax(outputs.reshape(12, 3)[:8], axis=1) - np.eye(3)[LABELS]
        return (-0.01 / 8 * h[:, :8] @ residual).ravel()

    wanted = integrate.solve_ivp(slope, (0, 300), f.ravel(), t_eval=STEPS, rtol=1e-9).y
    along = partial(evolve, MODEL, steps=STEPS, tolerance=1e-4, x_test=TEST)
    found = jax.jit(along)(VARIABLES, X, LABELS)[1]["test_outputs"]
    assert_close(found, wanted.T.reshape(3, 12, 3)[:, 8:], 1e-3)


def test_a_single_logit_follows_logistic_regression():
    x, w = np.float32([[1, 0], [0, 2], [1, 1]]), np.zeros(2)
    y, test = np.array([1, 0, 1]), np.float32([[2, -1]])

    def slope(_, w):
        return -0.01 / 3 * x.T @ (special.expit(x @ w) - y)

    wanted = test @ integrate.solve_ivp(slope, (0, 300), w, t_eval=STEPS, rtol=1e-9).y
    along = partial(evolve, lambda w, x: x @ w, steps=STEPS, tolerance=1e-4, x_test=test)
    found = jax.jit(along)(jnp.zeros((2, 1)), x, y)[1]["test_outputs"]
    assert found.shape == (3, 1, 1)
    assert_close(found, wanted, 1e-3)


@pytest.mark.parametrize("ridge", [0.0, 2.5])
def test_regression_on_values_and_on_labels(exact, ridge):
    f, _, h = exact
    gain = h[8:, :8] @ np.linalg.inv(h[:8, :8] + ridge * np.eye(8))
    assert_close(regress(Y, ridge=ridge), f[8:] + gain @ (Y - f[:8]), 1e-4)
    assert_close(regress(LABELS, ridge=ridge), f[8:] + gain @ (np.eye(3)[LABELS] - f[:8]), 1e-4)


def test_the_flow_and_its_end_are_those_of_neural_tangents(exact):
    f, _, h = (np.float32(one) for one in exact)

    def theirs(times, ridge):
        at = library().predict.gradient_descent_mse(h[:8, :8], Y, 3 * 0.01, ridge, True)
        return at(times, f[:8], f[8:], h[8:, :8])[1]

    with jax.numpy_rank_promotion("allow"):
        along, end = jax.jit(lambda: (theirs(jnp.float32(STEPS), 0), theirs(None, 2.5)))()
    ours = jax.jit(partial(evolve, MODEL, steps=STEPS, loss="squared", x_test=TEST))
    assert_close(ours(VARIABLES, X, Y)[1]["test_outputs"], along, 1e-4)
    assert_close(regress(Y, ridge=2.5), end, 1e-4)


def test_untraced_regression_is_the_shortest_step_that_fits(exact):
    f, j, _ = exact
    step = np.linalg.lstsq(j[:8].reshape(24, -1), (Y - f[:8]).ravel())[0]
    assert_close(regress(Y, trace=False), f[8:] + j[8:] @ step, 2e-3)


def test_a_singular_kernel_is_named():
    x, y = np.ones((2, 1), np.float32), np.array([1, 3])
    fit = partial(kernel_regression, lambda w, x: x @ w, jnp.zeros(1), x, y, 2 * x[:1])
    with pytest.warns(UserWarning, match="least squares"):
        assert fit().tolist() == pytest.approx([4])
    with pytest.warns(UserWarning, match="lost in rounding"):
        assert np.isnan(fit(ridge=1e-12)).all()
    with pytest.raises(InputError, match="from 0 up"):
        fit(ridge=-1)
