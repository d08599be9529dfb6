"""The GRPO step for text: sample on the device, reward on the host, update on the device."""

import functools
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
from flax import struct

from softrl_jax.data.examples import Example
from softrl_jax.models.attention import PAD
from softrl_jax.models.decoder import Variables
from softrl_jax.policy.chat import Reply
from softrl_jax.policy.language_model import LanguageModel
from softrl_jax.policy.padding import bucket, pad_left, pad_right
from softrl_jax.policy.sampler import Completions, Prompts
from softrl_jax.policy.scoring import log_probs
from softrl_jax.runtime.mesh import to_host
from softrl_jax.training.keys import step_key
from softrl_jax.training.learner import Fixed, Learner, Prepared, rollout_metrics
from softrl_jax.training.optimizer import Metrics, State
from softrl_jax.training.passes import PackedGroups, PassLoss, Term, Updater, in_passes

TRAINING = "grpo"
_log_probs = jax.jit(log_probs, static_argnums=0)
_weigh = jax.jit(Learner.weigh)
_rollout_metrics = jax.jit(rollout_metrics)


class Samples(NamedTuple):
    """G replies to each of B prompts, for the rewards to score."""

    examples: Sequence[Example]  # [B]
    replies: Sequence[Sequence[Reply]]  # [B][G]
    variables: Variables  # The policy, as the sampler holds it.
    step: int
    purpose: str = TRAINING  # Or what else they are for: "held out", "validation" or "scales".

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.replies), len(self.replies[0])

    def pairs(self) -> Iterator[tuple[Example, Reply]]:
        """All B·G of them, prompt by prompt."""
        return ((example, reply) for example, group in zip(self.examples, self.replies, strict=True) for reply in group)


class Rewarded(NamedTuple):
    rewards: np.ndarray  # [B, G], NaN where missing.
    metrics: Metrics
    side_terms: Sequence[Term] = ()  # Added to the GRPO loss in the same update.
    masked: np.ndarray | None = None  # [B, G]: replies that count in their group's advantages, but not in the loss.


class StepRewards(Protocol):
    def preview(self, samples: Samples, whole: bool) -> None:
        """Sees samples, or a part of them, before their rewards are asked for, so that a remote judge can start."""

    def reward(self, samples: Samples) -> Rewarded: ...


@struct.dataclass
class GrpoLoss(PassLoss):
    learner: Learner

    def __call__(self, variables: Variables, batch: Prepared) -> tuple[jax.Array, Metrics]:
        return self.learner.loss(variables, batch)

    def before_updates(self, variables: Variables, batch: Prepared) -> Prepared:
        if batch.old_log_probs is not None:
            return batch
        return batch._replace(
            old_log_probs=log_probs(self.learner.model, variables, batch.sequences, self.learner.sampling)
        )


def grpo_term(
    learner: Learner,
    groups: PackedGroups,
    completions: Completions,
    rewards: np.ndarray,
    reference_log_probs: np.ndarray | None = None,
    stale: bool = False,
    masked: np.ndarray | None = None,
) -> Term:
    """For completions [B, G, T]. `stale` ones came from earlier weights, so their ratio is to the sampler's."""
    mask = completions.ids != PAD
    if masked is not None:
        mask &= ~masked[..., None]
    advantages, weights, shares = map(groups.arranged, to_host(_weigh(learner, rewards.astype(np.float32), mask)))
    sampled = groups.arranged(completions.log_probs)
    batch = Prepared(
        groups.sequences, sampled, advantages, weights, shares, sampled if stale else None, reference_log_probs
    )
    return Term(GrpoLoss(learner), batch, groups.sequences.trunk_tokens)


def _unseen(samples: Samples, whole: bool) -> None:
    """In place of a preview."""


@dataclass
class GroupSampler:
    """Samples groups as a training step does."""

    lm: LanguageModel
    learner: Learner
    examples: Sequence[Example]
    group_size: int

    def prompts(self, indices: np.ndarray) -> Prompts:
        ids = [self.examples[index].ids for index in indices]
        return Prompts.repeated(pad_left(ids, len(ids), bucket(max(map(len, ids)), *self._widths)), self.group_size)

    def samples(self, indices: np.ndarray, ids: np.ndarray, variables: Variables, step: int) -> Samples:
        examples = [self.examples[index] for index in indices]
        replies = [self.lm.chat.replies(example.ids, rows) for example, rows in zip(examples, ids, strict=True)]
        return Samples(examples, replies, variables, step)

    def sample(
        self,
        variables: Variables,
        indices: np.ndarray,
        step: int,
        key: jax.Array,
        preview: Callable[[Samples, bool], None] = _unseen,
    ) -> tuple[Completions, Samples]:
        learner, parts, replies = self.learner, [], list[Sequence[Reply]]()
        request = learner.max_new_tokens, learner.sampling, jax.random.fold_in(key, 0), learner.optimizer.micro_batches
        for trunks, completions in self.lm.complete_in_parts(variables, self.prompts(indices), *request):
            completions = completions._replace(ids=self.lm.chat.cut_at_stop_strings(completions.ids))
            part = self.samples(indices[trunks], completions.ids, variables, step)
            preview(part, False)
            parts.append(completions)
            replies += part.replies
        return Completions.joined(parts), Samples([self.examples[index] for index in indices], replies, variables, step)

    @functools.cached_property
    def _widths(self) -> tuple[int, int]:
        """The least and the most that prompts are padded to. Widths below the median would seldom repay compiling."""
        lengths = [len(example.ids) for example in self.examples]
        return max(int(np.median(lengths)), 2), max(*lengths, 2)


@dataclass
class TextStep:
    """`Phase.advance` for a language model.

    With `overlap`, each step samples the next step's batch before it waits for its own rewards, so the devices work
    while a remote judge does. That batch is one update stale when it is learnt from, and is checkpointed in `memory`.
    """

    sampler: GroupSampler
    fixed: Fixed
    indices_at: Callable[[int], np.ndarray]
    seed: int
    rewards: StepRewards
    overlap: bool = False
    steps: int = 0
    memory: dict[str, Any] = field(default_factory=dict)
    _updater: Updater | None = field(default=None, init=False)

    def __call__(self, state: State, step: int, stop: int) -> tuple[State, Metrics]:
        lm, learner, clock = self.sampler.lm, self.sampler.learner, [time.perf_counter()]
        variables, indices = lm.for_sampling(self.fixed.frozen | state.trainable), self.indices_at(step)
        if stale := "ahead" in self.memory:
            completions = _from_lists(self.memory["ahead"], self.sampler.group_size, learner.max_new_tokens)
            samples = self.sampler.samples(indices, completions.ids, variables, step)
            self.rewards.preview(samples, True)  # After a resume, the judge has yet to see them.
        else:
            completions, samples = self._sample(variables, step)
        ahead = self._sample(variables, step + 1)[0] if self.overlap else None
        groups = PackedGroups.of(self.sampler.prompts(indices), completions.ids, lm.budget.update_tokens)
        clock.append(time.perf_counter())

        reference = self._reference_passes(groups)  # The device does this as the host judges.
        rewarded = self.rewards.reward(samples)
        finished = np.mean([reply.finished for _, reply in samples.pairs()])
        del variables, samples  # The update needs their memory.
        clock.append(time.perf_counter())

        reference_log_probs = np.concatenate(to_host(reference))[: len(groups.sources)] if reference else None
        terms = [
            grpo_term(learner, groups, completions, rewarded.rewards, reference_log_probs, stale, rewarded.masked),
            *rewarded.side_terms,
        ]
        self._updater = self._updater or Updater(lm, learner.optimizer, self.fixed.frozen, state)
        state, metrics = self._updater(state, terms, step, learner.updates_per_batch)
        if ahead:
            self.memory["ahead"] = _as_lists(ahead)
        clock.append(time.perf_counter())

        if side := sum(term.weight * metrics[term.name] for term in rewarded.side_terms):
            metrics["generator_loss"] = metrics["loss"] - side
        metrics |= _rollout_metrics(rewarded.rewards.astype(np.float32), (completions.ids != PAD).sum(-1))
        metrics |= dict(zip(("sampling_seconds", "judging_seconds", "updating_seconds"), np.diff(clock), strict=True))
        missing = np.isnan(rewarded.rewards).mean()
        return state, metrics | rewarded.metrics | {"finished": finished, "missing_rewards": missing}

    def _sample(self, variables: Variables, step: int) -> tuple[Completions, Samples]:
        # The batch after the last step's is sampled in case the run is made longer, but no judge is paid for it yet.
        unneeded = self.overlap and step == self.steps
        key, preview = step_key(self.seed, TRAINING, step), _unseen if unneeded else self.rewards.preview
        completions, samples = self.sampler.sample(variables, self.indices_at(step), step, key, preview)
        if self.overlap:  # Otherwise their rewards are asked for next, which starts the judge on the whole.
            preview(samples, True)
        return completions, samples

    def _reference_passes(self, groups: PackedGroups) -> list[jax.Array]:
        if self.fixed.reference is None:
            return []
        lm, learner, reference = self.sampler.lm, self.sampler.learner, self.fixed.frozen | self.fixed.reference
        parts = in_passes(lm, groups.sequences, groups.sequences.trunk_tokens, learner.optimizer.micro_batches)
        return [_log_probs(lm.model, reference, lm.place(part), learner.sampling) for part in parts]


def _as_lists(completions: Completions) -> list[list[list[Any]]]:
    """For JSON, without the padding."""
    ids, sampled = (np.reshape(x, (-1, x.shape[-1])) for x in completions)
    return [[row[row != PAD].tolist(), scores[row != PAD].tolist()] for row, scores in zip(ids, sampled, strict=True)]


def _from_lists(rows: list[list[list[Any]]], group_size: int, width: int) -> Completions:
    ids = pad_right([tokens for tokens, _ in rows], len(rows), width).reshape(-1, group_size, width)
    sampled = np.zeros(ids.shape, np.float32)
    sampled[ids != PAD] = np.concatenate([scores for _, scores in rows])
    return Completions(ids, sampled)
