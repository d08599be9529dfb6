"""A text run's results.json, and the figures of it that a sweep tabulates."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from softrl_jax.data.writing import plain
from softrl_jax.jobs.base import Headline, Results
from softrl_jax.jobs.evaluators import changes
from softrl_jax.jobs.text_data import TextData

# In order of preference: the rules cannot be fooled as a verifier can.
_MAIN = ("oracle_item_pass", "reward")
_ALSO = ("verifier_item_pass", "verifier_balanced_accuracy", "verifier_specificity")


def of_run(
    memory: Mapping[str, Any], metrics: Sequence[Mapping[str, Any]], data: TextData, always_reported: Sequence[str]
) -> tuple[Results, list[dict[str, Any]]]:
    """The results and the samples, from the GRPO phase's memory and its logged rows."""
    results = dict[str, Any]()
    samples = memory.get("samples", [])
    if before := memory.get("before"):
        after = memory.get("after", before)
        unmeasured = dict.fromkeys(always_reported)
        results = {"before": unmeasured | before["figures"], "after": unmeasured | after["figures"]}
        results |= changes(before, after)
        samples = after["samples"] or samples
    results |= {name: memory[name] for name in ("scales", "best", "predicted_error") if name in memory}
    rewards = [row["reward"] for row in metrics if row.get("reward") is not None]
    if span := -(-len(rewards) // 10):
        results["training_reward"] = {"first_tenth": np.mean(rewards[:span]), "last_tenth": np.mean(rewards[-span:])}
    return plain(results | {"skipped_prompts": data.skipped, "excluded_prompts": data.excluded}), samples


def headline(results: Results) -> Headline:
    """Held-out figures, or where nothing is held out, the training reward at the start and at the end."""
    before = _tabulated(results.get("before", {}))
    after = _tabulated(results.get("after", {}))
    if "reward" not in after and (training := results.get("training_reward")):
        before["training_reward"] = training["first_tenth"]
        after["training_reward"] = training["last_tenth"]
    if "predicted_error" in results:
        after["predicted_error"] = results["predicted_error"]
    return Headline(before, after)


def _tabulated(figures: Mapping[str, Any]) -> dict[str, float | None]:
    parts = [name for name in figures if name.startswith("reward_")]
    found = {name: figures.get(name) for name in (*_MAIN, *_ALSO, *(parts if len(parts) > 1 else ()))}
    validation = figures.get("validation", {})
    if main := next((name for name in _MAIN if validation.get(name) is not None), None):
        found[f"validation_{main}"] = validation[main]
    for label, results in figures.items():
        if isinstance(results, dict) and "intervals" in results:  # A benchmark, whose first figure is its main one.
            main = next(iter(results["intervals"]))
            found[f"{label}_{main}"] = results[main]
    return {name: value for name, value in found.items() if value is not None}
