"""Whole training steps for puzzles: pure, and on the device from the prompt to the new weights.

A step is a pytree whose leaves are its numeric settings and seed, so a sweep is `vmap` over stacked steps.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct

from softrl_jax.models.attention import PAD
from softrl_jax.models.decoder import Decoder, Variables
from softrl_jax.models.precision import cast_matrices
from softrl_jax.objectives.grpo import token_weights
from softrl_jax.objectives.mixing import bootstrapped_scales, mix
from softrl_jax.policy.distribution import Sampling
from softrl_jax.policy.sampler import Completions, Prompts, Sampler
from softrl_jax.policy.scoring import Sequences
from softrl_jax.tasks import grid, grid_answers
from softrl_jax.training.keys import step_key
from softrl_jax.training.learner import Fixed, Learner, Rollouts, imitation_loss
from softrl_jax.training.optimizer import Metrics, Optimizer, State


class Batch(NamedTuple):
    prompts: Any  # [B, P], padded on the left.
    solution: Any  # [B, cells]
    order: Any  # [B, S]: S is the most cells that any puzzle leaves to fill.


class Player(NamedTuple):
    """A model answering a task's puzzles."""

    model: Decoder
    task: grid.GridTask
    reward: Callable[..., jax.Array] = grid_answers.rewards

    def play(
        self, variables: Variables, batch: Batch, group_size: int, sampling: Sampling, key: jax.Array
    ) -> tuple[Completions, jax.Array]:
        """Unconstrained answers [B, G, T], and their solve and order rewards [B, G, 2]."""
        wanted = jnp.repeat(batch.order >= 0, self.task.spelling.shape[-1], -1)[:, None]
        sampler, prompts = Sampler(self.model, wanted.shape[-1]), Prompts.repeated(batch.prompts, group_size)
        completions = sampler.sample(cast_matrices(variables, self.model.dtype), prompts, sampling, key)
        completions = completions._replace(ids=jnp.where(wanted, completions.ids, PAD))
        return completions, self.reward(self.task.spelling, completions.ids, batch.solution, batch.order)


@functools.partial(jax.jit, static_argnums=(0, 3))
def play_all(
    player: Player, variables: Variables, batches: Batch, group_size: int, sampling: Sampling, key: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Answers [n·B, G, T] and rewards [n·B, G, 2] for batches [n, B, ...]."""

    def play(inputs: tuple[Batch, jax.Array]) -> tuple[jax.Array, jax.Array]:
        completions, rewards = player.play(variables, inputs[0], group_size, sampling, inputs[1])
        return completions.ids, rewards

    outputs = jax.lax.map(play, (batches, jax.random.split(key, len(batches.order))))
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), outputs)


@struct.dataclass
class FineTuneStep:
    player: Player = struct.field(pytree_node=False)
    solver_order: bool = struct.field(pytree_node=False)
    optimizer: Optimizer
    seed: Any

    def __call__(self, state: State, fixed: Fixed, validation: Batch, batch: Batch, step: Any) -> tuple[State, Metrics]:
        order = batch.order
        if not self.solver_order:
            noise = jax.random.uniform(step_key(self.seed, "sft", step), order.shape)
            order = jnp.take_along_axis(order, jnp.argsort(noise + (order < 0)), -1)
        answers = grid_answers.spell(self.player.task.spelling, batch.solution, order)[:, None]
        sequences = Sequences.unpacked(Prompts.repeated(batch.prompts, 1), answers)
        loss = functools.partial(imitation_loss, self.player.model)
        return self.optimizer.update(state, loss, (sequences, token_weights(sequences.mask)), step)


@struct.dataclass
class GrpoStep:
    player: Player = struct.field(pytree_node=False)
    group_size: int = struct.field(pytree_node=False)
    refresh_every: int = struct.field(pytree_node=False)
    normalize_each: bool = struct.field(pytree_node=False)
    learner: Learner
    solve_weight: Any
    seed: Any

    def __call__(self, state: State, fixed: Fixed, validation: Batch, batch: Batch, step: Any) -> tuple[State, Metrics]:
        if self.refresh_every:
            due = (step > 0) & (step % self.refresh_every == 0)
            scales = jax.lax.cond(due, lambda: self.scales(state.trainable, validation, step)[0], lambda: state.scales)
            state = state._replace(scales=scales)
        key = step_key(self.seed, "grpo", step)
        completions, components = self.player.play(state.trainable, batch, self.group_size, self.learner.sampling, key)
        weights = jnp.stack([self.solve_weight, 1 - self.solve_weight])
        rewards = mix(components, weights if self.normalize_each else weights * state.scales, self.normalize_each)
        sequences = Sequences.unpacked(Prompts.repeated(batch.prompts, self.group_size), completions.ids)
        rollouts = Rollouts(sequences, completions.log_probs, rewards, self.learner.score_reference(fixed, sequences))
        state, metrics = self.learner.update(state, fixed, rollouts, step)
        solve, order = components.mean((0, 1))
        extras = {"solve": solve, "order": order, "solve_scale": state.scales[0], "order_scale": state.scales[1]}
        return state, metrics | extras

    def scales(self, variables: Variables, validation: Batch, step: Any) -> tuple[jax.Array, jax.Array]:
        """The bootstrapped scales [2], from samples at the training temperature, and which means were floored."""
        key = step_key(self.seed, "scales", step)
        rewards = play_all(self.player, variables, validation, self.group_size, self.learner.sampling, key)[1]
        return bootstrapped_scales(rewards)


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
