"""Supervised steps on text: the testbed's pre-training, and a verifier's warm-up."""

from collections.abc import Callable, Sequence

import jax
import numpy as np
from flax import struct

from softrl_jax.models.attention import PAD, Array
from softrl_jax.models.decoder import Decoder, Variables
from softrl_jax.policy.bins import in_bins
from softrl_jax.policy.language_model import LanguageModel
from softrl_jax.policy.padding import Ids, bucket, doubled_to, pad_right
from softrl_jax.policy.scoring import Sequences
from softrl_jax.training.learner import imitation_loss
from softrl_jax.training.optimizer import Metrics, Optimizer, State
from softrl_jax.training.passes import PassLoss, Term, Updater

_NARROWEST = 16  # Of the replies' rows.


@struct.dataclass
class ImitationLoss(PassLoss):
    model: Decoder = struct.field(pytree_node=False)

    def __call__(self, variables: Variables, batch: tuple[Sequences, Array]) -> tuple[jax.Array, Metrics]:
        return imitation_loss(self.model, variables, batch)


def imitation_term(
    lm: LanguageModel, prompts: Sequence[Ids], replies: Sequence[Ids], weights: Sequence[float] | None = None
) -> Term:
    """Cross-entropy on the replies: the mean over tokens, or with `weights` [N] the weighted sum over replies."""
    count = bucket(len(prompts), 1)
    ids = pad_right(replies, count, doubled_to(max(map(len, replies)), _NARROWEST))[:, None]
    mask = ids != PAD
    shares = 1 / mask.sum() if weights is None else np.pad(weights, (0, count - len(prompts)))[:, None, None]
    passes = in_bins(lm.budget, prompts, ids)
    return Term(
        ImitationLoss(lm.model), [(x.sequences, x.arranged((mask * shares).astype(np.float32))) for x in passes]
    )


def supervised_steps(
    lm: LanguageModel, optimizer: Optimizer, frozen: Variables, terms_at: Callable[[int], Sequence[Term]], state: State
) -> Callable[[State, int, int], tuple[State, Metrics]]:
    """`Phase.advance`, for the terms that terms_at(step) gives."""
    update = Updater(lm, optimizer, frozen, state)

    def advance(state: State, start: int, stop: int) -> tuple[State, Metrics]:
        history = []
        for step in range(start, stop):
            state, metrics = update(state, terms_at(step), step)
            history.append(metrics)
        return state, jax.tree.map(lambda *values: np.mean(values), *history)

    return advance
