"""The sampler's two programs: one encodes pages of prompts, and one draws tokens for the rows in its slots.

Every array has a first axis of S shards of the batch.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding

from softrl_jax.models.attention import PAD, Span
from softrl_jax.models.decoder import Decoder, Variables
from softrl_jax.models.paged import PAGE, Paged, Pool, Tile
from softrl_jax.policy.distribution import Sampling, draw_by_row
from softrl_jax.policy.sampler import Completions
from softrl_jax.policy.schedule import Prefill, Slots
from softrl_jax.runtime.workarounds import as_bits


class _Progress(NamedTuple):
    pool: Pool
    live: jax.Array  # [S, slots]
    tokens: jax.Array
    completions: Completions[jax.Array]  # [S, slots, PAGE]
    steps: jax.Array


class Decoding(NamedTuple):
    """Static under jit. Its methods take variables from `LanguageModel.for_sampling`."""

    model: Decoder
    stop_ids: tuple[int, ...]
    tile: Tile

    def empty_pool(self, shards: int, pages: int) -> Pool:
        config = self.model.config
        shape = shards, config.kv_heads, len(config.layers), pages
        keys = as_bits(jnp.zeros((*shape, config.head_dim, PAGE), self.model.dtype))
        values = as_bits(jnp.zeros((*shape, PAGE, config.head_dim), self.model.dtype))
        return self._placed(Pool(keys, values, jnp.int32(0)))

    def grown(self, pool: Pool, pages: int) -> Pool:
        padding = [(0, 0)] * 3 + [(0, pages - pool.keys.shape[3])] + [(0, 0)] * 2
        return self._placed(Pool(jnp.pad(pool.keys, padding), jnp.pad(pool.values, padding), pool.layer))

    def prefill(self, variables: Variables, pool: Pool, prompts: Prefill) -> Pool:
        pages = jnp.repeat(prompts.pages, PAGE, 1)
        offsets = jnp.broadcast_to(jnp.arange(pages.shape[1]) % PAGE, pages.shape)
        layout = Paged(prompts.tokens, pages, offsets, prompts.tables, None, self.tile)
        return self._placed(self.model.hidden(variables, layout, pool)[1])

    def decode(
        self,
        variables: Variables,
        pool: Pool,
        slots: Slots,
        sampling: Sampling,
        key: jax.Array,
        max_new_tokens: jax.Array,
        pause_at: jax.Array,
    ) -> tuple[Pool, Completions[jax.Array]]:
        """Up to `PAGE` more tokens a row, or fewer if only `pause_at` rows are left. Past a row's end they are PAD."""

        def going_on(state: _Progress) -> jax.Array:
            return (state.steps < PAGE) & (state.live.sum() > pause_at)

        def step(state: _Progress) -> _Progress:
            drawn = slots.drawn + state.steps
            live = state.live
            page = jnp.where(drawn // PAGE == slots.drawn // PAGE, slots.pages[..., 0], slots.pages[..., 1])
            tokens = Span(state.tokens, slots.positions + state.steps, live.astype(jnp.int32))
            layout = Paged(tokens, jnp.where(live, page, 0), drawn % PAGE, slots.own, slots.groups, self.tile)
            hidden, pool = self.model.hidden(variables, layout, state.pool)
            token, log_prob = draw_by_row(key, slots.rows, drawn, self.model.logits(variables, hidden), sampling)
            completions = Completions(
                state.completions.ids.at[..., state.steps].set(jnp.where(live, token, PAD)),
                state.completions.log_probs.at[..., state.steps].set(jnp.where(live, log_prob, 0)),
            )
            live &= ~jnp.isin(token, jnp.asarray(self.stop_ids, jnp.int32)) & (drawn + 1 < max_new_tokens)
            return _Progress(self._placed(pool), live, token, completions, state.steps + 1)

        shape = *slots.live.shape, PAGE
        empty = Completions(jnp.full(shape, PAD), jnp.zeros(shape))
        first = _Progress(pool, jnp.asarray(slots.live), jnp.asarray(slots.tokens), empty, jnp.int32(0))
        last = jax.lax.while_loop(going_on, step, first)
        return last.pool, last.completions

    def shardings(self) -> Pool | None:
        """Each shard of the batch has its own pages, and their heads are spread over `tensor`."""
        by_shard = self.model.activation_sharding
        if not isinstance(by_shard, NamedSharding):
            return None
        heads = None if self.model.config.kv_heads % by_shard.mesh.shape["tensor"] else "tensor"
        by_head: Any = by_shard.update(spec=(*by_shard.spec, heads))
        return Pool(by_head, by_head, by_head.update(spec=()))

    def _placed(self, pool: Pool) -> Pool:
        shardings = self.shardings()
        return pool if shardings is None else jax.lax.with_sharding_constraint(pool, shardings)
