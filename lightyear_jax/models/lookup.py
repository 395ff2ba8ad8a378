"""Whether a model takes integer tokens."""

from typing import Any

import jax.numpy as jnp
from jax import lax

from lightyear_jax.compute import jaxprs
from lightyear_jax.models.adapter import Model


def looks_up_its_input(model: Model) -> bool:
    """Whether its integer input, before it becomes a float, indexes a table or is made one-hot."""
    program = jaxprs.trace_flat(
        lambda x, variables: model.forward(variables, x, None)[0], model.example, model.shapes
    )
    tokens = {id(program.jaxpr.invars[0])}
    for eqn in program.jaxpr.eqns:
        reads = [id(var) in tokens for var in eqn.invars]
        if eqn.primitive in (lax.gather_p, lax.dynamic_slice_p) and any(reads[1:]):
            return True
        if any(reads):
            if eqn.primitive in (lax.eq_p, lax.scan_p):
                return True
            tokens.update(id(var) for var in eqn.outvars if _is_integer(var))
    return False


def _is_integer(var: Any) -> bool:
    return bool(jnp.issubdtype(var.aval.dtype, jnp.integer))
