"""LoRA (Hu et al., 2022) beside the layers of any linen model."""

import math
from collections.abc import Callable, Collection
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from lightyear_jax.core.trees import Variables
from lightyear_jax.models.adapter import Model


class LowRank(Model):
    """A layer x W becomes x W + (x A) B. A is random and B starts at zero, so nothing changes yet.

    A and B are `lora_a` and `lora_b`, beside the layer's `kernel`. W + A B is never formed, so
    clients that train side by side share one W.
    """

    def __init__(self, base: Model, kernels: Collection[str], rank: int) -> None:
        super().__init__(base.input_shape)
        self.base, self.kernels, self.rank = base, kernels, rank
        self.on_cpu, self.precision = base.on_cpu, base.precision

    def init(self, key: Array) -> Variables:
        with nn.intercept_methods(self._adapted):
            return self.base.init(key)

    def forward(self, variables: Variables, x: Array, key: Array | None) -> tuple[Array, Variables]:
        with nn.intercept_methods(self._adapted):
            return self.base.forward(variables, x, key)

    @staticmethod
    def merged(leaves: dict[str, Any]) -> dict[str, Any]:
        """The base model's named leaves, with W + A B for each W."""
        merged = dict(leaves)
        for layer in (name.removesuffix("lora_a") for name in leaves if name.endswith("/lora_a")):
            a, b = merged.pop(f"{layer}lora_a"), merged.pop(f"{layer}lora_b")
            update = jnp.tensordot(a, b, 1, precision="highest")
            merged[f"{layer}kernel"] = leaves[f"{layer}kernel"] + update
        return merged

    def _adapted(self, call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        layer, result = context.module, call(*args, **kwargs)
        if context.method_name != "__call__" or not self._adapts(layer):
            return result
        kernel = nn.meta.unbox(layer.get_variable("params", "kernel"))
        outputs = tuple(layer.features) if jnp.iterable(layer.features) else (layer.features,)
        inputs = kernel.shape[: -len(outputs)]
        spread = nn.initializers.normal(math.prod(inputs) ** -0.5)
        a = layer.scope.param("lora_a", spread, (*inputs, self.rank))
        b = layer.scope.param("lora_b", nn.initializers.zeros, (self.rank, *outputs))
        narrow = layer.clone(features=self.rank, use_bias=False, kernel_init=spread, name=None)
        low = narrow.apply({"params": {"kernel": a}}, *args, **kwargs)
        return result + jnp.tensordot(low, b, 1).astype(result.dtype)

    def _adapts(self, layer: nn.Module) -> bool:
        if type(layer) not in (nn.Dense, nn.DenseGeneral, nn.Conv) or not layer.path:
            return False
        is_plain = getattr(layer, "feature_group_count", 1) == 1
        is_plain &= not getattr(layer, "batch_dims", ()) and getattr(layer, "mask", None) is None
        return is_plain and "/".join(["params", *layer.path, "kernel"]) in self.kernels
