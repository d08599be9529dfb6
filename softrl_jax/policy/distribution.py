"""The distribution over the next token. The sampler and the loss both take it from here."""

import jax
import jax.numpy as jnp
from flax import struct
from jax.typing import ArrayLike

from softrl_jax.runtime import workarounds

_BLOCK = 256


@struct.dataclass
class Sampling:
    temperature: ArrayLike = 1.0
    top_p: float = struct.field(pytree_node=False, default=1.0)
    top_k: int = struct.field(pytree_node=False, default=0)
    greedy: bool = struct.field(pytree_node=False, default=False)


def shape_logits(logits: jax.Array, sampling: Sampling, keep: jax.Array | None = None) -> jax.Array:
    """Applies temperature, top-k, then top-p to logits [..., V].

    The tokens in `keep` [...] survive truncation: they were sampled, and rounding or an update may move the cut.
    """
    logits = logits / sampling.temperature
    if not sampling.top_k and sampling.top_p == 1:
        return logits
    size = logits.shape[-1]
    best = jax.lax.top_k(jax.lax.stop_gradient(logits), min(sampling.top_k or size, size))[0]
    if sampling.top_p < 1:
        mass = jax.nn.softmax(best)
        best = jnp.where(jnp.cumsum(mass, -1) - mass < sampling.top_p, best, jnp.inf)
    allowed = logits >= best.min(-1, keepdims=True)
    if keep is not None:
        allowed |= jnp.arange(size) == keep[..., None]
    return jnp.where(allowed, logits, -jnp.inf)


def log_prob(logits: jax.Array, tokens: jax.Array) -> jax.Array:
    """log_softmax(logits [..., V]) at tokens [...]."""
    return jnp.take_along_axis(logits, tokens[..., None], -1)[..., 0] - jax.nn.logsumexp(logits, -1)


def draw(key: jax.Array, logits: jax.Array, sampling: Sampling) -> tuple[jax.Array, jax.Array]:
    """A token [...] for logits [..., V], and its log-probability (0 when greedy)."""
    if sampling.greedy:
        return workarounds.argmax(logits), jnp.zeros(logits.shape[:-1])
    # Drawing a block, then a token within it, is exact and takes V/256 + 256 random numbers instead of V.
    blocks = _in_blocks(jax.nn.softmax(shape_logits(logits, sampling)))
    block_key, token_key = jax.random.split(key)
    block = jax.random.categorical(block_key, jnp.log(blocks.sum(-1)))
    within = jnp.log(_pick(blocks, block))
    offset = jax.random.categorical(token_key, within)
    return block * blocks.shape[-1] + offset, jnp.take_along_axis(within, offset[..., None], -1)[..., 0]


def draw_by_row(
    key: jax.Array, rows: ArrayLike, drawn: ArrayLike, logits: jax.Array, sampling: Sampling
) -> tuple[jax.Array, jax.Array]:
    """`draw` for logits [S, N, V], keyed by each row's number and count of tokens [S, N], and so not by its slot."""

    def of_row(row: jax.Array, count: jax.Array, logits: jax.Array) -> tuple[jax.Array, jax.Array]:
        return draw(jax.random.fold_in(jax.random.fold_in(key, row), count), logits, sampling)

    return jax.vmap(jax.vmap(of_row))(jnp.asarray(rows), jnp.asarray(drawn), logits)


def _in_blocks(values: jax.Array) -> jax.Array:
    """[..., V] -> [..., blocks, size], padded with 0."""
    size = min(_BLOCK, values.shape[-1])
    padding = [(0, 0)] * (values.ndim - 1) + [(0, -values.shape[-1] % size)]
    return jnp.pad(values, padding).reshape(*values.shape[:-1], -1, size)


def _pick(blocks: jax.Array, block: jax.Array) -> jax.Array:
    return jnp.take_along_axis(blocks, block[..., None, None], -2)[..., 0, :]
