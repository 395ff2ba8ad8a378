"""The coordinate-wise median (Yin et al., 2018)."""

from lightyear_jax.methods.parts.median import MedianRule


class Median(MedianRule):
    """The median of each coordinate, over the finite models."""

    copies_a_client = 2
