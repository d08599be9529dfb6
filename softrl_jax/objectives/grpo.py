"""GRPO: advantages and the loss. Shapes: B prompts, G completions each, T tokens."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

_LINEAR_FROM = 10.0  # Where exp is continued by its tangent: finite, yet still pulling.


@struct.dataclass
class Grpo:
    """The numbers may be traced, so a sweep can map over them."""

    beta: Any = 0.0
    clip_low: Any = 0.2
    clip_high: Any = 0.2
    scale: str = struct.field(pytree_node=False, default="group")  # group, batch or none
    average: str = struct.field(pytree_node=False, default="token")  # token, sequence or constant
    ratio: str = struct.field(pytree_node=False, default="token")  # token, or sequence (GSPO)
    entropy_coef: Any = None  # The learner adds this bonus to any loss. With None, no entropy is computed.


# As `grpo_loss`, for which a user's function can stand in. It may return the loss alone.
PolicyLoss = Callable[
    [jax.Array, jax.Array, jax.Array | None, jax.Array, jax.Array, Grpo],
    jax.Array | tuple[jax.Array, dict[str, jax.Array]],
]


def _centre(rewards: jax.Array, axis: int | None) -> tuple[jax.Array, jax.Array]:
    """Deviations from the mean of the finite rewards, and their sample standard deviation."""
    known = jnp.isfinite(rewards)
    count = known.sum(axis, keepdims=True)
    # Subtracting a member first makes ties exactly 0; a float32 mean of equal values need not equal them.
    shifted = jnp.where(known, rewards - jnp.where(known, rewards, -jnp.inf).max(axis, keepdims=True), 0)
    deviations = jnp.where(known, shifted - shifted.sum(axis, keepdims=True) / jnp.maximum(count, 1), 0)
    return deviations, jnp.sqrt(jnp.square(deviations).sum(axis, keepdims=True) / jnp.maximum(count - 1, 1))


def advantages(rewards: jax.Array, scale: str = "group", eps: float = 1e-4) -> jax.Array:
    """(R − group mean) / (std + ε) for rewards [B, G]. A missing reward (NaN) is left out, and gets 0."""
    deviations, group_std = _centre(rewards, -1)
    if scale == "none":
        return deviations
    return deviations / ({"group": group_std, "batch": _centre(rewards, None)[1]}[scale] + eps)


def token_weights(mask: jax.Array, average: str = "token", max_length: int | None = None) -> jax.Array:
    """Each token's share [B, G, T] of the loss. Take it on the whole batch; micro-batch losses then simply add."""
    lengths = mask.sum(-1, keepdims=True)
    sequences = (lengths > 0).sum()
    totals = {
        "token": lengths.sum(),
        "sequence": lengths * sequences,
        "constant": (max_length or mask.shape[-1]) * sequences,
    }
    return mask / jnp.maximum(totals[average], 1)


def _soft_exp(x: jax.Array) -> jax.Array:
    capped = jnp.minimum(x, _LINEAR_FROM)
    return jnp.exp(capped) * (1 + (x - capped))


def grpo_loss(
    log_probs: jax.Array,
    old_log_probs: jax.Array,
    reference_log_probs: jax.Array | None,
    advantage: jax.Array,
    weights: jax.Array,
    settings: Grpo,
) -> tuple[jax.Array, dict[str, jax.Array]]:
    """Σ weights · (−min(ρA, clip(ρ)A) + β·ρ·(exp(d) − d − 1)), with ρ = π/π_old and d = log π_ref − log π.

    The factor ρ gives the last term the gradient of KL(π ‖ π_ref). `advantage` is [B, G]; the rest are [B, G, T],
    and so are the metrics.
    """
    real = weights > 0
    log_ratio = jnp.where(real, log_probs - old_log_probs, 0)
    ratio = token_ratio = _soft_exp(log_ratio)
    if settings.ratio == "sequence":
        ratio = _soft_exp(log_ratio.sum(-1, keepdims=True) / jnp.maximum(real.sum(-1, keepdims=True), 1))
    gain = ratio * advantage[..., None]
    clipped_gain = jnp.clip(ratio, 1 - settings.clip_low, 1 + settings.clip_high) * advantage[..., None]
    clipped = clipped_gain < gain
    loss = -(weights * jnp.where(clipped, clipped_gain, gain)).sum()
    metrics = {"clipped": clipped}
    if reference_log_probs is not None:
        gap = jnp.where(real, reference_log_probs - log_probs, 0)
        # ρ·exp(d) is π_ref/π_old, a constant. Written so, bounding it cannot change the gradient, which is −ρ·d.
        constant = _soft_exp(jnp.where(real, reference_log_probs - old_log_probs, 0))
        metrics["kl"] = constant - token_ratio * (gap + 1)
        loss += settings.beta * (weights * metrics["kl"]).sum()
    return loss, metrics
