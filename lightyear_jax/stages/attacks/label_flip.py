"""Label flipping."""

from jax import Array

from lightyear_jax.stages import Attack


class LabelFlip(Attack):
    """The round's starting model, trained on the labels C − 1 − y."""

    def poison(self, x: Array, y: Array, classes: int) -> tuple[Array, Array]:
        return x, classes - 1 - y
