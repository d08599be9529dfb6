"""Soft-SVeRL's terms: J = J_gen + λ_v·J_ver − λ_p·J_part. A context is a (prompt, response, item)."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

from softrl_jax.objectives.checklist import at_least


@jax.jit
def verifier_loss(yes_logits: jax.Array, labels: jax.Array, weights: jax.Array) -> jax.Array:
    """−J_ver for a direct verifier: −Σ weights · log P(label).

    All have one shape. The logits are log-odds of Yes, and a label is 1, 0, or the chance that it is Yes.
    """
    return (weights * optax.sigmoid_binary_cross_entropy(yes_logits, labels)).sum()


def partition(share: np.ndarray, real: np.ndarray, yes_above: float) -> np.ndarray:
    """The contexts [N, K] with mixed votes, 0 < p̂ < 1, whose response has some item with p̂ < τ₊."""
    failed = (real & ~at_least(share, yes_above)).any(-1, keepdims=True)
    return real & failed & (share > 0) & (share < 1)


def mean_weights(members: np.ndarray) -> np.ndarray:
    """Weights that average over the members, and are all 0 when there are none."""
    return members / members.sum().clip(1)


@jax.jit(static_argnames="penalty")
def partition_penalty(yes_logits: jax.Array, weights: jax.Array, penalty: str = "probability") -> jax.Array:
    """J_part for a direct verifier: Σ weights · P(Yes), or Σ weights · −log(1 − P(Yes)), which does not saturate."""
    return (weights * {"probability": jax.nn.sigmoid, "log": jax.nn.softplus}[penalty](yes_logits)).sum()


@jax.jit(static_argnames="penalty")
def traced_partition_penalty(
    log_probs: jax.Array, says_yes: jax.Array, weights: jax.Array, penalty: str = "probability"
) -> jax.Array:
    """J_part for a reasoned verifier, from J fresh traces a context: their total log-probabilities and verdicts [N, J].

    Its value is the penalty at the traces' share of Yes. Its gradient is the policy-gradient estimate, with the other
    traces as each one's baseline. `weights` is [N].
    """
    traces = says_yes.shape[-1]
    share = says_yes.mean(-1)
    estimate = ((says_yes - share[:, None]) * log_probs).sum(-1) / max(traces - 1, 1)
    probability = share + estimate - jax.lax.stop_gradient(estimate)
    # Shrunk by one imagined No, since the logarithm is infinite where every trace says Yes.
    value = probability if penalty == "probability" else -jnp.log1p(-probability * traces / (traces + 1))
    return (weights * value).sum()
