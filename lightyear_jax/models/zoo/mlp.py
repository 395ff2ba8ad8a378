"""The multilayer perceptron."""

import flax.linen as nn
from jax import Array

from lightyear_jax.core.options import option


class MLP(nn.Module):
    """A ReLU network over the flattened image, with weights N(0, 2/fan_in) and zero biases."""

    num_classes: int
    hidden: tuple[int, ...] | int = option((128,), "widths of the hidden layers", ge=1)

    @nn.compact
    def __call__(self, x: Array) -> Array:
        he_normal = nn.initializers.variance_scaling(2.0, "fan_in", "normal")
        x = x.reshape(len(x), -1)
        for width in (self.hidden,) if isinstance(self.hidden, int) else self.hidden:
            x = nn.relu(nn.Dense(width, kernel_init=he_normal)(x))
        return nn.Dense(self.num_classes, kernel_init=he_normal, name="head")(x)
