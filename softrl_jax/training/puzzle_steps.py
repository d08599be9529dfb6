"""Whole training steps for puzzles: pure, and on the device from the prompt to the new weights.

A step is a pytree whose leaves are its numeric settings and seed, so a sweep is `vmap` over stacked steps.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct

from softrl_jax.models.attention import PAD
from softrl_jax.models.decoder import Caches, Decoder, Variables
from softrl_jax.objectives import any_order
from softrl_jax.objectives.grpo import token_weights
from softrl_jax.objectives.mixing import Mixture, bootstrapped_scales
from softrl_jax.policy.distribution import Sampling
from softrl_jax.policy.sampler import Completions, Prompts, sample
from softrl_jax.policy.scoring import FirstPass, Sequences
from softrl_jax.tasks import grid_answers, grid_rewards
from softrl_jax.tasks.grid import GridTask, Puzzles, names_cell_first
from softrl_jax.tasks.grid_rewards import Answers, PuzzleReward
from softrl_jax.training.keys import step_key
from softrl_jax.training.learner import Fixed, Learner, Rollouts, imitation_loss
from softrl_jax.training.optimizer import Metrics, Optimizer, State


class Batch(NamedTuple):
    prompts: Any  # [B, P], padded on the left.
    solution: Any  # [B, cells]
    order: Any  # [B, S]: S is the most cells that any puzzle leaves to fill.
    clues: Any  # [B, ...], for rewards. The compiler drops them if none reads them.


class PuzzlePolicy(NamedTuple):
    """A model that answers a task's puzzles."""

    model: Decoder
    task: GridTask

    def sample(
        self,
        variables: Variables,
        batch: Batch,
        group_size: int,
        sampling: Sampling,
        key: jax.Array,
        caches: Caches = None,
    ) -> Completions:
        """Unconstrained answers [B, G, T], each as long as its puzzle needs."""
        wanted = jnp.repeat(batch.order >= 0, self.task.spelling.shape[-1], -1)[:, None]
        prompts = Prompts.repeated(batch.prompts, group_size)
        completions = sample(self.model, variables, prompts, wanted.shape[-1], sampling, key, caches)
        return completions._replace(ids=jnp.where(wanted, completions.ids, PAD))


def read_answers(task: GridTask, ids: jax.Array, batch: Batch) -> Answers:
    return Answers.read(task.spelling, ids, Puzzles(batch.clues, batch.solution, batch.order))


def score_answers(task: GridTask, rewards: tuple[PuzzleReward, ...], ids: jax.Array, batch: Batch) -> jax.Array:
    """[B, G, C] for answers [B, G, T]."""
    return grid_rewards.score(rewards, read_answers(task, ids, batch))


@functools.partial(jax.jit, static_argnums=(0, 1, 4))
def sample_and_score(
    policy: PuzzlePolicy,
    rewards: tuple[PuzzleReward, ...],
    variables: Variables,
    batches: Batch,
    group_size: int,
    sampling: Sampling,
    key: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """Answers [n·B, G, T] and rewards [n·B, G, C] for batches [n, B, ...]."""

    def of_batch(inputs: tuple[Batch, jax.Array]) -> tuple[jax.Array, jax.Array]:
        batch, key = inputs
        ids = policy.sample(variables, batch, group_size, sampling, key).ids
        return ids, score_answers(policy.task, rewards, ids, batch)

    outputs = jax.lax.map(of_batch, (batches, jax.random.split(key, len(batches.order))))
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), outputs)


@struct.dataclass
class FineTuneStep:
    policy: PuzzlePolicy = struct.field(pytree_node=False)
    order: str = struct.field(pytree_node=False)  # Of the cells: "solver", "random", or "any" for all orders at once.
    optimizer: Optimizer
    seed: Any

    def __call__(self, state: State, fixed: Fixed, validation: Batch, batch: Batch, step: Any) -> tuple[State, Metrics]:
        if self.order != "solver":
            noise = jax.random.uniform(step_key(self.seed, "sft", step), batch.order.shape)
            shuffle = jnp.argsort(noise + (batch.order < 0))  # The padding stays last.
            batch = batch._replace(order=jnp.take_along_axis(batch.order, shuffle, -1))
        answers = grid_answers.spell(self.policy.task.spelling, batch.solution, batch.order)[:, None]
        sequences = Sequences.unpacked(Prompts.repeated(batch.prompts, 1), answers)
        weights = token_weights(sequences.mask)
        if self.order == "any":
            return self.optimizer.update(state, self._any_order_loss, (sequences, weights, batch), step)
        loss = functools.partial(imitation_loss, self.policy.model)
        return self.optimizer.update(state, loss, (sequences, weights), step)

    def _any_order_loss(
        self, variables: Variables, inputs: tuple[Sequences, jax.Array, Batch]
    ) -> tuple[jax.Array, Metrics]:
        sequences, weights, batch = inputs
        model = self.policy.model
        spelling = self.policy.task.spelling
        moves = jnp.maximum(sequences.targets, 0).reshape(*batch.order.shape, -1)
        logits = model.logits(variables, model.hidden(variables, sequences.layout)[0]).reshape(*moves.shape, -1)
        shares = any_order.open_shares(batch.order >= 0)
        losses = any_order.next_move_loss(logits, moves, shares)
        if names_cell_first(spelling):
            cells = jnp.maximum(batch.order, 0)
            values = jnp.take_along_axis(batch.solution, cells, -1)
            losses += any_order.open_values_loss(logits, jnp.asarray(spelling)[cells, :, -1], values, shares)
        return (weights * losses.reshape(weights.shape)).sum(), {"tokens": (weights > 0).sum().astype(jnp.float32)}


@struct.dataclass
class GrpoStep:
    policy: PuzzlePolicy = struct.field(pytree_node=False)
    rewards: tuple[PuzzleReward, ...] = struct.field(pytree_node=False)
    group_size: int = struct.field(pytree_node=False)
    mixture: Mixture
    learner: Learner
    seed: Any

    def __call__(self, state: State, fixed: Fixed, validation: Batch, batch: Batch, step: Any) -> tuple[State, Metrics]:
        if self.mixture.refresh_every:
            due = (step > 0) & (step % self.mixture.refresh_every == 0)
            scales = jax.lax.cond(due, lambda: self.scales(state.trainable, validation, step)[0], lambda: state.scales)
            state = state._replace(scales=scales)
        key = step_key(self.seed, "grpo", step)
        learner = self.learner
        prompts = Prompts.repeated(batch.prompts, self.group_size)
        first_pass = None
        if learner.updates_per_batch == learner.optimizer.micro_batches == 1:
            first_pass = FirstPass.over(learner.model, state.trainable, prompts, learner.max_new_tokens)
        caches = first_pass.caches if first_pass else None
        completions = self.policy.sample(state.trainable, batch, self.group_size, learner.sampling, key, caches)
        answers = read_answers(self.policy.task, completions.ids, batch)
        reported = grid_rewards.reported(self.rewards)
        scores = {reward.name: reward(answers) for reward in reported}
        components = grid_rewards.by_move([scores[reward.name] for reward in self.rewards], answers)
        rewards = jax.vmap(self.mixture, (2, None), 2)(components, state.scales)

        sequences = Sequences.unpacked(prompts, completions.ids)
        reference = learner.score_reference(fixed, sequences)
        sequences = sequences.continuing(first_pass) if first_pass else sequences
        state, metrics = learner.update(
            state, fixed, Rollouts(sequences, completions.log_probs, rewards, reference), step
        )
        of_answers = grid_rewards.by_answer(list(scores.values()), answers)
        means = of_answers.mean((0, 1), where=jnp.isfinite(of_answers))
        metrics |= {reward.metric: mean for reward, mean in zip(reported, means, strict=True)}
        metrics |= {f"{reward.name}_scale": scale for reward, scale in zip(self.rewards, state.scales, strict=True)}
        return state, metrics

    def scales(self, variables: Variables, validation: Batch, step: Any) -> tuple[jax.Array, jax.Array]:
        """The bootstrapped scales [C], from samples at the training temperature, and which means were floored."""
        key = step_key(self.seed, "scales", step)
        sampling = self.learner.sampling
        _, scores = sample_and_score(self.policy, self.rewards, variables, validation, self.group_size, sampling, key)
        return bootstrapped_scales(scores)


def take_steps(
    step_function: Any, state: State, fixed: Fixed, validation: Batch, batches: Batch, start: Any, stop: Any
) -> tuple[State, Metrics]:
    """Steps [start, stop) on batches [n, B, ...], and their mean metrics. Traced bounds let one program do any span."""

    def step_once(state: State, step: Any) -> tuple[State, Metrics]:
        return step_function(state, fixed, validation, jax.tree.map(lambda x: x[step - start], batches), step)

    def body(step: Any, carry: tuple[State, Metrics]) -> tuple[State, Metrics]:
        state, metrics = traced(carry[0], step)
        return state, jax.tree.map(lambda total, value: total + value / (stop - start), carry[1], metrics)

    traced = jax.jit(step_once)
    zeros = {name: jnp.zeros(()) for name in traced.eval_shape(state, start)[1]}
    return jax.lax.fori_loop(start, stop, body, (state, zeros))
