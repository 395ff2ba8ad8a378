"""Reading a round's traced program, and its compiled memory."""

import math

import jax
from jax.extend import core

KEY = jax.random.key(0)


def traced(method, federation):
    state = jax.eval_shape(method.init, KEY, federation)
    return jax.make_jaxpr(method.step)(KEY, state, federation).jaxpr


def equations(jaxpr, trips=1):
    """Each equation, and how often the fixed loops around it run it."""
    for eqn in jaxpr.eqns:
        yield eqn, trips
        for inner in core.jaxprs_in_params(eqn.params):
            yield from equations(inner, trips * eqn.params.get("length", 1))


def named(jaxpr, primitive):
    return [(eqn, trips) for eqn, trips in equations(jaxpr) if eqn.primitive.name == primitive]


def multiplications(jaxpr):
    """In matrix products, with every branch counted."""

    def of(eqn):
        (contracted, _), _ = eqn.params["dimension_numbers"]
        return eqn.outvars[0].aval.size * math.prod(eqn.invars[0].aval.shape[n] for n in contracted)

    return sum(trips * of(eqn) for eqn, trips in named(jaxpr, "dot_general"))


def held_bytes(compiled):
    """What a compiled program holds on one device."""
    sizes = compiled.memory_analysis()
    fresh_outputs = sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return sizes.argument_size_in_bytes + sizes.temp_size_in_bytes + fresh_outputs
