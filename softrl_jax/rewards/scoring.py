"""A job's list of rewards: scoring samples with each, and mixing the scores for a training step."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from softrl_jax.data.writing import plain
from softrl_jax.errors import UserError
from softrl_jax.models.decoder import Variables
from softrl_jax.objectives.mixing import Mixture, bootstrapped_scales
from softrl_jax.reporting.intervals import Ratio
from softrl_jax.rewards.base import Reward, Scores, Setup
from softrl_jax.training.text_steps import Rewarded, Samples

MAX_UNREWARDED_STEPS = 10
SAMPLES_KEPT = 32


def names_of(rewards: Sequence[Reward]) -> list[str]:
    names = [reward.name for reward in rewards]
    return [name if names.count(name) == 1 else f"{name}_{index}" for index, name in enumerate(names)]


def merged[Value](by_reward: Mapping[str, Mapping[str, Value]]) -> dict[str, Value]:
    """Every reward's values in one mapping. A key that is already taken gets the later reward's name in front."""
    found: dict[str, Value] = {}
    for name, values in by_reward.items():
        found |= {f"{name}_{key}" if key in found else key: value for key, value in values.items()}
    return found


class Scored(NamedTuple):
    samples: Samples
    by_reward: Mapping[str, Scores]

    @property
    def components(self) -> np.ndarray:
        """[B, G, C]"""
        return np.stack([scores.values for scores in self.by_reward.values()], -1).astype(np.float32)

    def ratios(self) -> dict[str, Ratio]:
        return {f"reward_{name}": Ratio.of(scores.values) for name, scores in self.by_reward.items()}

    def details(self, index: int) -> dict[str, Any]:
        """What the rewards say of one reply beside its scores. All their `log_extra` columns are in one `extra`."""
        by_reward = {name: dict(x.details[index]) for name, x in self.by_reward.items() if x.details}
        extra = merged({name: details.pop("extra", {}) for name, details in by_reward.items()})
        return merged(by_reward) | ({"extra": extra} if extra else {})

    def rewards(self, index: int) -> dict[str, float]:
        return {name: scores.values.flat[index] for name, scores in self.by_reward.items()}

    def rows(self, count: int = SAMPLES_KEPT) -> list[dict[str, Any]]:
        """The first replies, for samples.jsonl."""
        rows = []
        for index, (example, reply) in zip(range(count), self.samples.pairs(), strict=False):
            row = {"prompt": example.text, "response": reply.text, "finished": reply.finished}
            rows.append(plain({**row, **self.details(index), "rewards": self.rewards(index)}))
        return rows


class Scoring:
    """The started rewards. `memory` is checkpointed, and holds their states, their scales and the latest samples."""

    def __init__(self, rewards: Sequence[Reward], mixture: Mixture, setup: Setup) -> None:
        self.scorers = {name: reward.start(setup) for name, reward in zip(names_of(rewards), rewards, strict=True)}
        self.mixture = mixture
        self.memory: dict[str, Any] = {}
        self._required = np.array([not reward.optional for reward in rewards])
        self._any_known: dict[str, bool] = {}

    def score(self, samples: Samples) -> Scored:
        for scorer in self.scorers.values():
            scorer.begin(samples)
        states = self.memory.get("rewards", {})
        by_reward = {name: scorer.score(samples, states.get(name, {})) for name, scorer in self.scorers.items()}
        for name, scores in by_reward.items():
            self._any_known[name] = self._any_known.get(name, False) or bool(np.isfinite(scores.values).any())
        return Scored(samples, by_reward)

    def mixed(self, scored: Scored, scales: Any = None) -> np.ndarray:
        """[B, G], as training sees them."""
        return np.asarray(self.mixture(scored.components, scales, self._required))

    def weighted_sum(self, scored: Scored) -> np.ndarray:
        """[B, G], with no scaling, so that it means the same at every step and in every run."""
        return np.asarray(Mixture(self.mixture.weights)(scored.components, None, self._required))

    def finish(self) -> None:
        """Raises `UserError` if the scores so far should not be reported."""
        for (name, known), required in zip(self._any_known.items(), self._required, strict=False):
            if required and not known:
                raise UserError(f"every score of the reward '{name}' is missing; the warnings above say why")
        for scorer in self.scorers.values():
            scorer.finish()


class TrainingRewards:
    """The `StepRewards` of a text job. sample_for_scales(variables, step) gives the samples that scales come from."""

    def __init__(
        self,
        scoring: Scoring,
        sample_for_scales: Callable[[Variables, int], Sequence[Samples]],
        measure: Callable[[Samples], Mapping[str, float]],
        record: Callable[[Scored, np.ndarray], None],
        mask_truncated: bool = False,
    ) -> None:
        self._scoring = scoring
        self._sample_for_scales = sample_for_scales
        self._measure = measure
        self._record = record  # Sees each step's scores, and the mixed rewards [B, G].
        self._mask_truncated = mask_truncated
        self._unrewarded = 0  # Steps in a row.

    def preview(self, samples: Samples, whole: bool) -> None:
        for scorer in self._scoring.scorers.values():
            scorer.preview(samples, whole)

    def reward(self, samples: Samples) -> Rewarded:
        scoring = self._scoring
        memory = self._scoring.memory
        scales = self._scales(samples) if scoring.mixture.combine == "bootstrap" else None
        scored = scoring.score(samples)
        rewards = scoring.mixed(scored, scales and scales["values"])
        metrics = {name: ratio.mean for name, ratio in scored.ratios().items()}
        metrics |= merged({name: scores.metrics for name, scores in scored.by_reward.items()})
        metrics |= self._measure(samples)
        self._note_if_unrewarded(rewards, samples.step)
        self._record(scored, rewards)
        masked = None
        if self._mask_truncated:
            masked = np.array([[not reply.finished for reply in group] for group in samples.replies])
            if masked.all():
                metrics["entropy"] = np.nan  # Its mean over no tokens would be 0, and look like a collapse.

        # Nothing can fail or be abandoned from here to the update, so the memory stays in step with the weights.
        memory["rewards"] = {name: x.state for name, x in scored.by_reward.items() if x.state is not None}
        memory["samples"] = scored.rows()
        if scales:
            memory["scales"] = scales
        side_terms = [term for scores in scored.by_reward.values() for term in scores.side_terms]
        return Rewarded(rewards, metrics, side_terms, masked)

    def _scales(self, samples: Samples) -> dict[str, Any]:
        memory = self._scoring.memory
        period = self._scoring.mixture.refresh_every
        if "scales" in memory and not (period and samples.step % period == 0):
            return memory["scales"]
        batches = self._sample_for_scales(samples.variables, samples.step)
        values, floored = bootstrapped_scales(np.concatenate([self._scoring.score(x).components for x in batches]))
        return plain({"values": values, "floored": floored})

    def _note_if_unrewarded(self, rewards: np.ndarray, step: int) -> None:
        """One such step may be bad luck in the prompts, and stopping on it would stop every resume there too."""
        self._unrewarded = self._unrewarded + 1 if np.isnan(rewards).all() else 0
        if self._unrewarded >= MAX_UNREWARDED_STEPS:
            raise UserError(f"every reward of the last {self._unrewarded} steps is missing, so nothing can be learnt")
        if self._unrewarded:
            logging.getLogger(__name__).warning("every reward of step %d is missing", step + 1)
