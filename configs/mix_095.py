"""Solve : order = 0.95 : 0.05.

python -m experiments.zebra --config=configs/mix_095.py[:small]
"""

from ml_collections import ConfigDict

from softrl_jax.recipes.puzzle_config import defaults


def get_config(size: str = "") -> ConfigDict:
    config = defaults(size)
    config.reward.solve_weight = 0.95
    return config
