"""Log-probabilities of given completions, without ever holding all their logits."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding

from softrl_jax.models.attention import PAD, Array, Forks, Packed, Tree
from softrl_jax.models.config import ModelConfig
from softrl_jax.models.decoder import Caches, Decoder, Variables
from softrl_jax.models.fused.switch import Attention
from softrl_jax.models.layers import is_shallow
from softrl_jax.policy.distribution import Sampling, log_prob, shape_logits
from softrl_jax.policy.sampler import Prompts, trunk_caches

_LEAST_LOGITS = 2**24  # 64 MB.


class FirstPass(NamedTuple):
    """A pass over trunks that serves both the sampler and the gradient."""

    caches: Caches
    pull_back: Callable[[Caches], tuple[Variables]]

    @classmethod
    def over(cls, model: Decoder, variables: Variables, prompts: Prompts, new_tokens: int) -> FirstPass | None:
        """None where it cannot be shared: the caches of a scan carry no gradient, and a kernel takes whole trees."""
        sizes = prompts.trunk.shape[1], prompts.stems.shape[1], new_tokens, model.config.head_dim
        form = Attention(model.attention, model.platform).form(*sizes, model.dtype)
        if form != "plain" or not is_shallow(len(model.config.layers)):
            return None
        return cls(*jax.vjp(lambda weights: trunk_caches(model, weights, prompts), variables))


@jax.custom_vjp
def _resumed(variables: Variables, first_pass: FirstPass) -> Caches:
    """Its caches, as the function of the variables that they are."""
    return first_pass.caches


_resumed.defvjp(
    lambda variables, first_pass: (first_pass.caches, first_pass.pull_back),
    lambda pull_back, cotangent: (*pull_back(cotangent), None),
)


class Sequences(NamedTuple):
    """Completions [B, G, T], laid out for one pass of the model."""

    layout: Tree | Forks | Packed
    targets: Array  # [B, N], or [shards, N] if packed: the token after each of the N that the model returns.
    slots: Array  # [B, G, T]: where each completion token is in `targets`, or PAD.
    first_pass: FirstPass | None = None  # Over the trunks, where the layout is `Forks`.

    @classmethod
    def unpacked(cls, prompts: Prompts, completions: Array) -> Sequences:
        """One completion a row. The stems are single tokens, as `Prompts.repeated` makes them."""
        tree = Tree.from_ids(prompts.trunk, jnp.concatenate([prompts.stems, completions[..., :-1]], -1))
        slots = jnp.arange(completions[0].size).reshape(completions.shape[1:])
        return cls(tree, completions.reshape(len(completions), -1), jnp.where(completions == PAD, PAD, slots))

    def continuing(self, first_pass: FirstPass) -> Sequences:
        """For the very weights that made `first_pass`."""
        assert isinstance(self.layout, Tree)
        return self._replace(layout=Forks(*self.layout), first_pass=first_pass)

    @property
    def mask(self) -> Any:
        """[B, G, T], on the host or the devices as `slots` is."""
        return self.slots != PAD


def logits_at_once(config: ModelConfig) -> int:
    """On each device. Each chunk adds to the head's gradient, so a large head is worth larger chunks."""
    return max(_LEAST_LOGITS, config.vocab_size * config.width // 4)


def log_probs(
    model: Decoder, variables: Variables, sequences: Sequences, sampling: Sampling, max_logits: int | None = None
) -> jax.Array:
    """[B, G, T] under the distribution that `sampling` draws from; 0 on padding."""
    return _measured(log_prob, model, variables, sequences, sampling, max_logits)


def log_probs_and_entropies(
    model: Decoder, variables: Variables, sequences: Sequences, sampling: Sampling, max_logits: int | None = None
) -> tuple[jax.Array, jax.Array]:
    """As `log_probs`, with the entropy [B, G, T] of the distribution that each token was drawn from."""
    return _measured(_log_prob_and_entropy, model, variables, sequences, sampling, max_logits)


def _log_prob_and_entropy(logits: jax.Array, tokens: jax.Array) -> tuple[jax.Array, jax.Array]:
    logs = jax.nn.log_softmax(logits)
    return log_prob(logits, tokens), -(jnp.exp(logs) * jnp.where(jnp.isneginf(logs), 0, logs)).sum(-1)


def _measured(
    measure: Callable[[jax.Array, jax.Array], Any],
    model: Decoder,
    variables: Variables,
    sequences: Sequences,
    sampling: Sampling,
    max_logits: int | None,
) -> Any:
    """Each array of measure(logits [..., V], tokens [...]), as [B, G, T]."""
    caches = _resumed(variables, sequences.first_pass) if sequences.first_pass else None
    hidden, _ = model.hidden(variables, sequences.layout, caches)
    targets = jnp.maximum(sequences.targets, 0)
    trunks = len(targets)
    sharding = model.activation_sharding
    shards = trunks // sharding.shard_shape(hidden.shape)[0] if sharding else 1
    tokens = targets.size // shards
    chunks = min(tokens, math.ceil(tokens * model.config.vocab_size / (max_logits or logits_at_once(model.config))))

    def score(head: jax.Array, chunk: tuple[jax.Array, jax.Array]) -> Any:
        logits = model.logits_with(head, chunk[0])
        return measure(shape_logits(logits, sampling, keep=chunk[1]), chunk[1])

    if chunks == 1:
        scores = score(model.head(variables), (hidden, targets))
    else:
        score_chunk = functools.partial(jax.checkpoint(score), _on_each_shard(model, model.head(variables), shards))
        scores = jax.lax.map(score_chunk, (_in_chunks(hidden, shards, chunks), _in_chunks(targets, shards, chunks)))
        scores = jax.tree.map(lambda x: x.swapaxes(0, 1).reshape(shards, -1)[:, :tokens].reshape(trunks, -1), scores)
    slots = jnp.maximum(sequences.slots, 0).reshape(trunks, -1)
    picked = jax.tree.map(lambda x: jnp.take_along_axis(x, slots, 1).reshape(sequences.slots.shape), scores)
    return jax.tree.map(lambda x: jnp.where(sequences.mask, x, 0), picked)


def _on_each_shard(model: Decoder, head: jax.Array, shards: int) -> jax.Array:
    """A copy of the head for each shard of the batch, [shards, V, width].

    So it is gathered once before the loop over chunks, and its gradient is summed once after, and not in every chunk.
    """
    sharding = model.activation_sharding
    if shards == 1 or not isinstance(sharding, NamedSharding):
        return head
    vocabulary = None if len(head) % sharding.mesh.shape["tensor"] else "tensor"
    copies = jnp.broadcast_to(head, (shards, *head.shape))
    return jax.lax.with_sharding_constraint(copies, sharding.update(spec=(*sharding.spec, vocabulary)))


def _in_chunks(x: jax.Array, shards: int, chunks: int) -> jax.Array:
    """[B, N, ...] -> [chunks, shards, B·N / shards / chunks, ...], with each shard padded at its end."""
    x = x.reshape(shards, -1, *x.shape[2:])
    x = jnp.pad(x, [(0, 0), (0, -x.shape[1] % chunks)] + [(0, 0)] * (x.ndim - 2))
    return x.reshape(shards, chunks, -1, *x.shape[2:]).swapaxes(0, 1)


def yes_logits(model: Decoder, variables: Variables, layout: Packed, yes_no: tuple[int, int]) -> jax.Array:
    """The log-odds [S, M] of Yes against No as the token after each of the branches'."""
    logits = model.logits(variables, model.hidden(variables, layout)[0], only=jnp.asarray(yes_no))
    return logits[..., 0] - logits[..., 1]
