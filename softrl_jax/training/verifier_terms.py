"""The verifier's terms of the joint objective, as side losses: one for direct verifiers, one for reasoned ones."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct

from softrl_jax.models.decoder import Decoder, Variables
from softrl_jax.objectives import self_verification as objectives
from softrl_jax.policy.sampler import Prompts
from softrl_jax.policy.scoring import Sequences, log_probs, yes_logits
from softrl_jax.training.learner import Learner, Rollouts
from softrl_jax.training.optimizer import Metrics


class Contexts(NamedTuple):
    prompts: Prompts  # N responses, K items each.
    weights: Any  # [N, K]
    labels: Any = None  # [N, K]


class Traces(NamedTuple):
    sequences: Sequences  # N contexts, J traces each.
    says_yes: Any  # [N, J]
    weights: Any  # [N]


@struct.dataclass
class _Terms:
    verifier_weight: Any
    partition_weight: Any
    penalty: str = struct.field(pytree_node=False)

    def _join(self, loss: jax.Array, metrics: Metrics, verifier: Any, penalty: Any) -> tuple[jax.Array, Metrics]:
        terms = {"generator_loss": loss, "verifier_loss": verifier, "partition_penalty": penalty}
        return objectives.joint_loss(*terms.values(), self.verifier_weight, self.partition_weight), metrics | terms


@struct.dataclass
class DirectTerms(_Terms):
    model: Decoder = struct.field(pytree_node=False)
    yes_no: tuple[int, int] = struct.field(pytree_node=False)
    labelled: Contexts | None
    partition: Contexts | None

    def prepare(self, variables: Variables) -> Any:
        return self.labelled, self.partition

    def join(self, loss: jax.Array, metrics: Metrics, variables: Variables, batch: Any) -> tuple[jax.Array, Metrics]:
        (labelled, partition), verifier, penalty = batch, jnp.zeros(()), jnp.zeros(())
        if labelled:
            logits = yes_logits(self.model, variables, labelled.prompts, self.yes_no)
            verifier = objectives.verifier_loss(logits, labelled.labels, labelled.weights)
        if partition:
            logits = yes_logits(self.model, variables, partition.prompts, self.yes_no)
            penalty = objectives.partition_penalty(logits, partition.weights, self.penalty)
        return self._join(loss, metrics, verifier, penalty)


@struct.dataclass
class ReasonedTerms(_Terms):
    learner: Learner  # With the verifier's temperature and length.
    labelled: Rollouts | None  # Rewarded where the verdict equals the label.
    partition: Traces | None

    def prepare(self, variables: Variables) -> Any:
        return self.labelled and self.learner.prepare(variables, self.labelled), self.partition

    def join(self, loss: jax.Array, metrics: Metrics, variables: Variables, batch: Any) -> tuple[jax.Array, Metrics]:
        (labelled, partition), verifier, penalty = batch, jnp.zeros(()), jnp.zeros(())
        if labelled:
            verifier = self.learner.loss(variables, labelled)[0]
        if partition:
            totals = log_probs(self.learner.model, variables, partition.sequences, self.learner.sampling).sum(-1)
            penalty = objectives.traced_partition_penalty(totals, partition.says_yes, partition.weights, self.penalty)
        return self._join(loss, metrics, verifier, penalty)
