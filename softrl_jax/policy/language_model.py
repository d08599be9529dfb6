"""A decoder with its tokenizer and mesh: prompts in, text out."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

from softrl_jax.errors import UserError
from softrl_jax.mesh import Mesh, batch_sharding, batch_shards, to_devices, to_host
from softrl_jax.models.attention import PAD, Cache, Span
from softrl_jax.models.decoder import Decoder, Variables
from softrl_jax.policy.chat import Chat
from softrl_jax.policy.distribution import Sampling
from softrl_jax.policy.padding import Ids, bucket, pad_left, round_up
from softrl_jax.policy.sampler import Completions, Decoding, Prompts, Sampler

_FEWEST_ROWS = 16  # Below this, a step's time is that of reading the weights, however few the rows.
_SHORT = 32  # New tokens. Shorter runs are over before dropping rows could pay for its compilation.
_prefill = jax.jit(Sampler.prefill, static_argnums=0)
_decode = jax.jit(Sampler.decode, static_argnums=0, donate_argnums=2)


@functools.partial(jax.jit, static_argnums=3)
def _keep_rows(state: Decoding, trunks: jax.Array, rows: jax.Array, sharding: Any) -> Decoding:
    """The state of trunks [B'], each with its rows [B', G']."""

    def pick(x: jax.Array, axis: int | None = 1) -> jax.Array:
        x = x[trunks] if axis is None else jax.vmap(functools.partial(jnp.take, axis=axis - 1))(x[trunks], rows)
        return jax.lax.with_sharding_constraint(x, sharding)

    return Decoding(
        Completions(*map(pick, state.completions)),
        pick(state.live),
        Span(*(pick(x, None) for x in state.trunk)),
        Span(*map(pick, state.branches)),
        [Cache(*(pick(x, axis) for x, axis in zip(cache, (None, None, 2, 2), strict=True))) for cache in state.caches],
        state.drawn,
    )


@dataclass(frozen=True)
class LanguageModel:
    model: Decoder
    chat: Chat
    mesh: Mesh

    def place(self, batch: Any) -> Any:
        return to_devices(batch, batch_sharding(self.mesh))

    def rows_for(self, count: int, micro_batches: int = 1) -> int:
        """The batch size that holds `count` trunks on this mesh."""
        return round_up(count, batch_shards(self.mesh) * micro_batches)

    def require_room(self, prompt_tokens: int, new_tokens: int, where: str) -> None:
        if prompt_tokens + new_tokens > (limit := self.model.config.max_length):
            raise UserError(
                f"{where}: the prompt is too long: {prompt_tokens} tokens and {new_tokens} new ones "
                f"exceed the model's {limit} positions"
            )

    def complete(
        self, variables: Variables, prompts: Prompts, max_new_tokens: int, sampling: Sampling, key: jax.Array
    ) -> Completions:
        """Samples on the host's behalf, dropping finished rows whenever three quarters of them can go."""
        sampler = Sampler(self.model, max_new_tokens, self.chat.stop_ids)
        state = _prefill(sampler, variables, self.place(prompts), sampling, key)
        shape = (*prompts.stems.shape[:2], max_new_tokens)
        done = Completions(np.full(shape, PAD, np.int32), np.zeros(shape, np.float32))
        trunks, rows = np.indices(shape[:2])
        while True:
            count, group = rows.shape
            fewer = (
                self.rows_for(max(count // 4, -(-_FEWEST_ROWS // group))),
                max(group // 4, -(-_FEWEST_ROWS // count)),
            )
            pause_at = [
                n * (2 * n <= now and max_new_tokens > _SHORT) for n, now in zip(fewer, rows.shape, strict=True)
            ]
            state = _decode(sampler, variables, state, sampling, key, tuple(pause_at))
            completions, live, drawn = to_host((state.completions, state.live, state.drawn))
            done.ids[trunks, rows], done.log_probs[trunks, rows] = completions
            if drawn == max_new_tokens or not live.any():
                return done
            count, group = (pause_at[0], group) if live.any(-1).sum() <= pause_at[0] else (count, pause_at[1])
            kept_trunks = np.argsort(~live.any(-1), kind="stable")[:count]
            kept_rows = np.argsort(~live[kept_trunks], kind="stable")[:, :group]
            state = _keep_rows(state, kept_trunks, kept_rows, batch_sharding(self.mesh))
            trunks, rows = (np.take_along_axis(x[kept_trunks], kept_rows, 1) for x in (trunks, rows))

    def generate(
        self,
        variables: Variables,
        prompts: Sequence[Ids],
        max_new_tokens: int,
        sampling: Sampling,
        key: jax.Array,
        samples: int = 1,
        batch_size: int = 64,
    ) -> list[list[str]]:
        """`samples` texts for each prompt. Prompts of like length share a batch of about `batch_size` rows."""
        # Two rows at least: XLA's CPU backend has no fast bfloat16 product for one.
        count = self.rows_for(max(min(batch_size // samples, bucket(len(prompts), 2)), 2 if samples == 1 else 1))
        longest_first = sorted(range(len(prompts)), key=lambda index: -len(prompts[index]))
        texts: list[list[str]] = [[] for _ in prompts]
        starts, width = range(0, len(prompts), count), 0
        for start in tqdm(starts, desc="generating", leave=False, delay=5, disable=jax.process_index() > 0):
            batch = longest_first[start : start + count]
            if not len(prompts[batch[0]]) <= width < 2 * len(prompts[batch[0]]):  # A new width compiles again.
                width = bucket(len(prompts[batch[0]]))
            ids = pad_left([prompts[index] for index in batch], count, width)
            batch_key = jax.random.fold_in(key, start)
            completions = self.complete(variables, Prompts.repeated(ids, samples), max_new_tokens, sampling, batch_key)
            for index, rows in zip(batch, completions.ids, strict=False):
                texts[index] = self.chat.decode(rows)
        return texts
