"""Finds a network's layers in its traced program, whichever library built it."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from lightyear_jax.compute import jaxprs
from lightyear_jax.compute.rows import forward_chunk
from lightyear_jax.core import trees
from lightyear_jax.core.errors import InputError, suggest
from lightyear_jax.core.trees import Tree
from lightyear_jax.models.channelwise import Channelwise, acts_by_channel
from lightyear_jax.models.linear import Linear, feature_axes

# With the size unchanged these only rearrange an array, which no inner product can see.
_REARRANGING = {"reshape", "transpose", "squeeze", "broadcast_in_dim", "convert_element_type"}


class Anatomy:
    """The program of `fn(params, sample)`, and where each parameter enters it."""

    def __init__(self, fn: Callable[[Tree, Tree], Array], params: Tree, sample: Tree) -> None:
        self.program = jaxprs.trace_flat(fn, params, sample)
        jaxpr = self.program.jaxpr
        self._leaves = {
            name: var
            for name, var in zip(trees.named_leaves(params), jaxpr.invars, strict=False)
            if jnp.issubdtype(var.aval.dtype, jnp.floating)
        }
        self._outputs = jaxprs.variables_in(jaxpr.outvars)
        self._order = {id(eqn): index for index, eqn in enumerate(jaxpr.eqns)}
        self._readers: dict[Any, list[Any]] = defaultdict(list)
        for eqn in reversed(jaxprs.leading_to(jaxpr.outvars, jaxpr.eqns)):
            for var in jaxprs.variables_in(eqn.invars):
                self._readers[var].append(eqn)

    def parameters(self, layers: Sequence[str] | None = None) -> list[str]:
        """The names of the float parameters within `layers`; of all layers by default."""
        if layers is None:
            return list(self._leaves)
        for layer in layers:
            if not any(_within(name, layer) for name in self._leaves):
                known = dict.fromkeys(name.rpartition("/")[0] or name for name in self._leaves)
                raise InputError(f"The model has no layer {layer!r}. {suggest(layer, known)}")
        return [name for name in self._leaves if any(_within(name, layer) for layer in layers)]

    def chunk(self, image: tuple[int, ...]) -> int:
        """How many images of this shape to evaluate at once."""
        weights = trees.count([var.aval for var in self._leaves.values()])
        return forward_chunk(image, weights, trees.count(self.program.layer_results))

    @property
    def convolves(self) -> bool:
        wanted = {lax.conv_general_dilated_p}
        eqns = self.program.jaxpr.eqns
        return any(eqn.primitive in wanted or jaxprs.contains(eqn, wanted) for eqn in eqns)

    def final_layer(self) -> str:
        """The submodule whose parameters are the last to be used; "" for a model without any."""
        last_use = {
            name: max(self._order[id(eqn)] for eqn in readers)
            for name, var in self._leaves.items()
            if "/" in name and (readers := self._readers[self._rearranged(var)])
        }
        return max(last_use, key=last_use.__getitem__, default="").rpartition("/")[0]

    def linear_layers(self, names: Sequence[str]) -> list[Linear]:
        """The layers, among the parameters `names`, whose Jacobian is an outer product."""
        operands = {self._rearranged(self._leaves[name]): name for name in names}
        layers: dict[int, Linear] = {}
        for var, name in operands.items():
            eqn = self._sole_reader(var)
            if eqn is None or id(eqn) in layers or not _is_linear_in(eqn, var):
                continue
            side = int(eqn.invars[1] is var)
            bias, result = self._bias(eqn, side, operands)
            end = self._rearranged(result, by={"reshape", "squeeze", "convert_element_type"})
            moves = [self._rearrangements(self._leaves[one]) for one in (name, bias) if one]
            layers[id(eqn)] = Linear(name, bias, eqn, side, result, end in self._outputs, moves)
        return list(layers.values())

    def channelwise_layers(self, names: Sequence[str]) -> list[Channelwise]:
        """The scales, shifts and grouped convolutions among the parameters `names`."""
        layers: dict[int, Channelwise] = {}
        for name in names:
            eqn = self._sole_reader(var := self._rearranged(self._leaves[name]))
            if eqn is not None and acts_by_channel(eqn, var):
                layers.setdefault(id(eqn), Channelwise(name, eqn, int(eqn.invars[1] is var)))
        return list(layers.values())

    def in_order(self, layers: Sequence[Linear]) -> list[Linear]:
        """As the program runs them."""
        return sorted(layers, key=lambda layer: self._order[id(layer.eqn)])

    def feeds_elementwise(self, layer: Linear, other: Linear) -> bool:
        """Whether `layer` reaches the output only by an activation function and then `other`."""
        entry = other.eqn.invars[1 - other.side]
        reached, pending = {layer.result}, [layer.result]
        while pending:
            var = pending.pop()
            if var in self._outputs:
                return False
            for eqn in self._readers[var]:
                if eqn is other.eqn and var is entry:
                    continue
                if not _is_elementwise(eqn) or eqn.outvars[0].aval.shape != layer.result.aval.shape:
                    return False
                pending += set(eqn.outvars) - reached
                reached.update(eqn.outvars)
        return entry in reached

    def run(
        self,
        params: Tree,
        sample: Tree,
        layers: Sequence[Linear | Channelwise],
        nudges: Sequence[Array] = (),
    ) -> tuple[Array, list[tuple[Array, Array]]]:
        """The output, and each layer's input and weight. `nudges` add to the layers' results."""
        places = {id(layer.eqn): index for index, layer in enumerate(layers)}
        inputs: dict[int, tuple[Array, Array]] = {}

        def handle(eqn: Any, operands: list[Any]) -> Sequence[Any]:
            results = jaxprs.bind(eqn, operands)
            if (index := places.get(id(eqn))) is None:
                return results
            inputs[index] = operands[1 - layers[index].side], operands[layers[index].side]
            return [results[0] + nudges[index]] if nudges else results

        output = self.program.run(handle, params, sample)
        return output, [inputs[index] for index in range(len(layers))]

    def _sole_reader(self, var: Any) -> Any:
        readers = self._readers[var]
        return readers[0] if len(readers) == 1 and var not in self._outputs else None

    def _rearranged(self, var: Any, by: set[str] = _REARRANGING) -> Any:
        """What `var` becomes by its rearrangements."""
        moves = self._rearrangements(var, by)
        return moves[-1].outvars[0] if moves else var

    def _rearrangements(self, var: Any, by: set[str] = _REARRANGING) -> list[Any]:
        """The equations that rearrange `var`, for as long as nothing else reads it."""
        moves = []
        while (eqn := self._sole_reader(var)) is not None and eqn.primitive.name in by:
            result = eqn.outvars[0].aval
            if result.size != var.aval.size or not jnp.issubdtype(result.dtype, jnp.floating):
                break
            var = eqn.outvars[0]
            moves.append(eqn)
        return moves

    def _bias(self, eqn: Any, side: int, operands: dict[Any, str]) -> tuple[str | None, Any]:
        """The parameter added to each position of a product, if any, and the layer's result."""
        product = eqn.outvars[0]
        addition = self._sole_reader(product)
        if addition is not None and addition.primitive is lax.add_p:
            features = feature_axes(eqn, side)
            shape = tuple(n if i in features else 1 for i, n in enumerate(product.aval.shape))
            for var in jaxprs.variables_in(addition.invars):
                if var in operands and var.aval.shape == shape and self._sole_reader(var):
                    return operands[var], addition.outvars[0]
        return None, product


def _within(name: str, layer: str) -> bool:
    return not layer or f"{name}/".startswith(f"{layer}/")


def _is_elementwise(eqn: Any) -> bool:
    inner = eqn.params.get("call_jaxpr", eqn.params.get("jaxpr"))
    if eqn.primitive.name in ("custom_jvp_call", "jit") and len(eqn.outvars) == 1:
        return all(map(_is_elementwise, inner.eqns))
    return eqn.primitive.name in jaxprs.ELEMENTWISE


def _is_linear_in(eqn: Any, weight: Any) -> bool:
    if eqn.primitive is lax.dot_general_p:
        return not eqn.params["dimension_numbers"][1][0]
    if eqn.primitive is lax.conv_general_dilated_p and eqn.invars[1] is weight:
        return bool(eqn.params["feature_group_count"] == eqn.params["batch_group_count"] == 1)
    return False
