"""Attention over a cache in pages, which is how text is sampled.

A page holds the keys and values of `PAGE` consecutive tokens of one sequence, and any number of rows may read it.
Attention takes a few pages at a time and stops after the last that a live row has, so no shape depends on a length.

Shapes: S shards of the batch, each with its own pages; N tokens; H key-value heads of size D, R query heads to each.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct

from softrl_jax.models.attention import Array, Reach, Span, take_tokens
from softrl_jax.models.precision import matmul
from softrl_jax.runtime.workarounds import as_bits, from_bits

PAGE = 32
_HIDDEN = -1e30  # The score of a key that is not visible.


class Pool(NamedTuple):
    """Every layer's pages. Tokens that are padding are written to page 0, which no one reads."""

    keys: jax.Array  # [S, H, layers, pages, D, PAGE], as their product reads them. bfloat16 is kept as raw bits.
    values: jax.Array  # [S, H, layers, pages, PAGE, D]
    layer: jax.Array | int = 0  # The next to run.

    def rewound(self) -> Pool:
        return self._replace(layer=jnp.int32(0))

    def written(self, k: jax.Array, v: jax.Array, pages: Array, offsets: Array) -> Pool:
        """With k, v [S, N, H, D] at pages and offsets [S, N]."""

        def write(keys: jax.Array, values: jax.Array, k: jax.Array, v: jax.Array, pages: Array, offsets: Array) -> Any:
            keys = keys.at[self.layer, pages, :, offsets].set(as_bits(k), mode="promise_in_bounds")
            return keys, values.at[self.layer, pages, offsets].set(as_bits(v), mode="promise_in_bounds")

        write_all = jax.vmap(jax.vmap(write, (0, 0, 1, 1, None, None)))
        keys, values = write_all(self.keys, self.values, k, v, pages, offsets)
        return Pool(keys, values, self.layer)

    def read(self, pages: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Keys [S, H, readers, D, count · PAGE] and values [..., count · PAGE, D], of pages [S, readers, count]."""

        def read(stored: jax.Array, pages: jax.Array) -> jax.Array:
            return stored.at[self.layer, pages].get(mode="promise_in_bounds")

        read_all = jax.vmap(jax.vmap(read, (0, None)))
        keys, values = (from_bits(read_all(stored, pages)) for stored in (self.keys, self.values))
        return jax.lax.collapse(keys.swapaxes(3, 4), 4, 6), jax.lax.collapse(values, 3, 5)


class Tables(NamedTuple):
    """[S, readers, entries]: the pages that each reader attends to, in order. An unused entry is all 0."""

    pages: Array
    starts: Array  # The position of a page's first token.
    counts: Array  # Of its tokens. Those still to be written count too, as causality hides them.


class PrefixGroups(NamedTuple):
    """Rows that begin with the same pages, and read those once for all."""

    tables: Tables
    members: Array  # [S, groups, size]: their tokens, among the N. A place with no member holds -1.
    places: Array  # [S, N]: each token's place among groups · size, or -1.


class Tile(NamedTuple):
    """What attention takes at a time."""

    rows: int  # As readers of their own pages.
    groups: int  # Or pages of a prompt, which also read with many queries.
    pages: tuple[int, ...]  # As many iterations as there are of the first count, then of the next, and so on.


class _Sums(NamedTuple):
    """A softmax over some of the keys. Shapes are [..., 1], and [..., D] for the values."""

    highest: jax.Array
    weights: jax.Array  # Σ exp(score - highest)
    values: jax.Array  # Σ exp(score - highest) · value

    def joined(self, other: _Sums) -> _Sums:
        highest = jnp.maximum(self.highest, other.highest)
        own = jnp.exp(self.highest - highest)
        theirs = jnp.exp(other.highest - highest)
        return _Sums(highest, own * self.weights + theirs * other.weights, own * self.values + theirs * other.values)


@struct.dataclass
class Paged:
    """New tokens [S, N], which are written to the pool and then attend to it. It is not differentiable."""

    tokens: Span
    pages: Array  # [S, N]: where each is written.
    offsets: Array
    own: Tables  # A reader is N / readers consecutive tokens: one while decoding, and a page's worth of a prompt.
    groups: PrefixGroups | None
    tile: Tile = struct.field(pytree_node=False)

    def flat(self) -> Span:
        return self.tokens

    def branch_part(self, x: jax.Array) -> jax.Array:
        return x

    def attend(
        self, q: jax.Array, k: jax.Array, v: jax.Array, pool: Pool, window: Reach, with_trunk: bool
    ) -> tuple[jax.Array, Pool]:
        """q [S, N, H, R, D] and k, v [S, N, H, D] -> [S, N, H, R, D]."""
        pool = pool.written(k, v, self.pages, self.offsets)
        positions = jnp.where(self.tokens.segments > 0, self.tokens.positions, -1)
        by_reader = *self.own.pages.shape[:2], -1
        sums = _read(
            q.reshape(*by_reader, *q.shape[2:]), positions.reshape(by_reader), self.own, pool, window, self.tile
        )
        if self.groups is not None:
            tables, members, places = self.groups
            present = jnp.maximum(members, 0)
            positions = jnp.where(members >= 0, take_tokens(positions, present), -1)
            shared = _read(take_tokens(q, present), positions, tables, pool, window, self.tile)
            shared = _Sums(*(take_tokens(x, jnp.maximum(places, 0)) for x in shared))
            in_group = (places >= 0)[..., None, None, None]
            sums = sums.joined(shared._replace(highest=jnp.where(in_group, shared.highest, _HIDDEN)))
        return sums.values / jnp.where(sums.weights > 0, sums.weights, 1), pool._replace(layer=pool.layer + 1)


def _read(q: jax.Array, positions: jax.Array, tables: Tables, pool: Pool, window: Reach, tile: Tile) -> _Sums:
    """Sums [S, readers · size, H, R, ...] for q [S, readers, size, H, R, D] at positions [S, readers, size]."""
    shards, readers, size = positions.shape
    at_once = math.gcd(tile.rows if size == 1 else tile.groups, readers)

    def in_tiles(x: Array) -> Array:
        return x.reshape(shards, -1, at_once, *x.shape[2:]).swapaxes(0, 1)

    inputs = jax.tree.map(in_tiles, (q, positions, tables))
    sums = jax.lax.map(lambda some: _read_some(some[0], some[1], some[2], pool, window, tile.pages), inputs)
    return _Sums(*(jax.lax.collapse(x.swapaxes(0, 1), 1, 4) for x in sums))


def _read_some(
    q: jax.Array, positions: jax.Array, tables: Tables, pool: Pool, window: Reach, page_counts: Sequence[int]
) -> _Sums:
    """As `_read`, for a tile's readers, with sums [S, readers, size, H, R, ...]."""
    dtype = q.dtype.name
    q = jnp.moveaxis(q, 3, 1)  # [S, H, readers, size, R, D]

    def add_pages(first: jax.Array | int, count: int, iteration: jax.Array, sums: _Sums) -> _Sums:
        pages, starts, counts = (jax.lax.dynamic_slice_in_dim(x, first + iteration * count, count, 2) for x in tables)
        offsets = jnp.arange(PAGE)
        key_positions = jnp.where(offsets < counts[..., None], starts[..., None] + offsets, 2**30)
        distance = positions[..., None] - jax.lax.collapse(key_positions, 2)[:, :, None]
        visible = distance >= 0 if window is None else (distance >= 0) & (distance < window)
        k, v = pool.read(pages)
        scores = jnp.where(visible[:, None, :, :, None], matmul(q, k, dtype), _HIDDEN)
        highest = jnp.maximum(sums.highest, scores.max(-1, keepdims=True))
        weights = jnp.exp(scores - highest)
        earlier = jnp.exp(sums.highest - highest)
        total = earlier * sums.weights + weights.sum(-1, keepdims=True)
        return _Sums(highest, total, earlier * sums.values + matmul(weights, v, dtype))

    needed = ((tables.counts > 0) & (tables.starts <= positions.max(-1, keepdims=True))).sum(-1).max()
    zeros = jnp.zeros((*q.shape[:-1], 1))
    # Starting above `_HIDDEN` gives hidden keys no weight, even for a query that sees nothing.
    sums = _Sums(zeros + _HIDDEN / 2, zeros, jnp.zeros(q.shape))
    done = jnp.int32(0)
    for count in page_counts:
        # Only the last count may read past the end.
        times = -((done - needed) // count) if count == page_counts[-1] else (needed - done) // count
        sums = jax.lax.fori_loop(0, times, functools.partial(add_pages, done, count), sums)
        done += times * count
    return _Sums(*(jnp.moveaxis(x, 1, 3) for x in sums))
