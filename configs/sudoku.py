"""The paper's mix on Sudoku, which was the task of its first version: 9x9, or 4x4 at :small.

python -m experiments.zebra --config=configs/sudoku.py[:small]
"""

from ml_collections import ConfigDict

from softrl_jax.recipes import puzzle_config, settings

_SMALL = {
    "puzzles.size": "4x4",
    "puzzles.train": 100_000,
    "model.layers": 1,
    "model.heads": 4,
    "sft.steps": 3000,
    "sft.order": "random",
    "sft.weight_decay": 0.01,
    "grpo.steps": 800,
    "grpo.prompts": 32,
    "grpo.learning_rate": 5e-4,
}


def get_config(size: str = "") -> ConfigDict:
    config = settings.change(puzzle_config.defaults(size), {"puzzles.task": "sudoku", "puzzles.max_clues": 0})
    return settings.sized(config, size, {"": {"puzzles.size": "9x9", "puzzles.train": 500_000}, "small": _SMALL})
