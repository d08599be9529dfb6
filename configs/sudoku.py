"""Sudoku with mixed rewards, which the paper leaves open: 9x9, or 4x4 at :small.

python -m experiments.zebra --config=configs/sudoku.py[:small]
"""

from ml_collections import ConfigDict

from softrl_jax.recipes import puzzle_config, settings


def get_config(size: str = "") -> ConfigDict:
    config = settings.change(puzzle_config.defaults(size), {"puzzles.task": "sudoku", "puzzles.max_clues": 0})
    small = {"puzzles.size": "4x4", "puzzles.train": 100_000, "puzzles.test": 2048, "sft.steps": 600, "grpo.steps": 200}
    return settings.sized(config, size, {"": {"puzzles.size": "9x9", "puzzles.train": 500_000}, "small": small})
