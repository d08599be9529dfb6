"""Scores without training: a model on any rewards."""

import contextlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from softrl_jax.data.examples import Example
from softrl_jax.data.splits import Splits
from softrl_jax.data.writing import plain
from softrl_jax.jobs.evaluators import HELD_OUT, RewardEvaluator
from softrl_jax.objectives.mixing import Mixture
from softrl_jax.policy.generation import Generation, encoded
from softrl_jax.policy.loading import load_for_inference
from softrl_jax.rewards.base import Reward, Setup
from softrl_jax.rewards.scoring import Scoring
from softrl_jax.training.policy import Policy
from softrl_jax.training.settings import Compute


def evaluate(
    model: str | Path,
    examples: Sequence[Example],
    rewards: Sequence[Reward],
    weights: Sequence[float],
    generation: Generation,
    dtype: str,
    chat: Mapping[str, Any],
) -> dict[str, Any]:
    """The figures that a run reports for its held-out prompts, with their intervals."""
    for reward in rewards:
        examples = reward.prepare(examples)
    lm, variables = load_for_inference(model, dtype, **chat)
    examples = encoded(lm, examples, generation.max_new_tokens)
    with contextlib.ExitStack() as stack:
        setup = Setup(Policy(lm, variables, {}), Splits((), (), examples), generation.seed, Compute(dtype), stack)
        scoring = Scoring(rewards, Mixture(weights), setup)
        evaluator = RewardEvaluator(HELD_OUT, examples, lm, scoring, generation.sampling, generation)
        ratios, rows = evaluator.measure(variables, 0, kept=len(examples) * generation.samples)
        scoring.finish()
    figures = {name: ratio.mean for name, ratio in ratios.items()}
    intervals = {name: ratio.interval() for name, ratio in ratios.items()}
    return plain({**figures, "intervals": intervals, "prompts": len(examples), "responses": rows})
