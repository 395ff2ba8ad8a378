"""Neural tangent kernels of any linen model: the kernel itself, agreement, and evolution."""

from lightyear_jax.kernels.alignment import agreement
from lightyear_jax.kernels.evolution import evolve
from lightyear_jax.kernels.ntk import empirical_ntk, ntk_paths

__all__ = ["agreement", "empirical_ntk", "evolve", "ntk_paths"]
