"""NNX modules, behind the same interface as linen ones."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
from flax import nnx
from jax import Array

from lightyear_jax.core.errors import warn
from lightyear_jax.core.trees import Variables
from lightyear_jax.models import modes
from lightyear_jax.models.adapter import Model

_split: Callable[..., Any] = nnx.split  # its declared result cannot be unpacked


class NnxModel(Model):
    """`params` holds the module's `nnx.Param`s, and `batch_stats` the rest but its random keys."""

    def __init__(self, create: Callable[[nnx.Rngs], Any], input_shape: tuple[int, ...]) -> None:
        super().__init__(input_shape)
        self.create = create

    def init(self, key: Array) -> Variables:
        return variables_of(self.create(nnx.Rngs(key)))

    def forward(self, variables: Variables, x: Array, key: Array | None) -> tuple[Array, Variables]:
        # A fresh module brings fresh dropout keys. The compiler drops its unused initial weights.
        fresh = self.create(nnx.Rngs(jax.random.key(0) if key is None else key))
        graph, params, streams, buffers = _split(fresh, nnx.Param, nnx.RngState, ...)
        params, streams, buffers = jax.tree.map(lambda leaf: leaf, (params, streams, buffers))
        nnx.replace_by_pure_dict(params, variables["params"])
        nnx.replace_by_pure_dict(buffers, variables.get("batch_stats", {}))
        module = nnx.merge(graph, params, streams, buffers)
        _set_mode(module, train=key is not None)
        for path, layer in nnx.iter_graph(module):
            if isinstance(layer, nnx.Module) and "/".join(map(str, path)) in self.fixed_norms:
                object.__setattr__(layer, "__class__", _fixed(type(layer)))
        outputs = module(x, **modes.arguments(module.__call__, train=key is not None))
        return outputs, _among(variables_of(module), variables)


def copier(module: nnx.Module) -> Callable[[nnx.Rngs], nnx.Module]:
    """A factory for a module that is already built: it keeps its weights, and gets new keys."""
    module = nnx.clone(module)
    layers = _layers(module)
    dropouts = [layer.deterministic for layer in layers if isinstance(layer, nnx.Dropout)]
    norms = [layer.use_running_average for layer in layers if isinstance(layer, nnx.BatchNorm)]
    if dropouts and all(dropouts + norms):  # it was left in eval(), which freezes nothing
        module.train()
    elif norms and all(norms):
        warn("Every BatchNorm of the model is frozen. If only its eval() did that, call train().")
    graph, streams, rest = _split(module, nnx.RngKey, ...)

    def create(rngs: nnx.Rngs) -> nnx.Module:
        fresh = jax.tree.map(lambda _: rngs(), streams)
        return nnx.merge(graph, fresh, rest, copy=True)  # type: ignore[no-any-return]

    return create


def with_params(module: nnx.Module, params: Variables) -> nnx.Module:
    """A copy of `module`, with the `params` of its variables."""
    graph, state, rest = _split(nnx.clone(module), nnx.Param, ...)
    nnx.replace_by_pure_dict(state, params)
    return nnx.merge(graph, state, rest)  # type: ignore[no-any-return]


def _layers(module: nnx.Module) -> list[Any]:
    return [node for _, node in nnx.iter_graph(module) if isinstance(node, nnx.Module)]


def _set_mode(module: nnx.Module, train: bool) -> None:
    """A BatchNorm that was built to use its running average stays frozen."""
    layers = _layers(module)
    frozen = [layer for layer in layers if vars(layer).get("use_running_average")]
    switch: Any = type(module).train if train else type(module).eval  # a field may hide the method
    switch(module)
    for layer in layers:
        switches = [name for name, value in vars(layer).items() if isinstance(value, bool)]
        for name, value in modes.flags(switches, train).items():
            setattr(layer, name, value)
    for layer in frozen:
        layer.use_running_average = True


@functools.cache
def _fixed(norm: Any) -> type:
    """The same layer, which uses its stored statistics however it is called."""

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        _set_mode(self, train=False)
        given = (signature := inspect.signature(norm.__call__)).bind(self, *args, **kwargs)
        given.arguments |= modes.evaluated(signature.parameters)
        return norm.__call__(*given.args, **given.kwargs)

    return type(norm.__name__, (norm,), {"__call__": call})


def _among(found: Any, known: Any) -> Any:
    """`found`, without what `sow` added to it."""
    return {k: _among(found[k], v) for k, v in known.items()} if isinstance(known, dict) else found


def variables_of(module: nnx.Module) -> Variables:
    _, params, _, buffers = _split(module, nnx.Param, nnx.RngState, ...)
    collections = {"params": nnx.to_pure_dict(params), "batch_stats": nnx.to_pure_dict(buffers)}
    return {name: tree for name, tree in collections.items() if tree}
