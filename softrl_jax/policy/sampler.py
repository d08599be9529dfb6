"""Sampling a fixed number of tokens within one program, as a puzzle's step needs. For text, see `streaming.py`."""

from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from softrl_jax.models.attention import PAD, Array, Cache, Span, Step, Tree
from softrl_jax.models.decoder import Caches, Decoder, Variables
from softrl_jax.models.precision import cast_matrices
from softrl_jax.policy.distribution import Sampling, draw
from softrl_jax.runtime import workarounds
from softrl_jax.runtime.mesh import weight_shardings

HostOrDevice = TypeVar("HostOrDevice", bound=Array)


class Prompts(NamedTuple):
    """Row g of trunk b continues trunk[b] + stems[b, g]. Both are padded on the left with PAD.

    A row whose stem is all padding is left out.
    """

    trunk: Array  # [B, P]
    stems: Array  # [B, G, S]

    @classmethod
    def repeated(cls, ids: Array, group_size: int) -> "Prompts":
        """G rows for each of the left-padded prompts [B, P]. The last token is the stem that predicts the first."""
        return cls(ids[:, :-1], ids[:, None, -1:].repeat(group_size, 1))

    @property
    def trunk_tokens(self) -> int:
        """In one trunk with its stems, padding included."""
        return self.trunk.shape[1] + self.stems.shape[1] * self.stems.shape[2]


class Completions(NamedTuple, Generic[HostOrDevice]):
    ids: HostOrDevice  # [B, G, T]: PAD after the first stop token.
    log_probs: HostOrDevice  # [B, G, T]: as the sampler saw them.

    @staticmethod
    def padded(
        ids: Sequence[Sequence[int]], log_probs: Sequence[Sequence[float]], width: int
    ) -> "Completions[np.ndarray]":
        """[rows, width], from ragged rows."""
        found = Completions(np.full((len(ids), width), PAD, np.int32), np.zeros((len(ids), width), np.float32))
        for index, (tokens, scores) in enumerate(zip(ids, log_probs, strict=True)):
            found.ids[index, : len(tokens)] = tokens
            found.log_probs[index, : len(tokens)] = scores
        return found


class _Progress(NamedTuple):
    """Of the tokens `drawn` so far, the caches hold all but the newest."""

    completions: Completions[jax.Array]
    caches: Caches
    drawn: jax.Array


def sample(
    model: Decoder, variables: Variables, prompts: Prompts, new_tokens: int, sampling: Sampling, key: jax.Array
) -> Completions[jax.Array]:
    """Exactly `new_tokens` a row. Sharded weights are gathered here, once, and not for every token."""
    variables = cast_matrices(variables, model.dtype)
    if isinstance(sharding := model.activation_sharding, NamedSharding):
        layout = jax.tree.map(_without_fsdp, weight_shardings(sharding.mesh, variables))
        variables = jax.lax.with_sharding_constraint(variables, layout)
    variables = model.for_decoding(variables)
    *shape, stem = prompts.stems.shape
    tree = Tree.from_ids(prompts.trunk, prompts.stems)
    # Slots not yet written lie in the future, so causality alone hides them.
    branches = Tree.from_ids(prompts.trunk, jnp.pad(prompts.stems, [(0, 0), (0, 0), (0, new_tokens)])).branches

    def with_next(state: _Progress, hidden: jax.Array) -> _Progress:
        drawn = draw(jax.random.fold_in(key, state.drawn), model.logits(variables, hidden), sampling)
        written = (so_far.at[..., state.drawn].set(new) for so_far, new in zip(state.completions, drawn, strict=True))
        return _Progress(Completions(*written), state.caches, state.drawn + 1)

    def step(state: _Progress) -> _Progress:
        slot = stem + state.drawn - 1
        token = Span(*(jax.lax.dynamic_slice_in_dim(x, slot, 1, -1) for x in branches))
        token = token._replace(ids=jax.lax.dynamic_slice_in_dim(state.completions.ids, state.drawn - 1, 1, -1))
        hidden, caches = model.hidden(variables, Step(token, tree.trunk, branches, slot), state.caches)
        return with_next(state._replace(caches=caches), hidden)

    hidden, caches = model.hidden(variables, tree)
    caches = jax.tree.map(lambda cache: cache.extended(new_tokens), caches, is_leaf=lambda x: isinstance(x, Cache))
    empty = Completions(jnp.zeros((*shape, new_tokens), jnp.int32), jnp.zeros((*shape, new_tokens)))
    first = with_next(_Progress(empty, caches, jnp.int32(0)), hidden[:, stem - 1 :: stem])
    return workarounds.while_loop(lambda state: state.drawn < new_tokens, step, first).completions


def _without_fsdp(sharding: NamedSharding) -> NamedSharding:
    return sharding.update(spec=tuple(None if axis == "fsdp" else axis for axis in sharding.spec))
