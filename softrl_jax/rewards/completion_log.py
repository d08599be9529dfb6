"""completions.jsonl: whole groups from training, with their rewards and advantages."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from softrl_jax.objectives.grpo import advantages
from softrl_jax.rewards.scoring import Scored
from softrl_jax.training.run_folder import COMPLETIONS, Run

_STEPS_A_DOUBLING = 32
_advantages = jax.jit(advantages, static_argnums=1)


def is_logged(step: int) -> bool:
    """Steps 1 to 64, then every second up to 128, every fourth up to 256, and so on, however long the run is."""
    doublings = (step // (2 * _STEPS_A_DOUBLING)).bit_length()
    return step % 2**doublings == 0


@dataclass(frozen=True)
class CompletionLog:
    run: Run
    scale: str  # Of the advantages.

    def add(self, scored: Scored, rewards: np.ndarray) -> None:
        """The step's first group and, if that is tied, the first that is not. `rewards` is [B, G]."""
        step = scored.samples.step + 1  # As in the step's row of metrics.
        if not is_logged(step):
            return
        advantage = np.asarray(_advantages(rewards.astype(np.float32), self.scale))
        for group in sorted({0, int(advantage.any(-1).argmax())}):
            completions = _completions(scored, group, rewards[group], advantage[group])
            prompt = scored.samples.examples[group].text
            self.run.append(COMPLETIONS, {"step": step, "prompt": prompt, "completions": completions})


def _completions(scored: Scored, group: int, rewards: np.ndarray, advantage: np.ndarray) -> list[dict[str, Any]]:
    rows = []
    for member, reply in enumerate(scored.samples.replies[group]):
        index = group * len(rewards) + member
        row = {
            "text": reply.text,
            "reward": rewards[member],
            "advantage": advantage[member],
            "finished": reply.finished,
            "tokens": len(reply.ids),
            "rewards": scored.rewards(index),
            "extra": scored.details(index).get("extra", {}),
        }
        details = [scores.details[index] for scores in scored.by_reward.values() if scores.details]
        if verdicts := [verdict for of_reward in details for verdict in of_reward.get("verdicts", ())]:
            row["verdicts"] = verdicts
        rows.append(row)
    return rows
