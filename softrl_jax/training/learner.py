"""The GRPO update that every recipe uses."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct

from softrl_jax.models.attention import Array
from softrl_jax.models.decoder import Decoder, Variables
from softrl_jax.objectives.grpo import Grpo, PolicyLoss, advantages, grpo_loss, token_weights
from softrl_jax.policy.distribution import Sampling
from softrl_jax.policy.scoring import Sequences, log_probs, log_probs_and_entropies
from softrl_jax.runtime.mesh import Mesh, build_sharded
from softrl_jax.training.optimizer import Metrics, Optimizer, State, split_batch


class Fixed(NamedTuple):
    """Weights that training reads and never changes."""

    frozen: Variables  # The base model under LoRA; empty otherwise.
    reference: Variables | None  # The trainable collections as the phase began. None when β = 0.


class Rollouts(NamedTuple):
    sequences: Sequences
    sampler_log_probs: jax.Array  # [B, G, T]
    rewards: jax.Array  # [B, G], NaN where missing. Or [B, G, S], for S equal spans of tokens that are scored apart.
    reference_log_probs: jax.Array | None = None  # [B, G, T]


class Prepared(NamedTuple):
    """What the loss needs. Every array has a first axis of trunks, along which the batch can be split."""

    sequences: Sequences
    sampler_log_probs: Array  # [B, G, T]
    advantages: Array  # [B, G], or [B, G, S] as the rewards are.
    weights: Array  # [B, G, T]: each token's share of the loss.
    shares: Array  # And of the metrics, which are means over tokens however the loss averages.
    old_log_probs: Array | None  # None while the weights are those that sampled.
    reference_log_probs: Array | None


@struct.dataclass
class Learner:
    model: Decoder = struct.field(pytree_node=False)
    max_new_tokens: int = struct.field(pytree_node=False)
    optimizer: Optimizer
    grpo: Grpo
    sampling: Sampling
    updates_per_batch: int = struct.field(pytree_node=False, default=1)
    policy_loss: PolicyLoss = struct.field(pytree_node=False, default=grpo_loss)

    @property
    def is_led_by_advantage(self) -> bool:
        """Whether a completion with no advantage adds nothing to the gradient. For the host, where β is a number."""
        return self.policy_loss is grpo_loss and not self.grpo.beta and self.grpo.entropy_coef is None

    def update(self, state: State, fixed: Fixed, rollouts: Rollouts, step: Any) -> tuple[State, Metrics]:
        """One GRPO step on scored rollouts, within one program. Text, which has a token budget, uses `passes`."""

        def once(state: State, _: None = None) -> tuple[State, Metrics]:
            return self.optimizer.update(state, lambda own, part: self.loss(fixed.frozen | own, part), batch, step)

        batch = self.prepare(fixed.frozen | state.trainable, rollouts)
        if self.updates_per_batch == 1:
            state, metrics = once(state)
        else:
            state, metrics = jax.lax.scan(once, state, length=self.updates_per_batch)
        rewards = jnp.nanmean(jnp.atleast_3d(rollouts.rewards), -1)
        return state, jax.tree.map(jnp.mean, metrics) | rollout_metrics(rewards, batch.sequences.mask.sum(-1))

    def score(self, variables: Variables, sequences: Sequences) -> jax.Array:
        """Log-probabilities [B, G, T], a micro-batch at a time."""
        of_part = functools.partial(log_probs, self.model, variables, sampling=self.sampling)
        if self.optimizer.micro_batches == 1:
            return of_part(sequences)
        parts = jax.lax.map(of_part, split_batch(sequences, self.optimizer.micro_batches))
        return parts.swapaxes(0, 1).reshape(-1, *parts.shape[2:])

    def score_reference(self, fixed: Fixed, sequences: Sequences) -> jax.Array | None:
        return None if fixed.reference is None else self.score(fixed.frozen | fixed.reference, sequences)

    def weigh(self, rewards: Array, mask: Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """What needs the whole batch: `Prepared`'s advantages, weights and shares."""
        rewards = jnp.asarray(rewards)
        known = jnp.atleast_3d(jnp.isfinite(rewards))
        counted = known.repeat(mask.shape[-1] // known.shape[-1], -1) & mask
        weights = token_weights(counted, self.grpo.average, self.max_new_tokens)
        # Each span is compared with the same span of the group's other completions.
        return advantages(rewards.swapaxes(1, -1), self.grpo.scale).swapaxes(1, -1), weights, token_weights(counted)

    def prepare(self, variables: Variables, rollouts: Rollouts) -> Prepared:
        sequences = rollouts.sequences
        weighed = self.weigh(rollouts.rewards, rollouts.sequences.mask)
        old = self.score(variables, sequences) if self.updates_per_batch > 1 else None
        return Prepared(sequences, rollouts.sampler_log_probs, *weighed, old, rollouts.reference_log_probs)

    def loss(self, variables: Variables, batch: Prepared) -> tuple[jax.Array, Metrics]:
        if self.grpo.entropy_coef is None:
            current = log_probs(self.model, variables, batch.sequences, self.sampling)
            entropies = None
        else:
            current, entropies = log_probs_and_entropies(self.model, variables, batch.sequences, self.sampling)
        # On-policy, π_old is the trainer's own figure and never the sampler's, so rounding cannot clip an update.
        old = jax.lax.stop_gradient(current) if batch.old_log_probs is None else jnp.asarray(batch.old_log_probs)
        reference = None if batch.reference_log_probs is None else jnp.asarray(batch.reference_log_probs)
        loss, by_token = self._policy_loss(current, old, reference, jnp.asarray(batch.advantages), batch.weights)
        by_token = {**by_token, "sampler_gap": jnp.abs(old - batch.sampler_log_probs), "entropy": -old}
        if entropies is not None:
            loss -= self.grpo.entropy_coef * (batch.shares * entropies).sum()
            by_token["entropy"] = entropies
        return loss, {name: (batch.shares * values).sum() for name, values in by_token.items()}

    def _policy_loss(
        self, current: jax.Array, old: jax.Array, reference: jax.Array | None, advantage: jax.Array, weights: Array
    ) -> tuple[jax.Array, Metrics]:
        """The loss takes each span that has an advantage of its own for a completion: [B, G·S, T / S]."""
        advantage = advantage.reshape(len(advantage), -1)
        shape = current.shape
        current, old, reference, by_span = jax.tree.map(
            lambda x: jnp.reshape(x, (*advantage.shape, -1)), (current, old, reference, weights)
        )
        found = self.policy_loss(current, old, reference, advantage, by_span, self.grpo)
        loss, metrics = found if isinstance(found, tuple) else (found, {})
        return loss, {name: jnp.broadcast_to(x, current.shape).reshape(shape) for name, x in metrics.items()}


def first_state(mesh: Mesh, optimizer: Optimizer, trainable: Variables, scales: Any = None) -> State:
    """A state that holds `trainable` itself, not a copy."""
    return build_sharded(mesh, _without_weights, optimizer, trainable, scales)._replace(trainable=trainable)


def _without_weights(optimizer: Optimizer, trainable: Variables, scales: Any) -> State:
    return optimizer.init(trainable, scales)._replace(trainable={})


def rollout_metrics(rewards: jax.Array, lengths: jax.Array) -> Metrics:
    """Both are [B, G]."""
    real = lengths > 0
    return {
        "reward": jnp.nanmean(rewards),
        "tied_groups": (advantages(rewards) == 0).all(-1).mean(where=real.any(-1)),
        "completion_length": lengths.mean(where=real),
        "tokens": lengths.sum().astype(jnp.float32),
    }


def imitation_loss(model: Decoder, variables: Variables, batch: tuple[Sequences, Any]) -> tuple[jax.Array, Metrics]:
    """Supervised cross-entropy on completions, given their `token_weights`."""
    sequences, weights = batch
    loss = -(weights * log_probs(model, variables, sequences, Sampling())).sum()
    return loss, {"tokens": (weights > 0).sum().astype(jnp.float32)}
