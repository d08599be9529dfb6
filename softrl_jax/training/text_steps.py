"""Training steps for text. GRPO samples on the device, rewards on the host, and updates on the device."""

import functools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from softrl_jax.errors import UserError
from softrl_jax.mesh import to_host
from softrl_jax.models.attention import PAD
from softrl_jax.models.decoder import Decoder, Variables
from softrl_jax.models.precision import snapshot
from softrl_jax.policy.language_model import LanguageModel
from softrl_jax.policy.padding import Ids, bucket, packed, pad_left, pad_right
from softrl_jax.policy.sampler import Completions, Prompts
from softrl_jax.policy.scoring import Sequences
from softrl_jax.training.keys import step_key
from softrl_jax.training.learner import Fixed, Learner, Rollouts, SideLoss, imitation_loss
from softrl_jax.training.optimizer import Metrics, Optimizer, State, compiled_update

_score_reference = jax.jit(Learner.score_reference)


class Round(NamedTuple):
    """One step's samples, for the reward to judge."""

    step: int
    indices: np.ndarray  # [B]: which prompts.
    ids: np.ndarray  # [B, G, T]
    texts: list[str]  # B·G, prompt by prompt.
    variables: Variables  # The policy that wrote them.


class Judged(NamedTuple):
    rewards: np.ndarray  # [B, G], NaN where missing.
    metrics: Metrics
    side_loss: Any = None  # Added to the GRPO loss in the same update. See `Learner.update`.


def for_inference(model: Any, frozen: Variables, trainable: Variables) -> Variables:
    return frozen | (trainable if model.dtype == "float32" else snapshot(trainable, model.dtype))


@dataclass
class TextStep:
    """`Phase.advance` for a language model."""

    policy: LanguageModel
    learner: Learner
    fixed: Fixed
    prompts: Sequence[Ids]
    indices_at: Callable[[int], np.ndarray]
    group_size: int
    seed: int
    judge: Callable[[Round], Judged]
    # Sees each micro-batch as it is sampled, so that a remote judge can start while the next one samples.
    preview: Callable[[Round], None] | None = None
    _update: Any = field(default=None, init=False)

    def __call__(self, state: State, step: int, stop: int) -> tuple[State, Metrics]:
        clock = [time.perf_counter()]
        indices = self.indices_at(step)
        variables = for_inference(self.policy.model, self.fixed.frozen, state.trainable)
        prompts, completions, texts = self._sample(variables, indices, step)
        sequences = self.policy.place(packed(prompts, completions.ids))
        clock.append(time.perf_counter())

        reference = _score_reference(self.learner, self.fixed, sequences)  # The device does this as the host judges.
        real = np.flatnonzero(prompts.stems[:, 0, 0] != PAD)
        judged = self.judge(Round(step, indices, completions.ids[real], texts, variables))
        if np.isnan(judged.rewards).all():
            raise UserError(f"every reward of step {step + 1} is missing, so there is nothing to learn from")
        del variables
        clock.append(time.perf_counter())

        rewards = np.full(completions.ids.shape[:2], np.nan, np.float32)
        rewards[real] = judged.rewards
        sampler_log_probs = completions.log_probs[..., : sequences.slots.shape[-1]]
        rollouts = Rollouts(sequences, self.policy.place(sampler_log_probs), self.policy.place(rewards), reference)
        self._update = self._update or compiled_update(Learner.update, state)
        fixed = self.fixed._replace(reference=None)
        state, metrics = jax.block_until_ready(
            self._update(self.learner, state, fixed, rollouts, step, judged.side_loss)
        )
        clock.append(time.perf_counter())

        split = dict(zip(("sampling_seconds", "judging_seconds", "updating_seconds"), np.diff(clock), strict=True))
        finished = np.isin(completions.ids[real], self.policy.chat.stop_ids).any(-1).mean()
        missing = np.isnan(judged.rewards).mean()
        return state, metrics | judged.metrics | split | {"finished": finished, "missing_rewards": missing}

    @functools.cached_property
    def _longest(self) -> int:
        return max(map(len, self.prompts))

    def _sample(self, variables: Variables, indices: np.ndarray, step: int) -> tuple[Prompts, Completions, list[str]]:
        """A micro-batch at a time, which bounds the cache. Each is filled up with padding rows to suit the mesh."""
        parts = np.array_split(indices, self.learner.optimizer.micro_batches)
        width = bucket(max(len(self.prompts[index]) for index in indices), self._longest // 2, max(self._longest, 2))
        batches, texts = [], []
        for number, part in enumerate(parts):
            ids = pad_left([self.prompts[index] for index in part], self.policy.rows_for(len(parts[0])), width)
            prompts = Prompts.repeated(ids, self.group_size)
            key = jax.random.fold_in(step_key(self.seed, "grpo", step), number)
            completions = self.policy.complete(
                variables, prompts, self.learner.max_new_tokens, self.learner.sampling, key
            )
            batches.append((prompts, completions))
            if len(part):
                new_texts = self.policy.chat.decode(completions.ids[: len(part)])
                texts += new_texts
                if self.preview:
                    self.preview(Round(step, part, completions.ids[: len(part)], new_texts, variables))
        prompts, completions = jax.tree.map(lambda *arrays: np.concatenate(arrays), *batches)
        return prompts, completions, texts


@struct.dataclass
class Teacher:
    """Supervised updates: imitation of given completions, a side loss, or both."""

    model: Decoder = struct.field(pytree_node=False)
    optimizer: Optimizer

    def update(
        self, state: State, frozen: Variables, imitated: Any, step: Any, side_loss: SideLoss | None
    ) -> tuple[State, Metrics]:
        def loss(trainable: Variables, batch: Any) -> tuple[jax.Array, Metrics]:
            variables = frozen | trainable
            value, metrics = imitation_loss(self.model, variables, batch[0]) if imitated else (jnp.zeros(()), {})
            return side_loss.join(value, metrics, variables, batch[1]) if side_loss else (value, metrics)

        batch = imitated, side_loss.prepare(frozen | state.trainable) if side_loss else None
        return self.optimizer.update(state, loss, batch, step)

    def stepper(self, frozen: Variables, lesson_at: Callable[[int], tuple[Any, SideLoss | None]], state: State) -> Any:
        """`Phase.advance`, where lesson_at(step) gives an `imitation_batch` or None, and a side loss or None."""
        update = compiled_update(Teacher.update, state)

        def advance(state: State, start: int, stop: int) -> tuple[State, Metrics]:
            history = []
            for step in range(start, stop):
                imitated, side_loss = lesson_at(step)
                state, metrics = update(self, state, frozen, imitated, step, side_loss)
                history.append(metrics)
            return state, jax.tree.map(lambda *values: np.mean(values), *to_host(history))

        return advance


def imitation_batch(
    lm: LanguageModel, prompts: Sequence[Ids], replies: Sequence[Ids], multiple: int, weights: Any = None
) -> tuple[Sequences, Any]:
    """A batch for `imitation_loss`: the mean over tokens, or with `weights` [N] the weighted sum over replies."""
    count = lm.rows_for(bucket(len(prompts), 1), multiple)
    ids = pad_right(replies, count, bucket(max(map(len, replies)), 4))[:, None]
    sequences = packed(Prompts.repeated(pad_left(prompts, count, bucket(max(map(len, prompts)))), 1), ids)
    shares = 1 / sequences.mask.sum() if weights is None else np.pad(weights, (0, count - len(prompts)))[:, None, None]
    return lm.place((sequences, (sequences.mask * shares).astype(np.float32)))
