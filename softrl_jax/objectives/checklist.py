"""From votes on checklist items to one reward. Shapes: B prompts, G completions, K items, J votes."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct

YES, NO = 1, 0
INVALID = -1  # The verifier answered without a verdict. Padding items hold this too.
FAILED = -2  # The verifier could not be reached.


@struct.dataclass
class Reduction:
    threshold: Any = 0.5  # An item passes when this share of its valid votes is Yes.
    min_votes: Any = 1  # With fewer valid votes it fails, so confusing the verifier never pays.
    partial_credit: Any = 1.0
    item_score: str = struct.field(pytree_node=False, default="pass")  # pass, votes or probability


class Tally(NamedTuple):
    share: jax.Array  # p̂, or 0 with too few valid votes.
    passed: jax.Array
    counted: jax.Array  # There were enough valid votes.
    missing: jax.Array  # There were not, and a transport failure is why.


@jax.jit
def tally(votes: jax.Array, settings: Reduction) -> Tally:
    """votes [..., J] -> fields [...]."""
    valid = (votes >= NO).sum(-1)
    counted = valid >= jnp.maximum(settings.min_votes, 1)
    share = jnp.where(counted, (votes == YES).sum(-1) / jnp.maximum(valid, 1), 0)
    return Tally(share, counted & at_least(share, settings.threshold), counted, ~counted & (votes == FAILED).any(-1))


def at_least(share: Any, threshold: Any) -> Any:
    """share ≥ threshold, where 3/5 reaches 0.6 however either was rounded."""
    return share >= threshold - 1e-6


@jax.jit
def checklist_reward(
    votes: jax.Array, probability: jax.Array, weights: jax.Array, blank: jax.Array, settings: Reduction
) -> jax.Array:
    """c · (weighted mean of the items' scores) + (1 − c) · [every item passes], where c is the partial credit.

    votes [B, G, K, J], probability [B, G, K], weights [B, K] with 0 for padding, blank [B, G] -> [B, G].
    A blank response scores 0. A response with a missing item has a missing reward, NaN.
    """
    items, weights = tally(votes, settings), weights[:, None]
    scores = {"pass": items.passed, "votes": items.share, "probability": jnp.where(items.counted, probability, 0)}
    fraction = (scores[settings.item_score] * weights).sum(-1) / weights.sum(-1)
    all_passed = items.passed.all(-1, where=weights > 0)
    reward = settings.partial_credit * fraction + (1 - settings.partial_credit) * all_passed
    return jnp.where(blank, 0, jnp.where(items.missing.any(-1, where=weights > 0), jnp.nan, reward))
