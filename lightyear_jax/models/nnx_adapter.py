"""NNX modules, behind the same interface as linen ones."""

from collections.abc import Callable
from typing import Any

import jax
from flax import nnx
from jax import Array

from lightyear_jax.core.trees import Variables
from lightyear_jax.models.adapter import Model, mode_arguments

_split: Callable[..., Any] = nnx.split  # its declared result cannot be unpacked


class NnxModel(Model):
    """`params` holds the module's `nnx.Param`s, and `batch_stats` the rest but its random keys."""

    def __init__(self, create: Callable[[nnx.Rngs], Any], input_shape: tuple[int, ...]) -> None:
        super().__init__(input_shape)
        self.create = create

    def init(self, key: Array) -> Variables:
        return _variables(self.create(nnx.Rngs(key)))

    def forward(self, variables: Variables, x: Array, key: Array | None) -> tuple[Array, Variables]:
        # A fresh module brings fresh dropout keys. The compiler drops its unused initial weights.
        fresh = self.create(nnx.Rngs(jax.random.key(0) if key is None else key))
        graph, params, streams, buffers = _split(fresh, nnx.Param, nnx.RngState, ...)
        params, streams, buffers = jax.tree.map(lambda leaf: leaf, (params, streams, buffers))
        nnx.replace_by_pure_dict(params, variables["params"])
        nnx.replace_by_pure_dict(buffers, variables.get("batch_stats", {}))
        module = nnx.merge(graph, params, streams, buffers)
        if key is None:
            module.eval()
        else:
            module.train()
        outputs = module(x, **mode_arguments(module.__call__, train=key is not None))
        return outputs, _variables(module)


def copier(module: nnx.Module) -> Callable[[nnx.Rngs], nnx.Module]:
    """A factory for a module that is already built: it keeps its weights, and gets new keys."""
    graph, streams, rest = _split(module, nnx.RngKey, ...)

    def create(rngs: nnx.Rngs) -> nnx.Module:
        fresh = jax.tree.map(lambda _: rngs(), streams)
        return nnx.merge(graph, fresh, rest, copy=True)  # type: ignore[no-any-return]

    return create


def _variables(module: nnx.Module) -> Variables:
    _, params, _, buffers = _split(module, nnx.Param, nnx.RngState, ...)
    collections = {"params": nnx.to_pure_dict(params), "batch_stats": nnx.to_pure_dict(buffers)}
    return {name: tree for name, tree in collections.items() if tree}
