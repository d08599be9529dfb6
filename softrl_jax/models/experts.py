"""A mixture of experts as one grouped product.

Tokens are sorted by expert into tiles of equal size, each tile gets its expert's matrix, and one batched product does
them all. There are tiles enough for any routing, so no token is dropped and none affects another.
`jax.lax.ragged_dot` would be shorter, but on a CPU it multiplies every token by every expert.

Shapes: S shards of the batch, each of which routes its own N tokens, each to K experts.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from softrl_jax.models.attention import take_tokens
from softrl_jax.models.config import Experts
from softrl_jax.models.layers import kept
from softrl_jax.runtime.workarounds import as_bits, from_bits

_SMALLEST_TILE = 16  # Fewer tokens take no less time, which goes to reading the matrix.
MOST_TILES_PER_EXPERT = 2  # On average. So there are about twice as many slots as choices, or fewer.


def tiling(experts: Experts, tokens: int) -> tuple[int, int]:
    """How many tiles hold any routing of these tokens, and their size. Each expert's last tile is partly empty."""
    choices = tokens * experts.used
    size = min(max(math.ceil(choices / experts.count), _SMALLEST_TILE), tokens)
    busy = min(experts.count, choices)
    return min((choices + busy * (size - 1)) // size, busy * math.ceil(tokens / size)), size


class Routing(NamedTuple):
    experts: jax.Array  # [S, tiles]: whose tile each is.
    tokens: jax.Array  # [S, tiles, size]: the token in each slot. An empty slot computes token 0, and no one reads it.
    shares: jax.Array  # [S, tiles, size]: the slot's weight in its token's result.
    slots: jax.Array  # [S, K, N]: the slot of each choice, among tiles · size.
    sharding: NamedSharding | None  # Of the S shards.

    @classmethod
    def of(cls, logits: jax.Array, experts: Experts, sharding: NamedSharding | None) -> Routing:
        """From the router's logits [S, N, experts]."""
        # Kept, as a choice that the backward pass made again could round the other way and move every slot.
        chosen = kept(jax.lax.top_k(jax.lax.stop_gradient(logits), experts.used)[1])
        shares = jnp.take_along_axis(jax.nn.softmax(logits), chosen, -1)
        if experts.normalised:
            shares /= shares.sum(-1, keepdims=True)
        owners, choices, slots = jax.vmap(lambda own: _sorted_into_tiles(own, experts))(chosen)
        shares = take_tokens(shares.reshape(len(shares), -1), choices)
        return cls(owners, choices // experts.used, shares, slots.mT, sharding)

    def dispatch(self, x: jax.Array) -> jax.Array:
        """[S, N, width] -> [S, tiles, size, width]."""
        return take_tokens(x, self.tokens)

    def matrices(self, weights: jax.Array) -> jax.Array:
        """[experts, out, in] -> [S, tiles, out, in]."""
        tiled = from_bits(as_bits(jnp.asarray(weights)).at[self.experts].get(mode="promise_in_bounds"))
        if self.sharding is None:
            return tiled
        # Or else, under FSDP, the compiler sends every shard's tokens to every device.
        spec = *self.sharding.spec, None, PartitionSpec.UNCONSTRAINED, PartitionSpec.UNCONSTRAINED
        return jax.lax.with_sharding_constraint(tiled, self.sharding.update(spec=spec))

    def weighted(self, x: jax.Array) -> jax.Array:
        """x [S, tiles, size, channels] times the slots' shares."""
        # Their gradient is a sum, which a CPU does far quicker on a plain matrix.
        return (x.reshape(-1, x.shape[-1]) * self.shares.reshape(-1, 1)).reshape(x.shape)

    def combine(self, y: jax.Array) -> jax.Array:
        """[S, tiles, size, width] -> [S, N, width]: the sum of each token's slots, which are weighted already."""
        # On a CPU, a reduction along a middle axis is far slower than these additions.
        return functools.reduce(jnp.add, jnp.unstack(take_tokens(jax.lax.collapse(y, 1, 3), self.slots), axis=1))


def _sorted_into_tiles(chosen: jax.Array, experts: Experts) -> tuple[jax.Array, jax.Array, jax.Array]:
    """From one shard's choices [N, K]: each tile's expert, each slot's choice among N·K, and each choice's slot."""
    tiles, size = tiling(experts, len(chosen))
    choices = chosen.reshape(-1)
    counts = jnp.bincount(choices, length=experts.count)
    own_tiles = -(-counts // size)
    empty_slots = own_tiles * size - counts
    # In sorted order, a choice's slot is its place plus the slots that earlier experts leave empty.
    order = jnp.argsort(choices)
    sorted_slots = jnp.arange(len(choices)) + (jnp.cumsum(empty_slots) - empty_slots)[choices[order]]
    slots = jnp.zeros_like(choices).at[order].set(sorted_slots, unique_indices=True)
    held = jnp.zeros(tiles * size, jnp.int32).at[sorted_slots].set(order, unique_indices=True)
    owners = jnp.repeat(jnp.arange(experts.count), own_tiles, total_repeat_length=tiles)
    return owners, held.reshape(tiles, size), slots.reshape(chosen.shape)
