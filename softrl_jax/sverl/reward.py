"""Soft-SVeRL as a reward: a checklist that the policy judges itself, with the verifier's terms in the same update."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from softrl_jax.models.decoder import Variables
from softrl_jax.rewards.base import AuditOptions, RewardState, Scorer, Scores, Setup
from softrl_jax.rewards.checklist import ChecklistReward
from softrl_jax.rewards.checklist_scorer import ChecklistScorer
from softrl_jax.sverl.cotraining import CoTraining, Stabilisers
from softrl_jax.sverl.monitor import CollapseMonitor
from softrl_jax.sverl.terms import usual_length
from softrl_jax.sverl.warmup import warmed_up
from softrl_jax.training.evaluation import Evaluator
from softrl_jax.training.policy import Policy
from softrl_jax.training.run_folder import Run
from softrl_jax.training.settings import SupervisedSettings
from softrl_jax.training.text_steps import TRAINING, Samples
from softrl_jax.verifiers.judges import PolicyJudge
from softrl_jax.verifiers.local_verifier import LocalVerifier


@dataclass(frozen=True, eq=False, kw_only=True)
class SoftSverl(ChecklistReward):
    stabilisers: Stabilisers
    warmup: SupervisedSettings
    min_recall: float | None  # On held-out gold, below which the run stops. None switches the monitor off.

    def start(self, setup: Setup) -> Scorer:
        judge = self.judge
        policy = setup.policy
        training = setup.training
        assert isinstance(judge, PolicyJudge) and training
        parts = self.gold_parts(setup, trains=bool(self.warmup.steps or self.stabilisers.trains_on_gold))
        gold = self.as_judged(parts.training)
        verifier_for = functools.partial(LocalVerifier, judge, policy.lm)
        if gold and self.warmup.steps:
            policy.trainable = warmed_up(setup, judge, policy, self.warmup, gold, shared=True)

        cotraining = CoTraining(
            settings=self.stabilisers,
            learner=training.grpo.learner(policy.lm.model, training.max_new_tokens),
            gold=gold,
            question_tokens=usual_length(verifier_for({}), gold),
            seed=setup.seed,
        )
        votes = self.scorer(setup, verifier_for, parts.held_out)
        return _SelfVerifyingScorer(votes, verifier_for, cotraining, self.min_recall)


class _SelfVerifyingScorer(Scorer):
    def __init__(
        self,
        votes: ChecklistScorer,
        verifier_for: Callable[[Variables], LocalVerifier],
        cotraining: CoTraining,
        min_recall: float | None,
    ) -> None:
        self._votes = votes
        self._verifier_for = verifier_for
        self._cotraining = cotraining
        self._monitor = CollapseMonitor(votes.gold_rates, min_recall or 0.0)
        self.evaluators: list[Evaluator] = [*votes.evaluators, *([] if min_recall is None else [self._monitor])]

    def score(self, samples: Samples, state: RewardState) -> Scores:
        cases, items, scores = self._votes.judgement(samples)
        if samples.purpose != TRAINING:
            return scores
        verifier = self._verifier_for(samples.variables)
        terms, replay, metrics = self._cotraining.step(verifier, cases, items, state.get("replay", {}), samples.step)
        self._monitor.yes_rate = scores.metrics["yes_rate"]
        return scores._replace(metrics={**scores.metrics, **metrics}, side_terms=terms, state={"replay": replay})

    def audit(self, policy: Policy, run: Run, options: AuditOptions | None = None) -> dict[str, Any] | None:
        return self._votes.audit(policy, run, options)

    def finish(self) -> None:
        self._votes.finish()
