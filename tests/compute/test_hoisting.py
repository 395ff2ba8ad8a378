"""What depends on a function's first argument alone is done once."""

import jax.numpy as jnp
import numpy as np
import pytest

from lightyear_jax.compute.hoisting import Hoisted
from tests.compute.oracles import normal


def distance(own, theirs):
    return (jnp.tanh(own["a"] @ own["b"]) * jnp.arange(3.0) - theirs).sum() + own["a"][0]


@pytest.mark.parametrize(("room", "kept"), [(100, [(3,), ()]), (15, [])])
def test_hoisting(room, kept):
    own, theirs = {"a": normal(5), "b": normal(5, 3)}, normal(3)
    hoisted = Hoisted(distance, own, theirs, most_bytes=room)
    prepared = hoisted.prepare(own)
    assert [array.shape for array in prepared] == kept
    # Once prepared, the first argument's own values are not read again.
    first = {name: 0 * array for name, array in own.items()} if kept else own
    np.testing.assert_allclose(hoisted.finish(prepared, first, theirs), distance(own, theirs), 1e-6)
