"""A checklist reward at work: its votes and scores, and its verifier's accuracy on gold labels."""

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from softrl_jax.data.examples import Example
from softrl_jax.data.splits import Splits
from softrl_jax.data.writing import write_json, write_json_lines
from softrl_jax.errors import UserError
from softrl_jax.models.decoder import Variables
from softrl_jax.objectives.checklist import Reduction, Tally, checklist_reward, satisfied, tally, vote_entropy
from softrl_jax.objectives.mixing import Mixture
from softrl_jax.reporting.intervals import Ratio
from softrl_jax.rewards.base import AuditOptions, RewardState, Scorer, Scores, Setup
from softrl_jax.rewards.judging import probes_for, verifier_in, workloads
from softrl_jax.rewards.sampling import sample_of
from softrl_jax.training.evaluation import Evaluation, Evaluator
from softrl_jax.training.keys import step_seed
from softrl_jax.training.policy import Policy
from softrl_jax.training.run_folder import Run
from softrl_jax.training.text_steps import TRAINING, Samples
from softrl_jax.verifiers import audit
from softrl_jax.verifiers.coverage import VerdictCoverage
from softrl_jax.verifiers.forecast import announce
from softrl_jax.verifiers.gold import Gold
from softrl_jax.verifiers.interface import Case, Verifier, item_weights, with_flips
from softrl_jax.verifiers.item_verdicts import ItemVerdict, item_verdicts
from softrl_jax.verifiers.judges import Judge, PolicyJudge, RemoteJudge, RuleJudge, second_to
from softrl_jax.verifiers.kinds import Kinds
from softrl_jax.verifiers.opening import reduction_of
from softrl_jax.verifiers.remote_verifier import RemoteVerifier
from softrl_jax.verifiers.usage import Meter
from softrl_jax.verifiers.whole_audit import AuditData, AuditedJudge, announce_costs, audit_judges

AUDIT_FILES = ("audit.json", "gold.jsonl")
_OPTIONAL_PARTS = ("probes", "comparison")  # Each has a file of its own.


class HeldOutGold(NamedTuple):
    gold: Gold  # Held out, item by item.
    judged: Gold  # The same, as the reward asks about it.
    holistic_criterion: str | None  # To compare with.
    samples: int  # A training step's, for the theory.


class Judgement(NamedTuple):
    cases: Sequence[Case]
    items: Tally  # [B·G, K]
    scores: Scores


class ChecklistScorer(Scorer):
    """verifier_for(variables) is given the policy's weights, which only a self-verifier reads."""

    def __init__(
        self,
        case_of: Callable[[Example, str], Case],
        verifier_for: Callable[[Variables], Verifier],
        judge: Judge,
        reduction: Reduction,
        setup: Setup | None = None,
        labelled: HeldOutGold | None = None,
    ) -> None:
        """There is no `setup` where another trainer calls the reward."""
        self._case_of = case_of
        self._verifier_for = verifier_for
        self._judge = judge
        self._reduction = reduction
        self._setup = setup
        self._labelled = labelled
        self._seed = setup.seed if setup else 0
        splits = setup.splits if setup else Splits(())
        self._kinds = Kinds([case_of(example, "").items for split in splits for example in sample_of(split)])
        self._learns = isinstance(judge, PolicyJudge)
        self._coverage = VerdictCoverage(self._learns)
        self._rates: dict[int, dict[str, float]] = {}
        verifier = verifier_for({}) if isinstance(judge, RemoteJudge) else None
        self._remote = verifier if isinstance(verifier, RemoteVerifier) else None
        self.evaluators: list[Evaluator] = [_GoldAccuracy(self.gold_rates)] if labelled else []
        if self._remote and (labelled or splits.held_out or splits.validation):
            self.evaluators.append(_EvaluationUsage(self._remote.meter))

    def forecast(self, mixture: Mixture, scale_prompts: int) -> None:
        if self._remote and self._setup and (training := self._setup.training):
            work = workloads(self._setup, training, self._case_of, mixture, scale_prompts)
            if not training.run.checkpoints(TRAINING).steps():
                work |= self._audit_data().workloads()
            announce(self._remote.judge, work, self._remote.meter.spent)

    def preview(self, samples: Samples, whole: bool) -> None:
        if self._remote:
            self._remote.begin(self._cases(samples), whole)

    def begin(self, samples: Samples) -> None:
        self.preview(samples, whole=True)

    def score(self, samples: Samples, state: RewardState) -> Scores:
        return self.judgement(samples).scores

    def judgement(self, samples: Samples) -> Judgement:
        cases = self._cases(samples)
        shape = samples.shape
        # Held-out prompts get the same draws every time, so that a change in their score is the policy's.
        when = ("votes", samples.step) if samples.purpose == TRAINING else (samples.purpose, 0)
        verdicts = self._verifier(samples.variables)(cases, step_seed(self._seed, *when))
        items = tally(verdicts.votes, self._reduction)
        weights = item_weights(cases)
        answered = (weights != 0) & ~items.missing
        self._coverage.note(len({case.prompt for case in cases}), items.where(answered), verdicts)

        blank = np.reshape([not case.response.strip() for case in cases], shape)
        votes, probability = (x.reshape(*shape, *x.shape[1:]) for x in (verdicts.votes, verdicts.probability))
        values = checklist_reward(votes, probability, weights[:: shape[1]], blank, self._reduction)

        def over_items(found: np.ndarray) -> Ratio:
            return Ratio.of(np.where(answered, found, np.nan).reshape(shape[0], -1), is_share=True)

        found = item_verdicts(cases, verdicts, self._reduction)
        metrics = {
            "yes_rate": over_items(items.passed).mean,
            "vote_entropy": over_items(vote_entropy(items.share)).mean,
            "no_verdict": over_items(~items.counted).mean,
            "missing_verdicts": float(np.mean(~items.counted, where=weights != 0)),
            **_pass_rates(found, self._kinds),
        }
        if self._remote and samples.purpose == TRAINING:
            metrics |= self._remote.meter.take_unlogged().metrics()
        figures = {
            "verifier_item_pass": over_items(satisfied(items, weights)),
            "no_verdict": over_items(~items.counted),
        }
        details = [_details(of_reply, self._kinds) for of_reply in found]
        return Judgement(cases, items, Scores(values, metrics, figures, details))

    def audit(self, policy: Policy, run: Run, options: AuditOptions | None = None) -> dict[str, Any] | None:
        """Training gives no `options`, and so pays for no probe."""
        data = self._audit_data()
        audited = [AuditedJudge(self._judge, self._verifier_for(policy.variables()), self._reduction)]
        if options and self._setup:
            if options.compare:
                audited.append(self._second(self._setup, options.compare, policy))
            data = data._replace(probes=probes_for(self._setup.splits.training, options.probes, self._case_of))
            announce_costs(audited, data)
        if not data.cases():
            return None
        report = audit_judges(audited, data, step_seed(self._seed, "audit"))
        for name in _OPTIONAL_PARTS:
            if name in report:
                run.write(f"{name}.json", write_json, report[name])
        if labelled := self._labelled:
            rates = report["overall"] if labelled.judged is labelled.gold else report["theory"]["holistic_rates"]
            self._rates = {0: rates}
            if "theory" in report:
                reward = "checklist" if labelled.judged is labelled.gold else "holistic"
                report["predicted_error"] = report["theory"][reward]["total"]
            accuracy = rates["balanced_accuracy"]
            advice = "; that is near chance, so its reward will teach little" if accuracy < 0.6 else ""
            logging.getLogger(__name__).info("audit: balanced accuracy %.2f%s", accuracy, advice)
            run.write("audit.json", write_json, {key: x for key, x in report.items() if key not in _OPTIONAL_PARTS})
            run.write("gold.jsonl", write_json_lines, labelled.gold.rows())
        return report

    def gold_rates(self, variables: Variables, step: int) -> dict[str, float] | None:
        """The verifier on held-out gold. A frozen one is measured once, and a self-verifier once a step."""
        step = step if self._learns else 0
        if self._labelled and step not in self._rates:
            gold = self._labelled.judged
            verdicts = self._verifier(variables)(gold.cases, step_seed(self._seed, "audit"))
            self._rates = {step: audit.rates(*audit.decisions(gold, verdicts, self._reduction))}
        return self._rates.get(step)

    def finish(self) -> None:
        self._coverage.require()

    def _audit_data(self) -> AuditData:
        if not (labelled := self._labelled):
            return AuditData()
        return AuditData(labelled.gold, holistic_criterion=labelled.holistic_criterion, samples=labelled.samples)

    def _second(self, setup: Setup, judge: Judge, policy: Policy) -> AuditedJudge:
        if further := [name for name in judge.columns if name not in self._judge.columns]:
            raise UserError(f"only the second judge reads the column '{further[0]}'; let the two change places")
        if isinstance(judge, RuleJudge):
            raise UserError("the rules cannot be the second judge: they already label the prompts that have them")
        verifier = verifier_in(setup, second_to(self._judge, judge))(policy.variables())
        return AuditedJudge(
            judge, verifier, reduction_of(judge, self._reduction.partial_credit, self._reduction.item_score)
        )

    def _verifier(self, variables: Variables) -> Verifier:
        return with_flips(self._verifier_for(variables), self._judge.flip_rate)

    def _cases(self, samples: Samples) -> list[Case]:
        return [self._case_of(example, reply.answer) for example, reply in samples.pairs()]


class _GoldAccuracy(Evaluator):
    def __init__(self, rates: Callable[[Variables, int], Any]) -> None:
        self._rates = rates

    def evaluate(self, variables: Variables, step: int) -> Evaluation:
        rates = self._rates(variables, step)
        figures = {f"verifier_{name}": rates[name] for name in ("balanced_accuracy", "sensitivity", "specificity")}
        return Evaluation(figures, figures)


class _EvaluationUsage(Evaluator):
    """It follows the evaluators that ask the judge, so that what they use is not logged as the next step's."""

    def __init__(self, meter: Meter) -> None:
        self._meter = meter

    def evaluate(self, variables: Variables, step: int) -> Evaluation:
        return Evaluation({}, {f"evaluation_{name}": x for name, x in self._meter.take_unlogged().metrics().items()})


def _pass_rates(found: Sequence[Sequence[ItemVerdict]], kinds: Kinds) -> dict[str, float]:
    """Over the items that have a verdict. A kind with none in this step is left out."""
    by_kind = defaultdict(list)
    for verdict in (verdict for of_reply in found for verdict in of_reply):
        if verdict.passed is not None and verdict.item.weight:
            by_kind[kinds.of(verdict.item)].append(verdict.passed)
    return {f"criterion_pass/{kind}": float(np.mean(passes)) for kind, passes in by_kind.items()}


def _details(found: Sequence[ItemVerdict], kinds: Kinds) -> dict[str, Any]:
    """In `items`, "passed" is the judge's Yes. In `verdicts` it is what the response wants, so No for a harm."""
    verdicts = [
        {
            "criterion": verdict.item.text,
            "kind": kinds.of(verdict.item),
            "weight": verdict.item.weight,
            "passed": verdict.passed,
            "score": verdict.score,
            "judge_text": verdict.judge_text,
        }
        for verdict in found
    ]
    items = [{"text": verdict.item.text, "weight": verdict.item.weight, "passed": verdict.met} for verdict in found]
    return {"items": items, "verdicts": verdicts}
