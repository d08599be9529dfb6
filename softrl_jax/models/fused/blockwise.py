"""Attention a tile at a time, in ordinary JAX: for any platform and dtype, and any order of derivative.

One pass finds each query's highest score. A second sums exp(score - highest), alone and times the values. Their ratio
does not depend on what was subtracted, so only the second pass is differentiated, and a sum stores nothing for a tile.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from softrl_jax.models.attention import Tree
from softrl_jax.models.fused.tokens import TRUNK, Tokens, from_blocks, in_blocks
from softrl_jax.models.precision import matmul

BLOCK = 512
_HIDDEN = -1e30  # The score of a key that is not visible.


class Queries(NamedTuple):
    """A block of S queries, or all blocks along a first axis."""

    q: jax.Array  # [B, H, R, S, D]
    tokens: Tokens
    needed: jax.Array  # [key blocks]: False where none of these queries sees any of a block's keys.


class Keys(NamedTuple):
    k: jax.Array  # [B, H, S, D]
    v: jax.Array
    tokens: Tokens


class Sums(NamedTuple):
    values: jax.Array  # [B, H, R, S, D]
    weights: jax.Array  # [B, H, R, S, 1]


def attend(tree: Tree, q: jax.Array, k: jax.Array, v: jax.Array, window: int | None, block: int = BLOCK) -> jax.Array:
    """q [B, M, H, R, D], the last M of the tree's N tokens, and k, v [B, N, H, D] -> [B, M, H, R, D]."""
    count = q.shape[1]
    tokens = Tokens.of(tree)
    query_tokens = Tokens(*(in_blocks(x[:, -count:], min(block, count)) for x in tokens))
    key_tokens = Tokens(*(in_blocks(x, min(block, k.shape[1])) for x in tokens))

    def heads_first(x: jax.Array) -> jax.Array:
        # In float32, so that the tiles' gradients are summed in float32.
        return jnp.moveaxis(in_blocks(x, min(block, x.shape[1])), 2, -2).astype(jnp.float32)

    queries = Queries(heads_first(q), query_tokens, needed_tiles(query_tokens, key_tokens, window))
    keys = Keys(heads_first(k), heads_first(v), key_tokens)
    out = jax.lax.map(lambda some: _attend_block(some, keys, window, q.dtype.name), queries)
    return from_blocks(jnp.moveaxis(out, -2, 2), count)


def _attend_block(queries: Queries, all_keys: Keys, window: int | None, dtype: str) -> jax.Array:
    """[B, H, R, S, D]."""

    def scores(q: jax.Array, keys: Keys) -> jax.Array:
        visible = queries.tokens.see(keys.tokens, window)[:, None, None]
        return jnp.where(visible, matmul(q, keys.k, dtype, transposed=True), _HIDDEN)

    def raise_highest(highest: jax.Array, keys: Keys) -> jax.Array:
        return jnp.maximum(highest, scores(jax.lax.stop_gradient(queries.q), keys).max(-1, keepdims=True))

    zeros = jnp.zeros_like(queries.q[..., :1])
    # Starting above `_HIDDEN` gives hidden keys no weight, even for a query that sees nothing.
    highest = _fold(raise_highest, zeros + _HIDDEN / 2, jax.lax.stop_gradient(all_keys), queries.needed)

    def add(sums: Sums, keys: Keys) -> Sums:
        weights = jnp.exp(scores(queries.q, keys) - highest)
        return Sums(sums.values + matmul(weights, keys.v, dtype), sums.weights + weights.sum(-1, keepdims=True))

    sums = _fold(add, Sums(jnp.zeros_like(queries.q), zeros), all_keys, queries.needed)
    return (sums.values / jnp.where(sums.weights > 0, sums.weights, 1)).astype(dtype)


def _fold[Total](update: Callable[[Total, Keys], Total], start: Total, all_keys: Keys, needed: jax.Array) -> Total:
    """Applies `update` for each needed block of keys. The backward pass computes each tile again."""

    def step(total: Total, block: tuple[Keys, jax.Array]) -> tuple[Total, None]:
        keys, is_needed = block
        return jax.lax.cond(is_needed, update, lambda total, _: total, total, keys), None

    return jax.lax.scan(jax.checkpoint(step, prevent_cse=False), start, (all_keys, needed))[0]


def needed_tiles(queries: Tokens, keys: Tokens, window: int | None) -> jax.Array:
    """Blocks of tokens [blocks, B, S] -> [query blocks, key blocks], from the ranges that their real tokens span."""
    least_query, most_query = (Tokens(*(x[:, None] for x in bound)) for bound in _bounds(queries))
    least_key, most_key = _bounds(keys)
    share_a_branch = (least_key.segments <= most_query.segments) & (least_query.segments <= most_key.segments)
    needed = (share_a_branch | (least_key.segments == TRUNK)) & (least_key.positions <= most_query.positions)
    if window is not None:
        needed &= least_query.positions - most_key.positions < window
    return needed.any(-1)


def _bounds(tokens: Tokens) -> tuple[Tokens, Tokens]:
    """The least and the most of each block's real tokens [blocks, B]. A block of padding has an empty range."""
    real = tokens.segments > 0
    least = Tokens(*(x.min(-1, where=real, initial=2**30) for x in tokens))
    most = Tokens(*(x.max(-1, where=real, initial=-1) for x in tokens))
    return least, most
