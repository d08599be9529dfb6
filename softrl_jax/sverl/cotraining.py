"""Soft-SVeRL's side of a step: from the votes just cast to the verifier's terms of the joint objective."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import numpy as np

from softrl_jax.objectives.checklist import Tally, at_least
from softrl_jax.policy.padding import Ids, bucket, pad_left
from softrl_jax.policy.sampler import Completions, Prompts
from softrl_jax.policy.scoring import Sequences
from softrl_jax.sverl import replay
from softrl_jax.sverl.objective import mean_weights, partition
from softrl_jax.sverl.terms import PartitionPenalty, TracedPenalty, Traces, VerifierLoss, direct_term
from softrl_jax.training.grpo_terms import grpo_term
from softrl_jax.training.keys import step_seed
from softrl_jax.training.learner import Learner
from softrl_jax.training.passes import Term, in_passes
from softrl_jax.verifiers.gold import Gold, balanced_weights
from softrl_jax.verifiers.interface import Case, item_mask, item_weights
from softrl_jax.verifiers.local_verifier import LocalVerifier


@dataclass(frozen=True)
class Stabilisers:
    verifier_weight: float  # λ_v
    partition_weight: float  # λ_p
    penalty: str  # "probability" or "log"
    batch_size: int  # Responses in each of the two terms.
    gold_share: float  # Of J_ver's responses and weight. Replay has the rest.
    replay_size: int
    yes_above: float  # τ₊
    no_below: float  # τ₋

    @property
    def trains_on_gold(self) -> bool:
        return bool(self.verifier_weight and self.gold_share)


class Weighted(NamedTuple):
    gold: Gold
    weights: np.ndarray  # [N, K]


class _FreshTraces(NamedTuple):
    questions: list[Ids]
    traces: Completions  # [N, J, T]
    matches: np.ndarray  # [N, J]: 1 where the trace's verdict is its context's label.


@dataclass(frozen=True)
class CoTraining:
    settings: Stabilisers
    learner: Learner
    gold: Gold | None
    question_tokens: int  # A reasoned verifier's questions are padded to at least this.
    seed: int

    def step(
        self, verifier: LocalVerifier, cases: Sequence[Case], items: Tally, buffer: replay.Buffer, step: int
    ) -> tuple[list[Term], replay.Buffer, dict[str, float]]:
        """The terms for this step's update, the replay buffer after it, and metrics. `items` is [N, K]."""
        settings = self.settings
        real = item_mask(cases)
        rng = np.random.default_rng(step_seed(self.seed, "sverl", step))
        # The penalty is on the verdict that pays, which for a harm is No.
        harms = item_weights(cases) < 0
        members = partition(np.where(harms & items.counted, 1 - items.share, items.share), real, settings.yes_above)
        if settings.verifier_weight and settings.gold_share < 1:
            yes = real & items.counted & at_least(items.share, settings.yes_above) & ~(members & ~harms)
            no = real & items.counted & at_least(settings.no_below, items.share) & ~(members & harms)
            buffer = replay.remember(buffer, cases, yes, no, settings.replay_size, rng)
        labelled = self.labelled(buffer, rng) if settings.verifier_weight else None
        penalised = self.penalised(cases, members, items.missing, rng) if settings.partition_weight else None
        metrics = {"partition_share": members[real].mean(), "replay_size": float(sum(map(len, buffer.values())))}
        # −J = −J_gen + λ_v·(−J_ver) + λ_p·J_part, of which the GRPO step has the first term.
        terms = []
        if labelled:
            term = self._verifier_term(verifier, labelled, rng)
            terms.append(term._replace(weight=settings.verifier_weight, name="verifier_loss"))
        if penalised:
            term = self._partition_term(verifier, penalised, rng)
            terms.append(term._replace(weight=settings.partition_weight, name="partition_penalty"))
        return terms, buffer, metrics

    def labelled(self, buffer: replay.Buffer, rng: np.random.Generator) -> Weighted | None:
        """Gold has `gold_share` of the responses and of the weight; all of both while replay has nothing to give."""
        settings = self.settings
        recalled = replay.recall(buffer, math.floor(settings.batch_size * (1 - settings.gold_share)), rng)
        parts = [(recalled, 1 - settings.gold_share)] if recalled.cases else []
        if self.gold and settings.gold_share:
            chosen = rng.integers(len(self.gold.cases), size=settings.batch_size - len(recalled.cases))
            parts.append((self.gold.take(chosen), settings.gold_share))
        if not parts:
            return None
        joined = Gold.join([part for part, _ in parts])
        total = sum(share for _, share in parts)
        weights = np.zeros(joined.labels.shape)
        weights[~np.isnan(joined.labels)] = np.concatenate(
            [balanced_weights(part.labels)[~np.isnan(part.labels)] * share / total for part, share in parts]
        )
        return Weighted(joined, weights)

    def penalised(
        self, cases: Sequence[Case], members: np.ndarray, missing: np.ndarray, rng: np.random.Generator
    ) -> Weighted | None:
        """A random batch of the responses that the partition touches, each item labelled with the verdict that pays.

        Other responses fill the batch up, with no weight, but none that is `missing` as too long to be judged.
        """
        order = np.argsort(rng.random(len(cases)) - members.any(-1))
        if not len(chosen := order[~missing[order].any(-1)][: self.settings.batch_size]):
            return None
        batch = Gold(cases, np.where(item_mask(cases), item_weights(cases) > 0, np.nan)).take(chosen)
        return Weighted(batch, mean_weights(members[chosen, : batch.labels.shape[1]]))

    def _verifier_term(self, verifier: LocalVerifier, part: Weighted, rng: np.random.Generator) -> Term:
        if verifier.judge.direct:
            return direct_term(VerifierLoss(verifier.lm.model, verifier.yes_no), verifier, *part)
        fresh = self._traces(verifier, part, rng)
        learner = replace(self.learner, sampling=verifier.sampling, max_new_tokens=verifier.judge.max_new_tokens)
        learner = replace(learner, grpo=replace(learner.grpo, entropy_coef=None))  # The bonus is for responses alone.
        return grpo_term(verifier.lm, learner, fresh.questions, fresh.traces, fresh.matches)

    def _partition_term(self, verifier: LocalVerifier, part: Weighted, rng: np.random.Generator) -> Term:
        model = verifier.lm.model
        penalty = self.settings.penalty
        if verifier.judge.direct:
            return direct_term(PartitionPenalty(model, verifier.yes_no, penalty), verifier, *part)
        fresh = self._traces(verifier, part, rng)
        # Not in bins, as this loss compares the traces of a context with each other.
        width = bucket(max(map(len, fresh.questions)), self.question_tokens)
        prompts = Prompts.repeated(pad_left(fresh.questions, len(fresh.questions), width), verifier.judge.votes)
        sequences = Sequences.unpacked(prompts, fresh.traces.ids)
        weights = np.full(len(fresh.matches), part.weights.sum() / len(fresh.matches), np.float32)
        passes = in_passes(verifier.lm, Traces(sequences, fresh.matches, weights), width + fresh.traces.ids[0].size)
        return Term(TracedPenalty(model, verifier.sampling, penalty), passes)

    def _traces(self, verifier: LocalVerifier, part: Weighted, rng: np.random.Generator) -> _FreshTraces:
        """J fresh traces on a batch of contexts drawn by weight. The votes would be biased: they chose the contexts."""
        known = ~np.isnan(part.gold.labels)
        total = part.weights.sum()
        questions = [ids for family in verifier.contexts(part.gold.cases) for ids in family]
        chosen = rng.choice(len(questions), self.settings.batch_size, p=part.weights[known] / total if total else None)
        rows = [questions[index] for index in chosen]
        traces = verifier.trace(rows, jax.random.key(int(rng.integers(2**31))))
        verdicts = np.array([verifier.read(question, ids) for question, ids in zip(rows, traces.ids, strict=True)])
        return _FreshTraces(rows, traces, (verdicts == part.gold.labels[known][chosen, None]).astype(np.float32))
