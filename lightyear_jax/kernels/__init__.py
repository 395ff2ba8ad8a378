"""Neural tangent kernels of a linen module, an NNX module or a function f(params, x)."""

from lightyear_jax.kernels.alignment import agreement, agreement_with
from lightyear_jax.kernels.evolution import evolve
from lightyear_jax.kernels.linearised import kernel_regression, linearize
from lightyear_jax.kernels.ntk import empirical_ntk, ntk_paths
from lightyear_jax.kernels.products import ntk_eigenpairs, ntk_vector_product
from lightyear_jax.kernels.seen_directions import SeenDirections
from lightyear_jax.kernels.shared_evolution import Evolution

__all__ = [
    "Evolution",
    "SeenDirections",
    "agreement",
    "agreement_with",
    "empirical_ntk",
    "evolve",
    "kernel_regression",
    "linearize",
    "ntk_eigenpairs",
    "ntk_paths",
    "ntk_vector_product",
]
