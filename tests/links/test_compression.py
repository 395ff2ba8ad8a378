import jax
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from lightyear_jax.compute.coding import kth_largest, sparse_bits
from lightyear_jax.links.traffic import Traffic
from lightyear_jax.stages.compression import Compression

kth = jax.jit(kth_largest)


@given(st.integers(0, 999), st.integers(1, 50))
def test_kth_largest(seed, k):
    values = np.abs(np.random.default_rng(seed).standard_cauchy(50).round(1)).astype(np.float32)
    assert kth(values, k) == np.sort(values)[-k]


def test_quantisation():
    tensors = [np.array([0.0, 0.4, 0.6, 1.9, 3.0]), np.full(2, 7.0)]
    found = Compression(name="levels", bits=2).quantised({"params": tensors})["params"]
    assert [t.tolist() for t in found] == [[0, 0, 1, 2, 3], [7, 7]]


def test_a_sparse_tensor_takes_the_cheaper_of_a_bitmap_and_indices():
    assert sparse_bits(1000, 0.5, 6) == 500 * 6 + 1000
    assert sparse_bits(1000, 0.01, 6) == 10 * (6 + 32)


def test_traffic_is_exact_past_32_bits():
    assert int(Traffic.of([(300_000, 3_180_444), (1, 1)])) == 954_133_200_001
