"""Maths on pytrees. A *stack* is a tree whose leaves have a leading client axis.

>>> stack = {"w": jnp.array([[1.0], [3.0]])}
>>> weighted_sum(stack, jnp.array([0.5, 0.5]))["w"].tolist()
[2.0]
"""

import math
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.flatten_util import ravel_pytree
from jax.typing import ArrayLike

Tree: TypeAlias = Any
Variables: TypeAlias = dict[str, Any]
"""A model's Flax collections: `params`, and buffers such as `batch_stats`."""

subtract, zeros_like = optax.tree.sub, optax.tree.zeros_like


def floats(tree: Tree) -> Tree:
    """The part of `tree` that can be averaged, in float32 or wider. Other leaves become None."""

    def widen(leaf: Array) -> Array | None:
        if not jnp.issubdtype(leaf.dtype, jnp.floating):
            return None
        return leaf.astype(jnp.promote_types(leaf.dtype, jnp.float32))

    return jax.tree.map(widen, tree)


def merge(part: Tree, whole: Tree) -> Tree:
    """Undo `floats`: `whole`, with the values that `part` has, in the types of `whole`."""
    if part is None:
        return whole
    if isinstance(whole, dict):
        return {name: merge(part.get(name), branch) for name, branch in whole.items()}
    return jax.tree.map(lambda old, new: old if new is None else new.astype(old.dtype), whole, part)


def select(tree: Tree, keeps: Callable[[str], bool]) -> Tree:
    """With None for the leaves whose names it does not keep."""
    return jax.tree.map_with_path(lambda at, leaf: leaf if keeps(path_name(at)) else None, tree)


def within(tree: Tree, like: Tree) -> Tree:
    """`tree`, in the places where `like` has leaves."""
    if isinstance(like, dict):
        return {name: within(tree[name], branch) for name, branch in like.items()}
    return jax.tree.map(lambda a, b: None if a is None else b, like, tree, is_leaf=_is_none)


def joined(first: Tree, second: Tree) -> Tree:
    """`first`, with `second`'s leaves where it has None or lacks a key."""
    if first is None or second is None:
        return second if first is None else first
    if isinstance(first, dict):
        return {name: joined(first.get(name), second.get(name)) for name in first | second}
    return jax.tree.map(lambda a, b: b if a is None else a, first, second, is_leaf=_is_none)


def _is_none(node: Any) -> bool:
    return node is None


def add(a: Tree, b: Tree, scale: ArrayLike = 1.0) -> Tree:
    """a + scale · b."""
    return optax.tree.add_scale(a, scale, b)


def scale(tree: Tree, factor: ArrayLike) -> Tree:
    return optax.tree.scale(factor, tree)


def dot(a: Tree, b: Tree) -> Array:
    return jnp.asarray(optax.tree.sum(jax.tree.map(jnp.multiply, floats(a), floats(b))))


def root(squares: Array) -> Array:
    """The square root, with a derivative of zero at zero in place of NaN."""
    return jnp.where(squares == 0, 0, jnp.sqrt(jnp.where(squares == 0, 1, squares)))


def norm(tree: Tree) -> Array:
    return root(optax.tree.norm(floats(tree), squared=True))


def distance(a: Tree, b: Tree) -> Array:
    return norm(subtract(floats(a), floats(b)))


def shortening(lengths: Tree, limits: Tree) -> Tree:
    """For each leaf, the factor min(1, limit/length)."""
    return jax.tree.map(
        lambda a, b: jnp.where(a > b, b / jnp.where(a > b, a, 1), 1), lengths, limits
    )


def restrained(tree: Tree, around: Tree, limits: Tree) -> Tree:
    """`tree`, with each leaf within its limit of `around`, and its units as long as they are there.

    A unit is what one index of the last axis holds, in a leaf of two axes or more.

    >>> restrained(jnp.array([[0.0], [9.0]]), jnp.array([[1.0], [0.0]]), 99.0).tolist()
    [[0.0], [1.0]]
    """

    def one(leaf: Array, centre: Array, limit: Array) -> Array:
        moved = centre + (leaf - centre) * shortening(distance(leaf, centre), limit)
        if leaf.ndim < 2:
            return jnp.asarray(moved)
        others = tuple(range(leaf.ndim - 1))
        wanted, found = (root((a**2).sum(others, keepdims=True)) for a in (centre, moved))
        return jnp.asarray(moved * (wanted / jnp.where(found > 0, found, 1)))

    return jax.tree.map(one, tree, around, limits)


def with_random_signs(key: Array, tree: Tree) -> Tree:
    """`tree`, with a sign drawn for each index of a leaf's last axis."""

    def flipped(key: Array, leaf: Array) -> Array:
        shape = (1,) * (leaf.ndim - 1) + leaf.shape[-1:]
        return leaf * jax.random.rademacher(key, shape, leaf.dtype)

    return map_random(flipped, key, tree)


def is_finite(tree: Tree) -> Array:
    """Whether the tree's norm is finite. Weights of 1e30 fail, as any product of them would."""
    return jnp.isfinite(norm(tree))


def where(condition: Array, a: Tree, b: Tree) -> Tree:
    """`a` where `condition` holds, else `b`. A vector condition selects along the leading axis."""
    return jax.tree.map(lambda x, y: jnp.where(along_rows(condition, x), x, y), a, b)


def along_rows(vector: Array, like: Array) -> Array:
    """`vector`, shaped to broadcast along the leading axes of `like`."""
    return jnp.expand_dims(vector, tuple(range(jnp.ndim(vector), like.ndim)))


def length(stack: Tree) -> int:
    return len(jax.tree.leaves(stack)[0])


def row_shapes(stack: Tree) -> Tree:
    """The shapes of one row."""
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), stack)


def take(stack: Tree, index: Array | int | slice) -> Tree:
    return jax.tree.map(lambda leaf: leaf[index], stack)


def put(stack: Tree, index: Array | int, rows: Tree) -> Tree:
    return jax.tree.map(lambda leaf, new: leaf.at[index].set(new), stack, rows)


def repeat(tree: Tree, count: int) -> Tree:
    """A stack of `count` copies."""
    return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (count, *jnp.shape(leaf))), tree)


def as_matrix(stack: Tree) -> Array:
    """[rows, entries]."""
    return jax.vmap(lambda row: ravel_pytree(row)[0])(stack)


def from_vector(vector: Array, like: Tree) -> Tree:
    """One row of `as_matrix`, as a tree."""
    return ravel_pytree(like)[1](vector)


def by_coordinate(fn: Callable[[Array], Array], stack: Tree) -> Tree:
    """One tree from a stack, by a function from [rows, d] to [d] of each leaf."""
    return jax.tree.map(lambda leaf: fn(leaf.reshape(len(leaf), -1)).reshape(leaf.shape[1:]), stack)


def weighted_sum(stack: Tree, weights: Array) -> Tree:
    """Σ_k weights[k] · stack[k]. A row of weight zero counts for nothing, even if it is NaN."""

    def total(leaf: Array) -> Array:
        rows = jnp.where(along_rows(weights != 0, leaf), leaf, 0)
        return jnp.tensordot(weights.astype(leaf.dtype), rows, 1, precision="highest")

    return jax.tree.map(total, stack)


def normalised(weights: Array) -> Array:
    """`weights` scaled to sum to 1, or all zero if they are."""
    total = weights.sum()
    return weights / jnp.where(total > 0, total, 1)


def rebuilt(like: Tree, leaves: Iterable[Any]) -> Tree:
    """A tree shaped as `like`, with `leaves` in place of its own."""
    return jax.tree.unflatten(jax.tree.structure(like), leaves)


def map_random(fn: Callable[..., Array], key: Array, tree: Tree, *rest: Tree) -> Tree:
    """`fn(key, leaf, ...)` over the leaves, with a key for each."""
    return jax.tree.map(fn, optax.tree.split_key_like(key, tree), tree, *rest)


def path_name(path: tuple[Any, ...]) -> str:
    """A leaf's name, such as `Dense_0/kernel`."""
    return jax.tree_util.keystr(path, simple=True, separator="/")


def named_leaves(tree: Tree) -> dict[str, Any]:
    return {path_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def count(tree: Tree) -> int:
    return sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(tree))


def nbytes(tree: Tree) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))
