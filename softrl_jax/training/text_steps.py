"""The GRPO step for text: sample on the device, reward on the host, update on the device."""

import functools
import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np

from softrl_jax.errors import UserError
from softrl_jax.models.attention import PAD
from softrl_jax.models.decoder import Decoder, Variables
from softrl_jax.models.precision import snapshot
from softrl_jax.policy.language_model import LanguageModel
from softrl_jax.policy.padding import Ids, bucket, packed, pad_left
from softrl_jax.policy.sampler import Completions, Prompts
from softrl_jax.training.keys import step_key
from softrl_jax.training.learner import Fixed, Learner, Rollouts
from softrl_jax.training.optimizer import Metrics, State, compiled_update

MAX_UNREWARDED_STEPS = 10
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


def for_inference(model: Decoder, frozen: Variables, trainable: Variables) -> Variables:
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
    _unrewarded: int = field(default=0, init=False)  # Steps in a row.

    def __call__(self, state: State, step: int, stop: int) -> tuple[State, Metrics]:
        clock = [time.perf_counter()]
        variables = for_inference(self.policy.model, self.fixed.frozen, state.trainable)
        key = step_key(self.seed, "grpo", step)
        prompts, completions, samples = self.sample(variables, self.indices_at(step), step, key)
        sequences = self.policy.place(packed(prompts, completions.ids))
        clock.append(time.perf_counter())

        reference = _score_reference(self.learner, self.fixed, sequences)  # The device does this as the host judges.
        judged = self.judge(samples)
        self._note_if_unrewarded(judged.rewards, step)
        finished = self.policy.chat.finished(samples.ids).mean()
        del variables, samples  # The update needs their memory.
        clock.append(time.perf_counter())

        rewards = np.full(completions.ids.shape[:2], np.nan, np.float32)
        rewards[prompts.stems[:, 0, 0] != PAD] = judged.rewards
        sampler_log_probs = completions.log_probs[..., : sequences.slots.shape[-1]]
        rollouts = Rollouts(sequences, self.policy.place(sampler_log_probs), self.policy.place(rewards), reference)
        self._update = self._update or compiled_update(Learner.update, state)
        fixed = self.fixed._replace(reference=None)
        state, metrics = self._update(self.learner, state, fixed, rollouts, step, judged.side_loss)
        jax.block_until_ready(state)
        clock.append(time.perf_counter())

        split = dict(zip(("sampling_seconds", "judging_seconds", "updating_seconds"), np.diff(clock), strict=True))
        missing = np.isnan(judged.rewards).mean()
        return state, metrics | judged.metrics | split | {"finished": finished, "missing_rewards": missing}

    def _note_if_unrewarded(self, rewards: np.ndarray, step: int) -> None:
        """One such step may be bad luck in the prompts, and stopping on it would stop every resume there too."""
        self._unrewarded = self._unrewarded + 1 if np.isnan(rewards).all() else 0
        if self._unrewarded >= MAX_UNREWARDED_STEPS:
            raise UserError(f"every reward of the last {self._unrewarded} steps is missing, so nothing can be learnt")
        if self._unrewarded:
            logging.getLogger(__name__).warning("every reward of step %d is missing", step + 1)

    @functools.cached_property
    def _widths(self) -> tuple[int, int]:
        """The least and the most that prompts are padded to. Widths below the median would seldom repay compiling."""
        lengths = list(map(len, self.prompts))
        return max(int(np.median(lengths)), 2), max(*lengths, 2)

    def sample(
        self, variables: Variables, indices: np.ndarray, step: int, key: jax.Array
    ) -> tuple[Prompts, Completions, Round]:
        """A micro-batch at a time, which bounds the cache. Each is filled up with padding rows to suit the mesh."""
        parts, learner = np.array_split(indices, self.learner.optimizer.micro_batches), self.learner
        width = bucket(max(len(self.prompts[index]) for index in indices), *self._widths)
        batches, rounds = [], []
        for number, part in enumerate(parts):
            ids = pad_left([self.prompts[index] for index in part], self.policy.rows_for(len(parts[0])), width)
            prompts, part_key = Prompts.repeated(ids, self.group_size), jax.random.fold_in(key, number)
            completions = self.policy.complete(variables, prompts, learner.max_new_tokens, learner.sampling, part_key)
            batches.append((prompts, completions))
            real = completions.ids[: len(part)]
            rounds.append(Round(step, part, real, self.policy.chat.decode(real), variables))
            if self.preview:
                self.preview(rounds[-1])
        prompts, completions = jax.tree.map(lambda *arrays: np.concatenate(arrays), *batches)
        texts = [text for part in rounds for text in part.texts]
        ids = np.concatenate([part.ids for part in rounds])
        return prompts, completions, Round(step, indices, ids, texts, variables)
