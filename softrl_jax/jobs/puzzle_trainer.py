"""A puzzle job on a mesh: its model, its data, the two phases, and the scoring of a model."""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from softrl_jax.jobs.base import Results
from softrl_jax.jobs.puzzle_data import PuzzleData, Split
from softrl_jax.models.config import ModelConfig
from softrl_jax.models.decoder import Variables
from softrl_jax.models.precision import snapshot
from softrl_jax.objectives.mixing import Mixture
from softrl_jax.policy.distribution import Sampling
from softrl_jax.policy.loading import decoder
from softrl_jax.policy.padding import round_up
from softrl_jax.runtime.digests import digest
from softrl_jax.runtime.mesh import Mesh, batch_sharding, batch_shards, build_sharded, to_devices, to_host
from softrl_jax.tasks import grid_answers, grid_rewards
from softrl_jax.tasks.grid_rewards import PuzzleReward
from softrl_jax.training import reuse
from softrl_jax.training.batches import shuffled_batches
from softrl_jax.training.device_phase import Member, device_phase
from softrl_jax.training.keys import step_key, step_seed
from softrl_jax.training.learner import Fixed, first_state
from softrl_jax.training.loop import Phase
from softrl_jax.training.optimizer import State
from softrl_jax.training.puzzle_steps import Batch, FineTuneStep, GrpoStep, PuzzlePolicy, sample_and_score
from softrl_jax.training.run_folder import checkpoints_of
from softrl_jax.training.settings import Compute, GrpoSettings, SupervisedSettings

SAMPLES_A_PUZZLE = 4
_EVALUATION_BATCH = 256
_SAMPLES_KEPT = 16
_measure_scales = jax.jit(GrpoStep.scales)


@dataclass(frozen=True)
class PuzzleSettings:
    """All that a puzzle job computes with. docs/config.md explains each value."""

    seed: int
    data: PuzzleData
    architecture: ModelConfig
    sft: SupervisedSettings
    sft_order: str
    grpo: GrpoSettings
    rewards: tuple[PuzzleReward, ...]
    mixture: Mixture
    compute: Compute
    log_every: int

    @property
    def fine_tuning(self) -> Hashable:
        """All but the data that the fine-tuned model depends on."""
        return self.seed, self.compute.dtype, self.architecture, self.sft, self.sft_order

    def steps(self, phase: str) -> int:
        return self.sft.steps if phase == "sft" else self.grpo.steps


class PuzzleTrainer:
    def __init__(self, settings: PuzzleSettings, mesh: Mesh) -> None:
        self.settings = settings
        self.mesh = mesh
        self.task = settings.data.task
        compute = settings.compute
        model = decoder(settings.architecture, mesh, compute.dtype, compute.remat, compute.attention)
        self.policy = PuzzlePolicy(model, self.task)

    @functools.cached_property
    def splits(self) -> dict[str, Split]:
        return self.settings.data.splits(self.settings.architecture.max_length, self.settings.compute.cache)

    @functools.cached_property
    def validation(self) -> Batch:
        return self._in_batches(self.splits["validation"].arrays)

    def sft_cache_entry(self) -> Path:
        """Keyed by the very tokens that are trained and validated on, whichever task or file they came from."""
        arrays = [self.task.spelling, *self.splits["train"].arrays, *self.splits["validation"].arrays]
        data = [digest(*map(np.ascontiguousarray, arrays)), [array.shape for array in arrays]]
        return reuse.cache_entry(self.settings.compute.cache, "sft", [repr(self.settings.fine_tuning), data])

    def sft_step(self) -> FineTuneStep:
        settings = self.settings
        return FineTuneStep(self.policy, settings.sft_order, settings.sft.optimizer, settings.seed)

    def grpo_step(self, answer_length: int) -> GrpoStep:
        settings = self.settings
        learner = settings.grpo.learner(self.policy.model, answer_length)
        return GrpoStep(
            self.policy, settings.rewards, settings.grpo.group_size, settings.mixture, learner, settings.seed
        )

    def random_state(self) -> State:
        return build_sharded(self.mesh, _random_state, self.sft_step())

    def stored_weights(self, folder: str, phase: str) -> tuple[int, Variables]:
        """The step and weights of a run's newest checkpoint of a phase."""
        return checkpoints_of(folder, phase).restore_weights(self.random_state().trainable)

    def sft_member(self) -> Member:
        batches = self._batches("sft", self.settings.sft.batch_size)
        return Member(self.sft_step(), self.random_state(), Fixed({}, None), batches)

    def grpo_member(self, variables: Variables) -> tuple[Member, Results]:
        """GRPO from the fine-tuned `variables`, and the scales it starts with."""
        settings = self.settings
        step = self.grpo_step(self.splits["train"].arrays.order.shape[1] * self.task.spelling.shape[-1])
        scales, floored = to_host(_measure_scales(step, variables, self.validation, 0))
        state = first_state(self.mesh, settings.grpo.optimizer, variables, scales)
        reference = snapshot(variables, settings.compute.dtype) if settings.grpo.objective.beta else None
        names = [reward.name for reward in settings.rewards]
        measured = dict(zip(names, scales.tolist(), strict=True))
        measured |= {f"{name}_floored": flag for name, flag in zip(names, floored.tolist(), strict=True)}
        return Member(step, state, Fixed({}, reference), self._batches("grpo", settings.grpo.prompts)), measured

    def phase(self, name: str, members: Sequence[Member]) -> tuple[Phase, State]:
        settings = self.settings
        return device_phase(
            members,
            self.validation,
            len(self.splits["validation"].arrays.order),
            self.mesh,
            settings.log_every,
            name=name,
            steps=settings.steps(name),
            checkpoint_every=settings.compute.checkpoint_every,
            evaluate_every=settings.compute.evaluate_every,
        )

    def score(
        self, variables: Variables, split: Split, trained_on: np.ndarray | None = None
    ) -> tuple[Results, list[dict[str, Any]]]:
        """A model's results on a split, and its first greedy answers. `trained_on` [N] marks what it has seen."""
        count = len(split.arrays.order)
        batches = self._in_batches(split.arrays)
        rewards = grid_rewards.reported(self.settings.rewards)

        def answer(samples: int, sampling: Sampling) -> tuple[np.ndarray, dict[str, np.ndarray]]:
            key = step_key(self.settings.seed, "test")
            ids, scores = to_host(sample_and_score(self.policy, rewards, variables, batches, samples, sampling, key))
            return ids[:count], {reward.name: scores[:count, :, index] for index, reward in enumerate(rewards)}

        ids, greedy = answer(1, Sampling(greedy=True))
        _, sampled = answer(SAMPLES_A_PUZZLE, self.settings.grpo.sampling)
        results = {
            "test_accuracy": _mean(greedy["solve"]),
            "sampled_accuracy": _mean(sampled["solve"]),
            "order_score": _mean(sampled["order"]),
            "greedy_order_score": _mean(greedy["order"]),
            **{reward.metric: _mean(sampled[reward.name]) for reward in rewards[2:]},
        }
        if trained_on is not None:
            results |= {"trained_on": int(trained_on.sum()), "unseen_accuracy": _mean(greedy["solve"][~trained_on])}
        cells, values = to_host(grid_answers.parse(self.task.spelling, jnp.asarray(ids[:_SAMPLES_KEPT, 0])))
        samples = [
            {
                "clues": self.task.describe(split.puzzles.clues[row]),
                "solution": split.puzzles.solution[row].reshape(self.task.shape),
                "solver_order": split.arrays.order[row],
                "cells": cells[row],
                "values": values[row],
                "rewards": {name: scores[row, 0] for name, scores in greedy.items()},
            }
            for row in range(len(cells))
        ]
        return results, samples

    def _batches(self, phase: str, size: int) -> Callable[[int], Batch]:
        arrays = self.splits["train"].arrays
        indices = shuffled_batches(len(arrays.order), size, step_seed(self.settings.seed, phase))

        def batch_at(step: int) -> Batch:
            rows = indices(step)
            return Batch(*(field[rows] for field in arrays))

        return batch_at

    def _in_batches(self, arrays: Batch) -> Batch:
        """[N, ...] -> [n, B, ...] on the devices, filled up from the start."""
        count = len(arrays.order)
        size = round_up(max(2, min(_EVALUATION_BATCH, count)), batch_shards(self.mesh))
        rows = np.arange(round_up(count, size)).reshape(-1, size) % count
        return to_devices(Batch(*(field[rows].astype(np.int32) for field in arrays)), batch_sharding(self.mesh, None))


def _random_state(step: FineTuneStep) -> State:
    return step.optimizer.init(step.policy.model.random_variables(step_key(step.seed, "weights")))


def _mean(scores: np.ndarray) -> float | None:
    """Over the answers to which a reward applies."""
    known = scores[np.isfinite(scores)]
    return float(known.mean()) if known.size else None
