"""XLA's own operations are the oracle for their replacements."""

import jax
import numpy as np

from lightyear_jax.compute.cpu.rewrite import for_cpu
from tests.helpers import assert_close


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(dtype)


def with_gradients(fn, *arguments):
    """The result, and each argument's gradient for a fixed random cotangent."""

    def both(*arguments):
        result, pull = jax.vjp(fn, *arguments)
        return result, *pull(normal(*result.shape, seed=1).astype(result.dtype))

    return jax.jit(both)(*arguments)


def assert_all_close(found, wanted, tolerance):
    """Each array against its own largest entry."""
    for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(wanted), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        assert_close(ours, theirs, tolerance)


def assert_rewritten_alike(fn, *arguments, tolerance=1e-4):
    assert "multilinear" in str(
        jax.make_jaxpr(jax.jacfwd(lambda t: _nudged(fn, t, arguments)))(0.0)
    )
    found = with_gradients(for_cpu(fn), *arguments)
    assert_all_close(found, with_gradients(fn, *arguments), tolerance)


def _nudged(fn, amount, arguments):
    return for_cpu(fn)(*jax.tree.map(lambda a: (a + amount).astype(a.dtype), arguments))
