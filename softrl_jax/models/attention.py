"""Trunk-and-branch attention: a prefix is computed once, and many continuations attend to it.

Shapes: B trunks of P tokens, each with G branch rows of T tokens; H key-value heads of size D, R query heads to each.
The decoder sees one flat sequence for each trunk. A layout, `Tree` or `Step`, says who attends to whom.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from softrl_jax.models.precision import matmul

PAD = -1  # Padding is not a token id, so no tokenizer's pad or EOS id can be mistaken for it.


class Span(NamedTuple):
    """Tokens [..., T]. A token attends to earlier ones of its own segment. Segment 0 is padding."""

    ids: Any
    positions: Any
    segments: Any


class Cache(NamedTuple):
    """One layer's keys and values."""

    trunk_keys: jax.Array  # [B, H, P, D]
    trunk_values: jax.Array
    branch_keys: jax.Array  # [B, H, G, T, D]
    branch_values: jax.Array


class Tree(NamedTuple):
    """A whole pass over trunks [B, P] and branches [B, G, T]. A row may hold several branches, as segments."""

    trunk: Span
    branches: Span

    @classmethod
    def from_ids(cls, trunk: Any, branches: Any) -> "Tree":
        """One branch a row, from ids padded with PAD on either side."""

        def span(ids: jax.Array, start: Any) -> Span:
            real = (ids != PAD).astype(jnp.int32)
            return Span(ids, start + jnp.cumsum(real, -1) - real, real)

        return cls(span(trunk, 0), span(branches, (trunk != PAD).sum(-1)[:, None, None]))

    def flat(self) -> Span:
        """[B, P + G·T]."""
        return Span(*(jnp.concatenate([t, b.reshape(len(b), -1)], 1) for t, b in zip(*self, strict=True)))

    def branch_part(self, x: jax.Array) -> jax.Array:
        """[B, P + G·T, ...] -> [B, G·T, ...]."""
        return x[:, self.trunk.ids.shape[1] :]

    def attend(
        self, q: jax.Array, k: jax.Array, v: jax.Array, cache: None, window: int | None, with_trunk: bool
    ) -> tuple[jax.Array, Cache]:
        """q [B, N, H, R, D] and k, v [B, N, H, D] -> [B, N, H, R, D], with N = P + G·T; G·T alone without the trunk."""
        length, rows = self.trunk.ids.shape[1], self.branches.ids.shape[1]
        trunk_q, trunk_k, trunk_v = (_heads_first(x[:, :length], 1) for x in (q, k, v))
        branch_q, branch_k, branch_v = (_heads_first(x[:, length:], rows) for x in (q, k, v))
        kept = Cache(trunk_k[:, :, 0], trunk_v[:, :, 0], branch_k, branch_v)
        out = _attend_branches(branch_q, kept, self.branches, self.trunk, self.branches, window)
        if with_trunk:
            trunk = Span(*(x[:, None] for x in self.trunk))
            weights = jax.nn.softmax(_row_scores(trunk_q, trunk_k, _visible(trunk, trunk, window)))
            trunk_out = matmul(weights, trunk_v, v.dtype.name)
            out = jnp.concatenate([_tokens_first(trunk_out), out], 1)
        return out, kept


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
        self, q: jax.Array, k: jax.Array, v: jax.Array, cache: Cache, window: int | None, with_trunk: bool
    ) -> tuple[jax.Array, Cache]:
        """As `Tree.attend`, with N = G."""
        q, k, v = (_heads_first(x, q.shape[1]) for x in (q, k, v))
        keys, values = _written(cache.branch_keys, k, self.slot), _written(cache.branch_values, v, self.slot)
        cache = cache._replace(branch_keys=keys, branch_values=values)
        readable = Cache(*(x if x.dtype == q.dtype else x.view(q.dtype) for x in cache))
        return _attend_branches(q, readable, self.token, self.trunk, self.branches, window), cache


def as_stored(x: jax.Array) -> jax.Array:
    """bfloat16 as raw bits: XLA's CPU backend would convert the whole cache to float32 and back at each write."""
    return x.view(jnp.uint16) if x.dtype == jnp.bfloat16 else x


def _written(cache: jax.Array, new: jax.Array, slot: jax.Array) -> jax.Array:
    """cache [B, H, G, T, D] with new [B, H, G, 1, D] in `slot`."""
    # The CPU backend fuses a slice's update into its reader, and then copies the cache twice. A scatter stays in place.
    return jax.lax.platform_dependent(
        cache,
        as_stored(new[:, :, :, 0]),
        cpu=lambda old, new: old.at[:, :, jnp.arange(old.shape[2]), slot].set(new, mode="promise_in_bounds"),
        default=lambda old, new: jax.lax.dynamic_update_index_in_dim(old, new, slot, 3),
    )


def _attend_branches(
    q: jax.Array, cache: Cache, queries: Span, trunk: Span, branches: Span, window: int | None
) -> jax.Array:
    """q [B, H, G, R, T, D] -> [B, G·T, H, R, D], by one softmax over trunk and branch, so gradients are exact."""
    dtype, length = q.dtype.name, trunk.ids.shape[1]
    sees_trunk = _visible(queries, Span(*(x[:, None] for x in trunk)), window, shared=True)
    trunk_scores = _masked(matmul(q, cache.trunk_keys, dtype, transposed=True), sees_trunk)
    branch_scores = _row_scores(q, cache.branch_keys, _visible(queries, branches, window))
    weights = jax.nn.softmax(jnp.concatenate([trunk_scores, branch_scores], -1))
    return _tokens_first(
        matmul(weights[..., :length], cache.trunk_values, dtype)
        + matmul(weights[..., length:], cache.branch_values, dtype)
    )


def _visible(queries: Span, keys: Span, window: int | None, shared: bool = False) -> jax.Array:
    """[B, G, queries, keys]. Shared keys are visible from every segment."""
    distance = queries.positions[..., :, None] - keys.positions[..., None, :]
    visible = (distance >= 0) & (keys.segments[..., None, :] > 0)
    if not shared:
        visible &= queries.segments[..., :, None] == keys.segments[..., None, :]
    return visible if window is None else visible & (distance < window)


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
