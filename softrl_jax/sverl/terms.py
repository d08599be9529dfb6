"""The verifier's two terms of the joint objective, for a direct verifier and for a reasoned one."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from softrl_jax.models.decoder import Decoder, Variables
from softrl_jax.policy.distribution import Sampling
from softrl_jax.policy.padding import NARROWEST, Widths, forked
from softrl_jax.policy.sampler import Prompts
from softrl_jax.policy.scoring import Sequences, log_probs, yes_logits
from softrl_jax.sverl import objective
from softrl_jax.training.optimizer import Metrics
from softrl_jax.training.passes import PassLoss, Term, in_passes
from softrl_jax.verifiers.gold import Gold
from softrl_jax.verifiers.local_verifier import LocalVerifier

WIDTH_SAMPLE = 128  # Gold cases that the usual widths are taken from.


class Contexts(NamedTuple):
    prompts: Prompts  # N responses, K items each.
    weights: Any  # [N, K]
    labels: Any  # [N, K]: the true verdict, or in the partition the verdict that pays.


class Traces(NamedTuple):
    sequences: Sequences  # N contexts, J traces each.
    pays: Any  # [N, J]: whether the trace gave the verdict that raises the reward.
    weights: Any  # [N]


def usual_widths(verifier: LocalVerifier, gold: Gold | None) -> Widths:
    """Widths that hold nearly every batch. A term compiles anew for each shape."""
    if not gold:
        return NARROWEST
    sample = gold.cases[:WIDTH_SAMPLE]
    trunk, stems = forked(verifier.contexts(sample), len(sample), gold.labels.shape[1])
    return trunk.shape[-1], stems.shape[-1]


@struct.dataclass
class VerifierLoss(PassLoss):
    """−J_ver for a direct verifier. A reasoned one has `GrpoLoss`, rewarded where a trace's verdict is the label."""

    model: Decoder = struct.field(pytree_node=False)
    yes_no: tuple[int, int] = struct.field(pytree_node=False)

    def __call__(self, variables: Variables, batch: Contexts) -> tuple[jax.Array, Metrics]:
        logits = yes_logits(self.model, variables, batch.prompts, self.yes_no)
        return objective.verifier_loss(logits, batch.labels, batch.weights), {}


@struct.dataclass
class PartitionPenalty(PassLoss):
    """J_part for a direct verifier."""

    model: Decoder = struct.field(pytree_node=False)
    yes_no: tuple[int, int] = struct.field(pytree_node=False)
    penalty: str = struct.field(pytree_node=False)

    def __call__(self, variables: Variables, batch: Contexts) -> tuple[jax.Array, Metrics]:
        logits = yes_logits(self.model, variables, batch.prompts, self.yes_no)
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


def direct_term(
    loss: PassLoss, verifier: LocalVerifier, gold: Gold, weights: np.ndarray, shape: tuple[int, int], least: Widths
) -> Term:
    """A direct verifier's loss on labelled cases with weights [N, K], which are padded to `shape`."""

    def padded(values: np.ndarray) -> np.ndarray:
        padding = [(0, wanted - size) for wanted, size in zip(shape, values.shape, strict=True)]
        return np.pad(np.nan_to_num(values), padding).astype(np.float32)

    prompts = forked(verifier.contexts(gold.cases), *shape, least)
    batch = Contexts(prompts, padded(weights), padded(gold.labels))
    return Term(loss, in_passes(verifier.lm, batch, prompts.trunk_tokens))
