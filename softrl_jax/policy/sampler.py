"""Sampling a fixed number of tokens within one program, as a puzzle's step needs. For text, see `streaming.py`."""

from collections.abc import Sequence
from typing import NamedTuple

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


class Prompts(NamedTuple):
    """Row g of trunk b continues trunk[b] + stems[b, g]. Both are padded on the left with PAD.

    A row whose stem is all padding is left out.
    """

    trunk: Array  # [B, P]
    stems: Array  # [B, G, S]

    @classmethod
    def repeated(cls, ids: Array, group_size: int) -> Prompts:
        """G rows for each of the left-padded prompts [B, P]. The last token is the stem that predicts the first."""
        return cls(ids[:, :-1], ids[:, None, -1:].repeat(group_size, 1))


class Completions[HostOrDevice: Array](NamedTuple):
    ids: HostOrDevice  # [B, G, T]: PAD after the first stop token.
    log_probs: HostOrDevice  # [B, G, T]: as the sampler saw them.

    @staticmethod
    def padded(
        ids: Sequence[Sequence[int]], log_probs: Sequence[Sequence[float]], width: int
    ) -> Completions[np.ndarray]:
        """[rows, width], from ragged rows."""
        found = Completions(np.full((len(ids), width), PAD, np.int32), np.zeros((len(ids), width), np.float32))
        for index, (tokens, scores) in enumerate(zip(ids, log_probs, strict=True)):
            found.ids[index, : len(tokens)] = tokens
            found.log_probs[index, : len(tokens)] = scores
        return found


class _Progress(NamedTuple):
    completions: Completions[jax.Array]
    tokens: jax.Array  # [B, G]: the next input.
    caches: Caches
    drawn: jax.Array


def trunk_caches(model: Decoder, variables: Variables, prompts: Prompts) -> Caches:
    return model.hidden(variables, Tree.from_ids(prompts.trunk, prompts.stems[:, :1]))[1]


def sample(
    model: Decoder,
    variables: Variables,
    prompts: Prompts,
    new_tokens: int,
    sampling: Sampling,
    key: jax.Array,
    caches: Caches = None,
) -> Completions[jax.Array]:
    """Exactly `new_tokens` a row. The prompts are `Prompts.repeated`, and any `caches` their `trunk_caches`."""
    shape = *prompts.stems.shape[:2], new_tokens
    # Slots not yet written lie in the future, so causality alone hides them.
    trunk, branches = Tree.from_ids(prompts.trunk, jnp.zeros(shape, jnp.int32))
    caches = caches or trunk_caches(model, variables, prompts)
    caches = jax.tree.map(
        lambda cache: cache.with_empty_branches(*shape[1:]), caches, is_leaf=lambda node: isinstance(node, Cache)
    )
    variables = cast_matrices(variables, model.dtype)
    if isinstance(sharding := model.activation_sharding, NamedSharding):  # Gathered once, and not for every token.
        layout = jax.tree.map(_without_fsdp, weight_shardings(sharding.mesh, variables))
        variables = jax.lax.with_sharding_constraint(variables, layout)
    variables = model.for_decoding(variables)

    def step(state: _Progress) -> _Progress:
        token = Span(*(jax.lax.dynamic_slice_in_dim(x, state.drawn, 1, -1) for x in branches))
        layout = Step(token._replace(ids=state.tokens[..., None]), trunk, branches, state.drawn)
        hidden, caches = model.hidden(variables, layout, state.caches)
        tokens, log_probs = draw(jax.random.fold_in(key, state.drawn), model.logits(variables, hidden), sampling)
        completions = Completions(
            state.completions.ids.at[..., state.drawn].set(tokens),
            state.completions.log_probs.at[..., state.drawn].set(log_probs),
        )
        return _Progress(completions, tokens, caches, state.drawn + 1)

    empty = Completions(jnp.zeros(shape, jnp.int32), jnp.zeros(shape))
    first = _Progress(empty, jnp.asarray(prompts.stems[..., 0], jnp.int32), caches, jnp.int32(0))
    return workarounds.while_loop(lambda state: state.drawn < new_tokens, step, first).completions


def _without_fsdp(sharding: NamedSharding) -> NamedSharding:
    return sharding.update(spec=tuple(None if axis == "fsdp" else axis for axis in sharding.spec))
