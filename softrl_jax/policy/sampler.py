"""The cached sampler. Each trunk is encoded once, whatever the number of completions."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from softrl_jax.models.attention import PAD, Cache, Span, Step, Tree, as_stored
from softrl_jax.models.decoder import Decoder, Variables
from softrl_jax.policy.distribution import Sampling, draw


class Prompts(NamedTuple):
    """Row g of trunk b continues trunk[b] + stems[b, g]. Both are padded on the left with PAD.

    A row whose stem is all padding is left out.
    """

    trunk: Any  # [B, P]
    stems: Any  # [B, G, S]

    @classmethod
    def repeated(cls, ids: Any, group_size: int) -> "Prompts":
        """G rows for each of the left-padded prompts [B, P]. The last token is the stem that predicts the first."""
        return cls(ids[:, :-1], ids[:, None, -1:].repeat(group_size, 1))


class Completions(NamedTuple):
    ids: Any  # [B, G, T]: PAD after the first stop token.
    log_probs: Any  # [B, G, T]: as the sampler saw them.


class Decoding(NamedTuple):
    """Sampling in progress: of the tokens `drawn` so far, the caches hold all but the newest."""

    completions: Completions
    live: jax.Array  # [B, G]
    trunk: Span
    branches: Span
    caches: list[Cache]
    drawn: jax.Array


class Sampler(NamedTuple):
    """Static under jit. Its methods take variables from `cast_matrices`, so that no step casts them again."""

    model: Decoder
    max_new_tokens: int
    stop_ids: tuple[int, ...] = ()

    def sample(self, variables: Variables, prompts: Prompts, sampling: Sampling, key: jax.Array) -> Completions:
        return self.decode(variables, self.prefill(variables, prompts, sampling, key), sampling, key).completions

    def prefill(self, variables: Variables, prompts: Prompts, sampling: Sampling, key: jax.Array) -> Decoding:
        """Encodes the prompts and draws the first token."""
        tree, (*rows, stem), extra = Tree.from_ids(*prompts), prompts.stems.shape, self.max_new_tokens
        hidden, caches = self.model.hidden(variables, tree)

        def widen(x: jax.Array) -> jax.Array:
            return jnp.pad(as_stored(x), [(0, 0)] * 3 + [(0, extra), (0, 0)])

        # Slots not yet written lie in the future, so causality alone hides them.
        positions = tree.branches.positions[..., -1:] + 1 + jnp.arange(extra)
        future = Span(jnp.zeros_like(positions), positions, jnp.ones_like(positions))
        state = Decoding(
            Completions(jnp.full((*rows, extra), PAD), jnp.zeros((*rows, extra))),
            live=prompts.stems[..., -1] != PAD,
            trunk=tree.trunk,
            branches=Span(*(jnp.concatenate(pair, -1) for pair in zip(tree.branches, future, strict=True))),
            caches=[Cache(*cache[:2], widen(cache.branch_keys), widen(cache.branch_values)) for cache in caches],
            drawn=jnp.int32(0),
        )
        return self._draw_next(variables, state, hidden[:, stem - 1 :: stem], sampling, key)

    def decode(
        self, variables: Variables, state: Decoding, sampling: Sampling, key: jax.Array, pause_at: Any = (0, 0)
    ) -> Decoding:
        """Draws until every row has stopped, or until the live rows fit in pause_at = (trunks, rows a trunk)."""
        stem = state.branches.ids.shape[-1] - self.max_new_tokens

        def unfinished(state: Decoding) -> jax.Array:
            crowded = (state.live.any(-1).sum() > pause_at[0]) & (state.live.sum(-1).max() > pause_at[1])
            return crowded & (state.drawn < self.max_new_tokens)

        def step(state: Decoding) -> Decoding:
            slot = stem + state.drawn - 1
            token = Span(*(jax.lax.dynamic_slice_in_dim(x, slot, 1, -1) for x in state.branches))
            token = token._replace(ids=jax.lax.dynamic_slice_in_dim(state.completions.ids, state.drawn - 1, 1, -1))
            hidden, caches = self.model.hidden(variables, Step(token, state.trunk, state.branches, slot), state.caches)
            return self._draw_next(variables, state._replace(caches=caches), hidden, sampling, key)

        return jax.lax.while_loop(unfinished, step, state)

    def _draw_next(
        self, variables: Variables, state: Decoding, hidden: jax.Array, sampling: Sampling, key: jax.Array
    ) -> Decoding:
        token, log_prob = draw(jax.random.fold_in(key, state.drawn), self.model.logits(variables, hidden), sampling)
        ids, log_probs = state.completions
        completions = Completions(
            ids.at[..., state.drawn].set(jnp.where(state.live, token, PAD)),
            log_probs.at[..., state.drawn].set(jnp.where(state.live, log_prob, 0)),
        )
        live = state.live & ~jnp.isin(token, jnp.asarray(self.stop_ids, jnp.int32))
        return state._replace(completions=completions, live=live, drawn=state.drawn + 1)
