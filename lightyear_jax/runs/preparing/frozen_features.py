"""What a frozen body makes of a run's samples, computed once and kept in memory."""

import functools
import hashlib
from collections.abc import Iterable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh

from lightyear_jax.compute.mapping import AXIS, ClientAxis
from lightyear_jax.compute.rows import map_rows
from lightyear_jax.compute.samples import Listing, Samples, Split
from lightyear_jax.core import trees
from lightyear_jax.core.trees import Variables
from lightyear_jax.data.client_arrays import ClientArrays, place
from lightyear_jax.data.dataset import Dataset, Rows, Subset
from lightyear_jax.host import plugins
from lightyear_jax.methods import Facts, Federation, Needs
from lightyear_jax.models import frozen_body
from lightyear_jax.models.frozen_body import AfterBody
from lightyear_jax.runs.placing import devices

_MOST_OF_MEMORY = 1 / 8  # for each body, whose features the host holds too
_BODIES_KEPT = 2
_CHUNKS_A_CALL = 16  # on a CPU, each call pays the system for fresh pages
_found: WeakKeyDictionary[Dataset, dict[Any, dict[bytes, Rows]]] = WeakKeyDictionary()
"""For as long as a dataset lives, as through a sweep: each body's features of each image."""


class Heads(NamedTuple):
    """The model after its body, for the training splits and for all other samples."""

    training: AfterBody | None = None
    others: AfterBody | None = None

    @classmethod
    def of(cls, facts: Facts, needs: Needs, samples: int) -> "Heads":
        """Those whose features save work, and fit, in a source of so many `samples`."""
        if facts.differentiable:  # a gradient may be wanted in the pixels
            return cls()
        train = facts.trainer.options
        batch = train.batch_size if needs.trains and not train.augment else None
        with plugins.blame_user_code():
            others, training = frozen_body.cut(facts.model, batch)
        rows = min(samples, facts.clients * sum(facts.capacities))

        def kept(head: AfterBody | None) -> AfterBody | None:
            fits = head and 4 * rows * head.width <= _MOST_OF_MEMORY * facts.budget
            return head if head and fits and head.is_worth_keeping else None

        return cls(kept(training if needs.trains else others), kept(others))

    @property
    def widths(self) -> tuple[int, int]:
        training, others = (head.width if head else 0 for head in self)
        return training, others


def attached(
    federation: Federation,
    heads: Heads,
    arrays: ClientArrays,
    shared_validation: Rows | None,
    weights: Variables | None,
) -> Federation:
    """With features beside the samples, for each body whose leaves are all among `weights`."""
    known, dataset = trees.named_leaves(weights).keys(), arrays.dataset
    bodies = {h: Body(h, weights, arrays) for h in dict.fromkeys(heads) if h and h.needed <= known}
    bodies = {head: body for head, body in bodies.items() if body.takes_samples_apart()}
    training, others = map(bodies.get, heads)  # type: ignore[arg-type]
    changes: dict[str, Split] = {}
    for subset, body in zip(Subset, (training, others, others), strict=True):
        if body:
            name = subset.name.lower()
            changes[name] = body.beside_split(getattr(federation, name), subset)
    if others and federation.global_test:
        found = others.of(dataset.x, dataset.global_test)
        changes["global_test"] = others.beside(federation.global_test, found)
    if others and federation.shared_validation and shared_validation is not None:
        found = others.of(shared_validation, range(len(shared_validation)))
        changes["shared_validation"] = others.beside(federation.shared_validation, found)
    return federation.replace(**changes)


class Body:
    """A body with its weights, on this process's devices."""

    def __init__(self, head: AfterBody, weights: Variables | None, arrays: ClientArrays) -> None:
        self._head, self._arrays = head, arrays
        self._axis = ClientAxis(Mesh(np.array(arrays.axis.mesh.local_devices), (AXIS,)))
        self._chunk = arrays.images if arrays.axis.lockstep else head.chunk
        needed = trees.select(weights, head.needed.__contains__)
        self._constants = jax.tree.map(np.asarray, (needed, arrays.statistics))
        key = (head, _digest(*jax.tree.leaves(self._constants)))
        bodies = _found.setdefault(arrays.dataset, {})
        self._found = bodies[key] = bodies.pop(key, {})
        for old in list(bodies)[:-_BODIES_KEPT]:
            del bodies[old]

    def of(self, x: Rows, rows: Iterable[int]) -> Rows:
        """[rows, width]."""
        digests = [(_digest(x[row]), row) for row in rows]
        missing = {digest: row for digest, row in digests if digest not in self._found}
        self._found.update(zip(missing, self._computed(x, list(missing.values())), strict=True))
        found = [self._found[digest] for digest, _ in digests]
        return np.array(found, np.float32).reshape(len(found), self._head.width)

    def takes_samples_apart(self) -> bool:
        """Whether a sample's features are the same in any batch. A batch's mean would not be."""
        if is_new := not self._found:
            x = self._arrays.dataset.x
            rows = np.linspace(0, len(x) - 1, self._chunk).astype(int).tolist()
            rows += [rows[-1]] * self._chunk
            found = np.array(list(self._computed(x, rows)))[self._chunk - 1 :]
        differs = is_new and not np.abs(found - found[0]).max() <= 1e-4 * np.abs(found).max()
        return not devices.largest(differs)

    def beside(self, samples: Samples, features: Rows) -> Samples:
        placed = place(features, self._arrays.axis.replicated)
        return samples.replace(features=placed, head_model=self._head)

    def beside_split(self, split: Split, subset: Subset) -> Split:
        arrays, hands = self._arrays, self._arrays.assignment.splits[subset]
        own = (hands[client] for client in np.flatnonzero(arrays.local))
        rows = np.unique(np.concatenate([np.zeros(0, int), *own]))
        found = self.of(arrays.dataset.x, rows)
        if isinstance(split, Listing):
            assert split.pool is not None
            everyone = np.zeros((split.pool.capacity, self._head.width), np.float32)
            everyone[rows] = found
            return split.replace(pool=self.beside(split.pool, everyone))
        features = arrays.stacked(
            lambda client: found[np.searchsorted(rows, hands[client])],
            (split.capacity, self._head.width),
            np.float32,
        )
        return split.replace(features=features, head_model=self._head)

    def _computed(self, x: Rows, rows: list[int]) -> Iterable[Rows]:
        count = int(self._axis.mesh.size)
        capacity = self._chunk * (1 if self._arrays.axis.lockstep else _CHUNKS_A_CALL)
        for start in range(0, len(rows), count * capacity):
            taken = rows[start : start + count * capacity]
            pixels = place(x[np.resize(taken, (capacity, count)).T], self._axis.sharded)
            size = np.int32(-(-len(taken) // count))
            with plugins.blame_user_code():
                found = _features(self._head, self._axis, self._chunk, pixels, size, self._placed)
            yield from np.asarray(found).swapaxes(0, 1).reshape(count * capacity, -1)[: len(taken)]

    @functools.cached_property
    def _placed(self) -> Any:
        return jax.tree.map(lambda array: place(array, self._axis.replicated), self._constants)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _features(
    head: AfterBody, axis: ClientAxis, chunk: int, pixels: Array, size: Any, constants: Any
) -> Array:
    """Of the first `size` of each device's `pixels`."""

    def on_device(x: Array, size: Array, weights: Variables, scales: tuple[Array, Array]) -> Any:
        standardised = Samples(x, x, size, *scales).standardised
        return map_rows(lambda batch: head.body(weights, standardised(batch)), x, size, chunk)

    return axis.map(on_device, pixels, shared=(size, *constants))  # type: ignore[no-any-return]


def _digest(*arrays: Rows) -> bytes:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(np.ascontiguousarray(array).view(np.uint8).data)
    return digest.digest()
