"""The puzzle recipe's defaults. docs/config.md explains each key."""

from typing import Any

from ml_collections import ConfigDict

from softrl_jax.recipes import settings

_SMALL = {
    "puzzles.encoding": "split",
    "puzzles.max_clues": 8,
    "puzzles.train": 250_000,
    "puzzles.validation": 1024,
    "puzzles.test": 4096,
    "model.layers": 2,
    "model.heads": 8,  # With 4, some seeds take thousands of steps longer to learn to chain clues.
    "model.width": 64,
    "model.max_length": 128,
    "sft.steps": 6000,
    "sft.batch_size": 64,
    "sft.order": "any",
    "sft.learning_rate": 6e-3,
    "sft.weight_decay": 0.3,
    "grpo.steps": 300,
    "grpo.prompts": 64,
    "grpo.group_size": 4,
    "evaluate_every": 300,
}


def defaults(size: str = "") -> ConfigDict:
    """The paper's size, or "small" for 2 CPU cores."""
    config = ConfigDict(
        {
            **settings.common("puzzles"),
            "log_every": 20,
            "evaluate_every": 500,
            "puzzles": {
                "task": "zebra",
                "size": "3x3",
                "encoding": "shah",
                "max_clues": 12,
                "tie_break": "clue",
                "seed": 0,
                "train": 2_000_000,
                "validation": 2048,
                "test": 8192,
                "train_file": "",
                "test_file": "",
            },
            "model": {"layers": 4, "heads": 4, "width": 256, "max_length": 512},
            "sft": {
                "steps": 10_000,
                "batch_size": 256,
                "order": "random",
                **settings.optimizer(2e-3, optimizer="muon", weight_decay=0.01, warmup_steps=100),
            },
            "grpo": settings.grpo(1500, 128, 1e-4, optimizer="muon", warmup_steps=20),
            "reward": {
                "functions": ("solve", "order"),
                "weights": (),
                "solve_weight": 0.99,
                "refresh_every": 0,
                "normalize_each": False,
            },
        }
    ).lock()
    return settings.sized(config, size, {"": {}, "small": _SMALL})


def by_move(reward: str) -> dict[str, Any]:
    """The changes that mix the solve reward evenly with a reward for each move.

    Advantages are scaled by the batch, so that the two weights still count in a group where one reward ties.
    """
    return {"reward.functions": ("solve", reward), "reward.solve_weight": 0.5, "grpo.scale": "batch"}
