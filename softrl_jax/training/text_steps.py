"""The GRPO step for text: sample on the device, reward on the host, update on the device."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from softrl_jax.data.examples import Example
from softrl_jax.models.attention import PAD
from softrl_jax.models.decoder import Variables
from softrl_jax.policy.bins import in_bins
from softrl_jax.policy.chat import Reply
from softrl_jax.policy.language_model import Group, LanguageModel, in_order
from softrl_jax.policy.padding import Ids
from softrl_jax.policy.sampler import Completions
from softrl_jax.policy.scoring import log_probs
from softrl_jax.training.grpo_terms import Scored, grpo_term, longest_grpo_term
from softrl_jax.training.keys import step_key
from softrl_jax.training.learner import Fixed, Learner, rollout_metrics
from softrl_jax.training.optimizer import Metrics, State
from softrl_jax.training.passes import Term, Updater

TRAINING = "grpo"
_log_probs = jax.jit(log_probs, static_argnums=0)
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


def _unseen(samples: Samples, whole: bool) -> None:
    """In place of a preview."""


@dataclass
class GroupSampler:
    """Samples groups as a training step does."""

    lm: LanguageModel
    learner: Learner
    examples: Sequence[Example]
    group_size: int

    def samples(
        self, examples: Sequence[Example], ids: Iterable[np.ndarray], variables: Variables, step: int
    ) -> Samples:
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
        learner = self.learner
        examples = [self.examples[index] for index in indices]
        most_rows = math.ceil(len(examples) / learner.optimizer.micro_batches) * self.group_size
        request = learner.max_new_tokens, learner.sampling, jax.random.fold_in(key, 0), self.group_size, most_rows
        finished: list[Group] = []
        replies: dict[int, Sequence[Reply]] = {}
        for groups in self.lm.stream(variables, [example.ids for example in examples], *request):
            places = [group.prompt for group in groups]
            part = self.samples([examples[x] for x in places], (x.completions.ids for x in groups), variables, step)
            preview(part, False)
            finished += groups
            replies.update(zip(places, part.replies, strict=True))
        return in_order(finished), Samples(examples, [replies[place] for place in sorted(replies)], variables, step)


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
        lm = self.sampler.lm
        learner = self.sampler.learner
        started = time.perf_counter()
        variables = lm.for_sampling(self.fixed.frozen | state.trainable)
        indices = self.indices_at(step)
        self._updater = self._updater or self._new_updater(state, indices)
        if stale := "ahead" in self.memory:
            completions = _from_lists(self.memory["ahead"], self.sampler.group_size, learner.max_new_tokens)
            samples = self.sampler.samples(
                [self.sampler.examples[x] for x in indices], completions.ids, variables, step
            )
            self.rewards.preview(samples, True)  # After a resume, the judge has yet to see them.
        else:
            completions, samples = self._sample(variables, step)
        ahead = self._sample(variables, step + 1)[0] if self.overlap else None
        prompts = [example.ids for example in samples.examples]
        sampled = time.perf_counter()

        reference = self._reference_passes(prompts, completions.ids)  # The device does this as the host judges.
        rewarded = self.rewards.reward(samples)
        finished = np.mean([reply.finished for _, reply in samples.pairs()])
        del variables, samples  # The update needs their memory.
        judged = time.perf_counter()

        terms = [
            grpo_term(lm, learner, prompts, completions, rewarded.rewards, reference, stale, rewarded.masked),
            *rewarded.side_terms,
        ]
        state, metrics = self._updater(state, terms, step, learner.updates_per_batch)
        if ahead:
            self.memory["ahead"] = _as_lists(ahead)
        updated = time.perf_counter()

        if side := sum(term.weight * metrics[term.name] for term in rewarded.side_terms):
            metrics["generator_loss"] = metrics["loss"] - side
        metrics |= _rollout_metrics(rewarded.rewards.astype(np.float32), (completions.ids != PAD).sum(-1))
        metrics["sampling_seconds"] = sampled - started
        metrics["judging_seconds"] = judged - sampled
        metrics["updating_seconds"] = updated - judged
        if learner.is_led_by_advantage:  # The update's figures are of the completions that it took, if any.
            metrics = {"clipped": 0.0, "sampler_gap": 0.0} | metrics
            metrics["entropy"] = -completions.log_probs[completions.ids != PAD].mean()
        missing = np.isnan(rewarded.rewards).mean()
        return state, metrics | rewarded.metrics | {"finished": finished, "missing_rewards": missing}

    def _new_updater(self, state: State, indices: np.ndarray) -> Updater:
        """For a large model, it compiles a pass of the longest completions while the first batch is sampled."""
        lm = self.sampler.lm
        learner = self.sampler.learner
        updater = Updater(lm, learner.optimizer, self.fixed.frozen, state)
        if lm.budget.repays_a_program(lm.budget.update_tokens // 4):
            prompts = [self.sampler.examples[index].ids for index in indices]
            has_reference = self.fixed.reference is not None
            term = longest_grpo_term(lm, learner, prompts, self.sampler.group_size, has_reference)
            updater.compile_ahead(state, term)
        return updater

    def _sample(self, variables: Variables, step: int) -> tuple[Completions, Samples]:
        # The batch after the last step's is sampled in case the run is made longer, but no judge is paid for it yet.
        unneeded = self.overlap and step == self.steps
        key = step_key(self.seed, TRAINING, step)
        preview = _unseen if unneeded else self.rewards.preview
        completions, samples = self.sampler.sample(variables, self.indices_at(step), step, key, preview)
        if self.overlap:  # Otherwise their rewards are asked for next, which starts the judge on the whole.
            preview(samples, True)
        return completions, samples

    def _reference_passes(self, prompts: Sequence[Ids], ids: np.ndarray) -> Scored | None:
        if self.fixed.reference is None:
            return None
        lm = self.sampler.lm
        learner = self.sampler.learner
        reference = self.fixed.frozen | self.fixed.reference
        passes = in_bins(lm.budget, prompts, ids, learner.optimizer.micro_batches)
        return [(part, _log_probs(lm.model, reference, lm.place(part.sequences), learner.sampling)) for part in passes]


def _as_lists(completions: Completions) -> list[list[list[Any]]]:
    """For JSON, without the padding."""
    ids, sampled = (np.reshape(x, (-1, x.shape[-1])) for x in completions)
    return [[row[row != PAD].tolist(), scores[row != PAD].tolist()] for row, scores in zip(ids, sampled, strict=True)]


def _from_lists(rows: list[list[list[Any]]], group_size: int, width: int) -> Completions:
    padded = Completions.padded([ids for ids, _ in rows], [scores for _, scores in rows], width)
    return Completions(*(x.reshape(-1, group_size, width) for x in padded))
