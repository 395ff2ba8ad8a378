"""Both solvers, on linear systems whose solution is known."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from lightyear_jax.kernels import chebyshev

TIMES = np.float32([0.5, 1, 4])
RATES = np.float32([[0.1, 1, 10], [0.2, 30, 5000]])


def decay(solve, rates):
    problem = chebyshev.Problem(
        lambda y: -rates * y,
        jnp.ones(3),
        jnp.array(TIMES),
        lambda _: rates.max(),
        jnp.linalg.norm,
        1e-4,
    )
    return solve(problem)


@pytest.mark.parametrize("solve", [chebyshev.solve, chebyshev.solve_in_lockstep])
def test_a_mild_and_a_stiff_decay_side_by_side(solve):
    y, slopes, evaluations = jax.vmap(lambda rates: decay(solve, rates))(RATES)
    np.testing.assert_allclose(y, np.exp(-TIMES[None, :, None] * RATES[:, None]), atol=2e-3)
    np.testing.assert_allclose(slopes, -RATES[:, None] * np.array(y), atol=1e-4)
    assert evaluations[0] < evaluations[1] < 3500  # Euler's method would need 10,000


@pytest.mark.parametrize("solve", [chebyshev.solve, chebyshev.solve_in_lockstep])
def test_a_time_that_is_not_reached_is_nan(solve, monkeypatch):
    monkeypatch.setattr(chebyshev, "MOST_EVALUATIONS", 20)
    assert np.isnan(decay(solve, RATES[1])[0][-1]).all()
