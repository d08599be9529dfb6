"""The verifier's two terms of the joint objective, for a direct verifier and for a reasoned one."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from softrl_jax.models.attention import Packed
from softrl_jax.models.decoder import Decoder, Variables
from softrl_jax.policy.distribution import Sampling
from softrl_jax.policy.language_model import LanguageModel
from softrl_jax.policy.question_bins import Family, in_question_bins
from softrl_jax.policy.scoring import Sequences, log_probs, yes_logits
from softrl_jax.runtime.mesh import batch_shards
from softrl_jax.sverl import objective
from softrl_jax.training.optimizer import Metrics
from softrl_jax.training.passes import PassLoss, Term
from softrl_jax.verifiers.gold import Gold
from softrl_jax.verifiers.interface import item_mask
from softrl_jax.verifiers.local_verifier import LocalVerifier

_LENGTH_SAMPLE = 128  # Gold cases that the usual length is taken from.


class Contexts(NamedTuple):
    layout: Packed
    weights: Any  # [S, M]: a context's at its last token, and 0 at the others.
    labels: Any  # [S, M]: the true verdict, or in the partition the verdict that pays.


class Traces(NamedTuple):
    sequences: Sequences  # N contexts, J traces each.
    pays: Any  # [N, J]: whether the trace gave the verdict that raises the reward.
    weights: Any  # [N]


def usual_length(verifier: LocalVerifier, gold: Gold | None) -> int:
    """Tokens that hold nearly every question. A term compiles anew for each shape."""
    return max(len(ids) for family in verifier.contexts(gold.cases[:_LENGTH_SAMPLE]) for ids in family) if gold else 1


@struct.dataclass
class VerifierLoss(PassLoss):
    """−J_ver for a direct verifier. A reasoned one has `GrpoLoss`, rewarded where a trace's verdict is the label."""

    model: Decoder = struct.field(pytree_node=False)
    yes_no: tuple[int, int] = struct.field(pytree_node=False)

    def __call__(self, variables: Variables, batch: Contexts) -> tuple[jax.Array, Metrics]:
        logits = yes_logits(self.model, variables, batch.layout, self.yes_no)
        return objective.verifier_loss(logits, batch.labels, batch.weights), {}


@struct.dataclass
class PartitionPenalty(PassLoss):
    """J_part for a direct verifier."""

    model: Decoder = struct.field(pytree_node=False)
    yes_no: tuple[int, int] = struct.field(pytree_node=False)
    penalty: str = struct.field(pytree_node=False)

    def __call__(self, variables: Variables, batch: Contexts) -> tuple[jax.Array, Metrics]:
        logits = yes_logits(self.model, variables, batch.layout, self.yes_no)
        return objective.partition_penalty(
            jnp.where(batch.labels > 0, logits, -logits), batch.weights, self.penalty
        ), {}


@struct.dataclass
class TracedPenalty(PassLoss):
    """J_part for a reasoned verifier."""

    model: Decoder = struct.field(pytree_node=False)
    sampling: Sampling
    penalty: str = struct.field(pytree_node=False)

    def __call__(self, variables: Variables, batch: Traces) -> tuple[jax.Array, Metrics]:
        totals = log_probs(self.model, variables, batch.sequences, self.sampling).sum(-1)
        return objective.traced_partition_penalty(totals, batch.pays, batch.weights, self.penalty), {}


def direct_term(loss: PassLoss, verifier: LocalVerifier, gold: Gold, weights: np.ndarray) -> Term:
    """A direct verifier's loss on labelled cases with weights [N, K]."""
    items = item_mask(gold.cases)
    labels = np.nan_to_num(gold.labels)
    return Term(loss, direct_passes(verifier.lm, verifier.contexts(gold.cases), weights[items], labels[items]))


def direct_passes(
    lm: LanguageModel, families: Sequence[Family], weights: np.ndarray, labels: np.ndarray
) -> list[Contexts]:
    """With a weight and a label for each question, in order."""
    passes = in_question_bins(lm.budget, families, batch_shards(lm.mesh), lm.budget.update_tokens, len(families))
    return [Contexts(part.layout, part.arranged(weights), part.arranged(labels)) for part in passes]
