"""The samples that attackers have among them, which are all that they know of anyone's data."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from lightyear_jax.compute.samples import Listing, Samples, Split
from lightyear_jax.core import keys, trees
from lightyear_jax.methods.rounds.federation import Federation


def disguised(federation: Federation, key: Array) -> Federation:
    """The federation as attackers can imagine it: with their own samples in every split."""

    def filled(name: str, split: Split | None, source: Split) -> Split | None:
        if not (isinstance(split, Samples) and split.capacity):  # a rule never reads a listing
            return split
        shape = split.x.shape[: split.size.ndim + 1]
        drawn = _drawn(federation, source, keys.derive(key, name), shape)
        return split.replace(**(drawn | {"x": drawn["x"].astype(split.x.dtype)}))

    train, validation = federation.train, federation.validation
    return federation.replace(
        train=filled("train", train, train),
        validation=filled("validation", validation, validation),
        shared_validation=filled("shared_validation", federation.shared_validation, train),
    )


def pooled(federation: Federation, key: Array, count: int, held_out: bool = False) -> Samples:
    """A `Draw`. Where the attackers have no validation samples, none is held out."""
    train, validation = federation.train, federation.validation
    like = train.pool if isinstance(train, Listing) else trees.take(train, 0)
    assert like is not None
    drawn = _drawn(federation, train, key, (count,))
    if held_out and (validation.rows if isinstance(validation, Listing) else validation.y).shape[1]:
        apart, exist = (
            _drawn(federation, validation, key, (count,)),
            validation.size * federation.attackers,
        )
        drawn |= {
            name: trees.where(exist.any(), apart[name], drawn[name]) for name in like.columns()
        }
    return like.replace(**drawn, size=jnp.array(count), class_weights=None, profile=None)


def _drawn(
    federation: Federation, split: Split, key: Array, shape: tuple[int, ...]
) -> dict[str, Any]:
    """The fields of samples that are each drawn from all the attackers' samples in `split`."""
    ends = jnp.cumsum(jnp.where(federation.attackers, split.size, 0))
    places = jax.random.randint(key, shape, 0, ends[-1])
    owners = jnp.searchsorted(ends, places, side="right", method="scan_unrolled")
    rows = ends[owners] - 1 - places
    source = split if isinstance(split, Samples) else split.pool
    assert source is not None
    at = (owners, rows) if isinstance(split, Samples) else split.rows[owners, rows]
    return source.columns(at) | {"head_model": source.head_model}
