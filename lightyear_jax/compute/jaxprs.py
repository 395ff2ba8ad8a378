"""Reading and rerunning a function's traced program, so that any model can be inspected."""

import math
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.extend import core

from lightyear_jax.core.trees import Tree, nbytes, rebuilt

Handler = Callable[[Any, list[Any]], Sequence[Any]]
"""(an equation, its operands) -> its results."""

ELEMENTWISE = {
    *("add", "sub", "mul", "div", "neg", "max", "min", "square", "integer_pow", "rsqrt"),
    *("tanh", "logistic", "exp", "erf", "erfc"),
}
_PRODUCTS = {"dot_general", "conv_general_dilated"}
_PLAIN_CALLS = {"jit", "pjit", "closed_call"}
_CALLS = {*_PLAIN_CALLS, "remat", "remat2", "checkpoint"}
_NESTING = {*_CALLS, "scan", "while", "cond", "custom_jvp_call", "custom_vjp_call"}
_PROGRAMS = (core.Jaxpr, core.ClosedJaxpr)


@dataclass(frozen=True)
class Program:
    """A function, traced for some argument shapes."""

    jaxpr: Any
    consts: Sequence[Any]
    result: Tree

    def run(self, handle: Handler, *args: Tree) -> Tree:
        """Call the function again, with `handle` evaluating each equation."""
        outputs = evaluate(self.jaxpr, self.consts, jax.tree.leaves(args), handle)
        return rebuilt(self.result, outputs)

    @property
    def layer_results(self) -> list[Any]:
        """The shapes of its products' and convolutions' results."""
        return [eqn.outvars[0].aval for eqn in self.jaxpr.eqns if eqn.primitive.name in _PRODUCTS]

    def activation_bytes(self) -> int:
        """A rough size of what its gradient holds: a few arrays for each layer's result."""
        return 5 * nbytes(self.layer_results)

    def forward_bytes(self) -> int:
        """The most that is held at once of what follows from the last argument.

        An operation that keeps its operand's size works in place, unless it is a product.
        """
        last_read = {
            var: n for n, eqn in enumerate(self.jaxpr.eqns) for var in variables_in(eqn.invars)
        }
        held, most = {self.jaxpr.invars[-1]}, 0
        for n, eqn in enumerate(self.jaxpr.eqns):
            if read := held.intersection(variables_in(eqn.invars)):
                before = held | set(eqn.outvars)
                held = {var for var in before if last_read.get(var, n) > n}
                is_alike = any(var.aval.size == eqn.outvars[0].aval.size for var in read)
                in_place = is_alike and eqn.primitive.name not in _PRODUCTS
                most = max(most, nbytes([var.aval for var in (held if in_place else before)]))
        return most

    def stored_bytes(self) -> int:
        """What its products read and write, of what follows from the last argument."""
        following, stored = {self.jaxpr.invars[-1]}, set()
        for eqn in self.jaxpr.eqns:
            if read := following.intersection(variables_in(eqn.invars)):
                following.update(eqn.outvars)
                stored |= {*read, *eqn.outvars} if eqn.primitive.name in _PRODUCTS else set()
        return nbytes([var.aval for var in stored])


def trace(fn: Callable[..., Tree], *args: Tree) -> Program:
    closed, result = jax.make_jaxpr(fn, return_shape=True)(*args)
    return Program(closed.jaxpr, closed.consts, result)


def trace_flat(fn: Callable[..., Tree], *args: Tree, keeps_remat: bool = False) -> Program:
    """Like `trace`, with nested `jit` and `remat` calls spelled out."""
    nested, handle = trace(fn, *args), inside_calls(bind, _PLAIN_CALLS if keeps_remat else _CALLS)
    return trace(lambda *args: nested.run(handle, *args), *args)


def bind(eqn: Any, operands: list[Any]) -> Sequence[Any]:
    """The handler that changes nothing."""
    with eqn.ctx.manager:
        results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return list(results) if eqn.primitive.multiple_results else [results]


def inside_calls(handle: Handler, calls: Container[str] = _CALLS) -> Handler:
    """`handle`, applied within nested calls too."""

    def nested(eqn: Any, operands: list[Any]) -> Sequence[Any]:
        if eqn.primitive.name not in calls:
            return handle(eqn, operands)
        inner = eqn.params["jaxpr"] if "jaxpr" in eqn.params else eqn.params["call_jaxpr"]
        consts = getattr(inner, "consts", ())
        return evaluate(getattr(inner, "jaxpr", inner), consts, operands, nested)

    return nested


def contains(eqn: Any, primitives: Container[Any]) -> bool:
    """Whether a call, loop or branch runs any of `primitives`, at any depth."""
    return eqn.primitive.name in _NESTING and any(
        inner.primitive in primitives or contains(inner, primitives)
        for jaxpr in core.jaxprs_in_params(eqn.params)
        for inner in jaxpr.eqns
    )


def with_inner_handler(eqn: Any, new_handler: Callable[[Any], Handler]) -> Any:
    """A call, loop or branch, with its programs retraced. The handlers must add no constants."""

    def retraced(value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(retraced, value))
        if not isinstance(value, _PROGRAMS):
            return value
        jaxpr, consts = getattr(value, "jaxpr", value), getattr(value, "consts", ())
        closed = jax.make_jaxpr(
            lambda *args: evaluate(jaxpr, consts, list(args), new_handler(jaxpr))
        )(*(var.aval for var in jaxpr.invars))
        return closed if isinstance(value, core.ClosedJaxpr) else closed.jaxpr

    return eqn.replace(params={name: retraced(value) for name, value in eqn.params.items()})


def leading_to(
    results: Sequence[Any], eqns: Sequence[Any], known: Container[Any] = ()
) -> list[Any]:
    """The equations that `results` need, where the variables `known` are given."""
    wanted, needed = set(variables_in(results)), []
    for eqn in reversed(eqns):
        if any(var in wanted and var not in known for var in eqn.outvars):
            wanted.update(variables_in(eqn.invars))
            needed.append(eqn)
    return needed[::-1]


def multiplications(eqns: Sequence[Any]) -> int:
    """In products and convolutions. A loop of unknown length counts once."""

    def of(eqn: Any) -> int:
        if eqn.primitive.name not in _PRODUCTS:
            inner = sum(multiplications(one.eqns) for one in core.jaxprs_in_params(eqn.params))
            return inner * int(eqn.params["length"] if eqn.primitive.name == "scan" else 1)
        axes, weights = eqn.params["dimension_numbers"], eqn.invars[1].aval.shape
        summed = axes[0][1] if eqn.primitive.name == "dot_general" else axes.rhs_spec[1:]
        return int(eqn.outvars[0].aval.size * math.prod(weights[axis] for axis in summed))

    return sum(map(of, eqns))


def variables_in(atoms: Sequence[Any]) -> list[Any]:
    return [atom for atom in atoms if not isinstance(atom, core.Literal)]


def evaluate(jaxpr: Any, consts: Sequence[Any], args: list[Any], handle: Handler) -> list[Any]:
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [atom.val if isinstance(atom, core.Literal) else values[atom] for atom in atoms]

    for eqn in jaxpr.eqns:
        values.update(zip(eqn.outvars, handle(eqn, read(eqn.invars)), strict=True))
    return read(jaxpr.outvars)
