"""The GRPO loss on text, as a term of the update: from completions and rewards to passes."""

from collections.abc import Sequence

import jax
import numpy as np
from flax import struct

from softrl_jax.models.attention import PAD, Array
from softrl_jax.models.decoder import Variables
from softrl_jax.policy.bins import Pass, in_bins
from softrl_jax.policy.language_model import LanguageModel
from softrl_jax.policy.padding import Ids
from softrl_jax.policy.sampler import Completions
from softrl_jax.policy.scoring import log_probs
from softrl_jax.runtime.mesh import to_host
from softrl_jax.training.learner import Learner, Prepared
from softrl_jax.training.optimizer import Metrics
from softrl_jax.training.passes import PassLoss, Term

# Passes, with the log-probabilities that the reference gives them.
Scored = Sequence[tuple[Pass, Array | None]]
_weigh = jax.jit(Learner.weigh)


@struct.dataclass
class GrpoLoss(PassLoss):
    learner: Learner

    def __call__(self, variables: Variables, batch: Prepared) -> tuple[jax.Array, Metrics]:
        return self.learner.loss(variables, batch)

    def before_updates(self, variables: Variables, batch: Prepared) -> Prepared:
        if batch.old_log_probs is not None:
            return batch
        return batch._replace(
            old_log_probs=log_probs(self.learner.model, variables, batch.sequences, self.learner.sampling)
        )


def grpo_term(
    lm: LanguageModel,
    learner: Learner,
    prompts: Sequence[Ids],
    completions: Completions,
    rewards: np.ndarray,
    reference: Scored | None = None,
    stale: bool = False,
    masked: np.ndarray | None = None,
) -> Term:
    """For completions [B, G, T]. `stale` ones came from earlier weights, so their ratio is to the sampler's."""
    ids = completions.ids if masked is None else np.where(masked[..., None], PAD, completions.ids)
    advantages, weights, shares = to_host(_weigh(learner, rewards.astype(np.float32), ids != PAD))
    if reference is None:
        if learner.is_led_by_advantage:  # The others' weights stay as they are, and so does the gradient.
            ids = np.where(advantages[..., None] == 0, PAD, ids)
            shares = np.where(ids == PAD, 0, shares)
            shares /= shares.sum() or 1
        reference = [(part, None) for part in in_bins(lm.budget, prompts, ids, learner.optimizer.micro_batches)]
    batches = []
    for part, reference_log_probs in reference:
        sampled = part.arranged(completions.log_probs)
        batches.append(
            Prepared(
                sequences=part.sequences,
                sampler_log_probs=sampled,
                advantages=part.arranged(advantages),
                weights=part.arranged(weights),
                shares=part.arranged(shares),
                old_log_probs=sampled if stale else None,
                reference_log_probs=to_host(reference_log_probs),
            )
        )
    return Term(GrpoLoss(learner), batches)


def longest_grpo_term(
    lm: LanguageModel, learner: Learner, prompts: Sequence[Ids], group_size: int, has_reference: bool
) -> Term:
    """For its shapes: every completion is at the limit."""
    shape = len(prompts), group_size, learner.max_new_tokens
    completions = Completions(np.ones(shape, np.int32), np.zeros(shape, np.float32))
    passes = in_bins(lm.budget, prompts, completions.ids, learner.optimizer.micro_batches)
    scored = [(part, part.arranged(completions.log_probs) if has_reference else None) for part in passes]
    return grpo_term(lm, learner, prompts, completions, np.ones(shape[:2]), scored)
