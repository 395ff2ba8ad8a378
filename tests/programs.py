"""Reading a round's traced program, and its compiled memory."""

import math

import jax
from jax.extend import core

from lightyear_jax.methods.rounds.method import layout
from lightyear_jax.runs.placing.compiled import Programs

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


def working_bytes(compiled):
    """What a program holds on one device, beside its arguments."""
    sizes = compiled.memory_analysis()
    return sizes.temp_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes


def placed_state(method, federation):
    """The state's shapes, with the shardings that a run gives them."""

    def placed(sharding, part):
        return jax.tree.map(
            lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding), part
        )

    return jax.tree.map(
        placed, layout(federation.axis), jax.eval_shape(method.init, KEY, federation)
    )


def held_bytes(experiment):
    """What one device holds during a round, by the compiler's analysis."""
    programs = Programs(experiment.method, experiment.federation(), 0)
    state = placed_state(experiment.method, programs.federation)
    resting = sum(
        math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize
        for leaf in jax.tree.leaves((state, programs.federation))
    )
    return resting + working_bytes(programs.compiled_step(state))
