"""Label flipping."""

from jax import Array

from lightyear_jax.core.tasks import Task
from lightyear_jax.stages import Attack


class LabelFlip(Attack):
    """The round's starting model, trained on the labels C − 1 − y.

    Flags of multi-label data are negated, and regression targets are mirrored in their mean.
    """

    def poison(self, x: Array, y: Array, classes: int) -> tuple[Array, Array]:
        if Task.of(y).picks_one_class:
            return x, classes - 1 - y
        return x, ~y if Task.of(y) is Task.MULTILABEL else -y
