"""Trunk-and-branch attention: a prefix is computed once, and many continuations attend to it.

Shapes: B trunks of P tokens, each with G branch rows of T tokens; H key-value heads of size D, R query heads to each.
The decoder sees one flat sequence for each trunk. A layout, such as a `Tree`, says who attends to whom.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from softrl_jax.models.layers import kept
from softrl_jax.models.precision import matmul
from softrl_jax.runtime import workarounds

PAD = -1  # Padding is not a token id, so no tokenizer's pad or EOS id can be mistaken for it.

Array = jax.Array | np.ndarray  # Batches are built on the host, then placed on the devices.
Reach = jax.Array | int | None  # The positions that a query sees, its own included. None: all of them.


class Span(NamedTuple):
    """Tokens [..., T]. A token attends to earlier ones of its own segment. Segment 0 is padding."""

    ids: Array
    positions: Array
    segments: Array

    def as_one_row(self) -> Span:
        """[B, T] -> [B, 1, T]."""
        return Span(*(x[:, None] for x in self))


class Cache(NamedTuple):
    """One layer's keys and values."""

    trunk_keys: jax.Array  # [B, H, P, D]
    trunk_values: jax.Array
    branch_keys: jax.Array  # [B, H, G, T, D]
    branch_values: jax.Array

    def with_empty_branches(self, rows: int, tokens: int) -> Cache:
        *leading, _, channels = self.trunk_keys.shape
        empty = jnp.zeros((*leading, rows, tokens, channels), self.trunk_keys.dtype)
        return self._replace(branch_keys=empty, branch_values=empty)


class Tree(NamedTuple):
    """A whole pass over trunks [B, P] and branches [B, G, T]. A row may hold several branches, as segments.

    A trunk is one segment. A segment's tokens are adjacent, and a branch's positions carry on from its trunk's.
    """

    trunk: Span
    branches: Span

    @classmethod
    def from_ids(cls, trunk: Array, branches: Array) -> Tree:
        """One branch a row, from ids padded with PAD on either side."""

        def span(ids: Array, start: Array | int) -> Span:
            real = (ids != PAD).astype(jnp.int32)
            return Span(ids, start + jnp.cumsum(real, -1) - real, real)

        trunk_lengths = (trunk != PAD).sum(-1)
        return cls(span(trunk, 0), span(branches, trunk_lengths[:, None, None]))

    def flat(self) -> Span:
        """[B, P + G·T]."""

        def joined(trunk: Array, branches: Array) -> jax.Array:
            return jnp.concatenate([trunk, branches.reshape(len(branches), -1)], 1)

        return Span(*map(joined, self.trunk, self.branches, strict=True))

    def branch_part(self, x: jax.Array) -> jax.Array:
        """[B, P + G·T, ...] -> [B, G·T, ...]."""
        return x[:, self.trunk.ids.shape[1] :]

    def cache(self, k: jax.Array, v: jax.Array) -> Cache:
        """From k, v [B, P + G·T, H, D]."""
        trunk = (x[:, : self.trunk.ids.shape[1]].swapaxes(1, 2) for x in (k, v))
        branches = (_heads_first(self.branch_part(x), self.branches.ids.shape[1]) for x in (k, v))
        return Cache(*trunk, *branches)

    def attend(
        self, q: jax.Array, k: jax.Array, v: jax.Array, cache: Cache | None, window: Reach, with_trunk: bool
    ) -> tuple[jax.Array, Cache]:
        """q [B, N, H, R, D] and k, v [B, N, H, D] -> [B, N, H, R, D], with N = P + G·T; G·T alone without the trunk."""
        length = self.trunk.ids.shape[1]
        rows = self.branches.ids.shape[1]
        trunk_q, trunk_k, trunk_v = (_heads_first(x[:, :length], 1) for x in (q, k, v))
        branch_q, branch_k, branch_v = (_heads_first(x[:, length:], rows) for x in (q, k, v))
        stored = Cache(trunk_k[:, :, 0], trunk_v[:, :, 0], branch_k, branch_v)
        out = _attend_branches(branch_q, stored, self.branches, self.trunk, self.branches, window)
        if with_trunk:
            trunk = self.trunk.as_one_row()
            trunk_out = _weighted([_row_scores(trunk_q, trunk_k, _visible(trunk, trunk, window))], [trunk_v])
            out = jnp.concatenate([_tokens_first(trunk_out), out], 1)
        return out, stored


class Forks(NamedTuple):
    """A tree's branches alone. The keys and values of its trunks are given, as the caches."""

    trunk: Span
    branches: Span

    def flat(self) -> Span:
        return Span(*(x.reshape(len(x), -1) for x in self.branches))

    def branch_part(self, x: jax.Array) -> jax.Array:
        return x

    def attend(
        self, q: jax.Array, k: jax.Array, v: jax.Array, cache: Cache, window: Reach, with_trunk: bool
    ) -> tuple[jax.Array, Cache]:
        """As `Tree.attend`, with N = G·T."""
        q, k, v = (_heads_first(x, self.branches.ids.shape[1]) for x in (q, k, v))
        cache = cache._replace(branch_keys=k, branch_values=v)
        return _attend_branches(q, cache, self.branches, self.trunk, self.branches, window), cache


class Step(NamedTuple):
    """One new token [B, G, 1] a row. `branches` describes the cache, with the new token already in `slot`."""

    token: Span
    trunk: Span
    branches: Span
    slot: jax.Array

    def flat(self) -> Span:
        return Span(*(x[..., 0] for x in self.token))

    def branch_part(self, x: jax.Array) -> jax.Array:
        return x

    def attend(
        self, q: jax.Array, k: jax.Array, v: jax.Array, cache: Cache | None, window: Reach, with_trunk: bool
    ) -> tuple[jax.Array, Cache]:
        """As `Tree.attend`, with N = G."""
        assert cache is not None, "a step continues from a cache"
        q, k, v = (_heads_first(x, q.shape[1]) for x in (q, k, v))
        cache = cache._replace(
            branch_keys=workarounds.write_slot(cache.branch_keys, k[:, :, :, 0], self.slot),
            branch_values=workarounds.write_slot(cache.branch_values, v[:, :, :, 0], self.slot),
        )
        return _attend_branches(q, cache, self.token, self.trunk, self.branches, window), cache


class Packed(NamedTuple):
    """A `Tree` without its padding: only attention sees the tree, and everything else sees N real tokens.

    A trunk that the tree holds several times is there once. Each of S shards of the batch has B of the tree's trunks.
    """

    first: Span  # [S, M]: all the branches' tokens, and as many of the trunks' as fill it.
    rest: Span  # [S, N - M]
    tree: Tree  # Of S·B trunks.
    tokens_at: Array  # [S·B, P + G·T]: which of its shard's N tokens is at each of the tree's places.
    places: Array  # [S, N]: a place of each token, among its shard's B·(P + G·T).

    def flat(self) -> Span:
        return Span(*(jnp.concatenate(parts, 1) for parts in zip(self.first, self.rest, strict=True)))

    def branch_part(self, x: jax.Array) -> jax.Array:
        return x[:, : self.first.ids.shape[1]]

    def in_tree(self, x: jax.Array) -> jax.Array:
        """[S, N, ...] -> [S·B, P + G·T, ...]."""
        # In float32, so that the gradients of a repeated trunk are summed in float32.
        spread = take_tokens(x.astype(jnp.float32), self.tokens_at.reshape(len(x), -1)).astype(x.dtype)
        return spread.reshape(*self.tokens_at.shape, *x.shape[2:])

    def from_tree(self, x: jax.Array, with_trunk: bool) -> jax.Array:
        """[S·B, P + G·T, ...] -> [S, N, ...], or without the trunk [S·B, G·T, ...] -> [S, M, ...]."""
        places = self.places
        if not with_trunk:
            trunk, place = jnp.divmod(self.branch_part(jnp.asarray(places)), self.tokens_at.shape[1])
            places = trunk * x.shape[1] + jnp.maximum(place - self.tree.trunk.ids.shape[1], 0)
        return take_tokens(x.reshape(len(places), -1, *x.shape[2:]), places)


def take_tokens(x: jax.Array, indices: Array) -> jax.Array:
    """x [S, N, ...] at each shard's own indices [S, ...]."""
    return jax.vmap(lambda tokens, wanted: tokens.at[wanted].get(mode="promise_in_bounds"))(x, indices)


def _attend_branches(
    q: jax.Array, cache: Cache, queries: Span, trunk: Span, branches: Span, window: Reach
) -> jax.Array:
    """q [B, H, G, R, T, D] -> [B, G·T, H, R, D], by one softmax over trunk and branch, so gradients are exact."""
    dtype = q.dtype.name
    sees_trunk = _visible(queries, trunk.as_one_row(), window, shared=True)
    trunk_scores = _masked(matmul(q, cache.trunk_keys, dtype, transposed=True), sees_trunk)
    branch_scores = _row_scores(q, cache.branch_keys, _visible(queries, branches, window))
    return _tokens_first(_weighted([trunk_scores, branch_scores], [cache.trunk_values, cache.branch_values]))


def _weighted(scores: list[jax.Array], values: list[jax.Array]) -> jax.Array:
    """softmax(scores) @ values, for keys that come in parts. Dividing last spares passes over the scores."""
    highest = functools.reduce(jnp.maximum, (part.max(-1, keepdims=True) for part in jax.lax.stop_gradient(scores)))
    highest = kept(highest)
    weights = [jnp.exp(part - highest) for part in scores]
    total = kept(functools.reduce(jnp.add, (part.sum(-1, keepdims=True) for part in weights)))
    products = (matmul(part, own, own.dtype.name) for part, own in zip(weights, values, strict=True))
    return kept(functools.reduce(jnp.add, products)) / total


def _visible(queries: Span, keys: Span, window: Reach, shared: bool = False) -> jax.Array:
    """[B, G, queries, keys]. Shared keys are visible from every segment."""
    distance = queries.positions[..., :, None] - keys.positions[..., None, :]
    visible = (distance >= 0) & (keys.segments[..., None, :] > 0)
    if not shared:
        visible &= queries.segments[..., :, None] == keys.segments[..., None, :]
    if window is not None:
        visible &= distance < window
    return jnp.asarray(visible)


def _row_scores(q: jax.Array, k: jax.Array, visible: jax.Array) -> jax.Array:
    return _masked(matmul(q, k, q.dtype.name, transposed=True), visible)


def _masked(scores: jax.Array, visible: jax.Array) -> jax.Array:
    # Finite, so that a padding query, which sees nothing, gives no NaN.
    return jnp.where(visible[:, None, :, None], scores, -1e30)


def _heads_first(x: jax.Array, rows: int) -> jax.Array:
    """[B, G·T, H, (R,) D] -> [B, H, G, (R,) T, D]."""
    x = x.reshape(len(x), rows, -1, *x.shape[2:])
    return jnp.moveaxis(jnp.moveaxis(x, 3, 1), 3, -2)


def _tokens_first(x: jax.Array) -> jax.Array:
    """[B, H, G, R, T, D] -> [B, G·T, H, R, D]."""
    x = x.transpose(0, 2, 4, 1, 3, 5)
    return x.reshape(len(x), -1, *x.shape[3:])
