"""A text job's evaluators: its rewards on held-out prompts, the rules' pass rate, and benchmarks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from softrl_jax.data.examples import Example
from softrl_jax.data.writing import plain
from softrl_jax.jobs.benchmarks import Benchmark
from softrl_jax.models.decoder import Variables
from softrl_jax.policy.distribution import Sampling
from softrl_jax.policy.generation import Generation, respond
from softrl_jax.policy.language_model import LanguageModel
from softrl_jax.reporting.intervals import Ratio
from softrl_jax.rewards.scoring import SAMPLES_KEPT, Scoring, merged
from softrl_jax.tasks.copying import copied_share
from softrl_jax.training.evaluation import Evaluation, Evaluator
from softrl_jax.training.keys import step_key
from softrl_jax.training.text_steps import Samples
from softrl_jax.verifiers import oracle

HELD_OUT = "held out"
VALIDATION = "validation"


@dataclass(frozen=True)
class RewardEvaluator(Evaluator):
    """Every reward on fixed prompts. The key is the same every time, so that a change is the policy's."""

    purpose: str  # HELD_OUT or VALIDATION.
    examples: Sequence[Example]
    lm: LanguageModel
    scoring: Scoring
    sampling: Sampling
    generation: Generation

    def evaluate(self, variables: Variables, step: int) -> Evaluation:
        ratios, rows = self.measure(variables, step)
        figures = {name: ratio.mean for name, ratio in ratios.items()}
        if self.purpose == VALIDATION:
            metrics = {f"validation_{name}": value for name, value in figures.items()}
            return Evaluation({"validation": figures}, metrics, {f"validation_{k}": x for k, x in ratios.items()})
        # A training step logs figures of the other names in the same row.
        own = ("oracle_", "verifier_")
        metrics = {name if name.startswith(own) else f"held_out_{name}": value for name, value in figures.items()}
        return Evaluation(figures, metrics, ratios, rows)

    def measure(
        self, variables: Variables, step: int, kept: int = SAMPLES_KEPT
    ) -> tuple[dict[str, Ratio], list[dict[str, Any]]]:
        """Each figure, prompt by prompt, and the first replies with their scores."""
        settings = self.generation
        ids = [example.ids for example in self.examples]
        key = step_key(settings.seed, self.purpose)
        sizes = (settings.samples, settings.batch_size)
        replies = self.lm.generate(variables, ids, settings.max_new_tokens, self.sampling, key, *sizes)
        samples = Samples(self.examples, replies, variables, step, self.purpose)
        scored = self.scoring.score(samples)
        total = self.scoring.weighted_sum(scored)
        copied = [copied_share(example.text, reply.answer) for example, reply in samples.pairs()]
        ratios = {
            "reward": Ratio.of(total),
            **scored.ratios(),
            **rule_ratios(samples),
            **merged({name: scores.figures for name, scores in scored.by_reward.items()}),
            "cut_off": Ratio.of(np.array([[not reply.finished for reply in group] for group in replies]), True),
            "copied_share": Ratio.of(np.reshape(copied, samples.shape), True),
            "missing_rewards": Ratio.of(np.isnan(total), True),
        }
        return ratios, scored.rows(kept)


def rule_ratios(samples: Samples) -> dict[str, Ratio]:
    """The rules' verdicts, over the prompts that have rules. They are measured, and never trained on."""
    if not (labels := _rule_labels(samples)):
        return {}
    group = samples.shape[1]
    passed, items = (np.reshape([count(row) for row in labels], (-1, group)).sum(-1) for count in (np.sum, len))
    whole = np.reshape([row.all() for row in labels], (-1, group))
    return {"oracle_item_pass": Ratio(passed, items, True), "oracle_prompt_pass": Ratio.of(whole, True)}


def rule_metrics(samples: Samples) -> dict[str, float]:
    """What a training step's reward would be, were the verifier the rules."""
    labels = _rule_labels(samples)
    return {"oracle_reward": float(np.mean([row.mean() for row in labels]))} if labels else {}


def _rule_labels(samples: Samples) -> list[np.ndarray]:
    pairs = [(example, reply.answer) for example, reply in samples.pairs() if example.constraints]
    return oracle.labels(*zip(*pairs, strict=True)) if pairs else []


@dataclass(frozen=True)
class BenchmarkEvaluator(Evaluator):
    label: str
    benchmark: Benchmark
    lm: LanguageModel
    generation: Generation

    def evaluate(self, variables: Variables, step: int) -> Evaluation:
        results = self.benchmark.score(respond(self.lm, variables, self.benchmark.prompts(), self.generation))[0]
        metrics = {f"{self.label}_{name}": results[name] for name in (*results["intervals"], "cut_off", "copied_share")}
        return Evaluation({self.label: results}, metrics)


def evaluate_all(
    evaluators: Sequence[Evaluator], variables: Variables, step: int
) -> tuple[dict[str, Any], dict[str, float]]:
    """What a checkpoint keeps of an evaluation, and its metrics."""
    found = {str(number): evaluator.evaluate(variables, step) for number, evaluator in enumerate(evaluators)}
    kept = {
        "figures": merged({number: x.figures for number, x in found.items()}),
        "ratios": {name: ratio._asdict() for x in found.values() for name, ratio in x.ratios.items()},
        "samples": [row for x in found.values() for row in x.samples],
    }
    return plain(kept), merged({number: x.metrics for number, x in found.items()})


def changes(before: Mapping[str, Any], after: Mapping[str, Any]) -> dict[str, Any]:
    """For two kept evaluations: each figure's 95% intervals, and its gain, paired by prompt."""
    found: dict[str, Any] = {}
    for name in (name for name in after["ratios"] if name in before["ratios"]):
        old = Ratio.from_json(before["ratios"][name])
        new = Ratio.from_json(after["ratios"][name])
        gain = new.minus(old)
        found[f"{name}_gain"] = {"mean": gain.mean, "margin": gain.margin()}
        found[f"{name}_intervals"] = {"before": old.interval(), "after": new.interval()}
    return found
