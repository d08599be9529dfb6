"""Solve : order = 0.5 : 0.5.

python -m experiments.zebra --config=configs/mix_050.py[:small]
"""

from ml_collections import ConfigDict

from softrl_jax.recipes.puzzle_config import defaults


def get_config(size: str = "") -> ConfigDict:
    config = defaults(size)
    config.reward.solve_weight = 0.5
    return config
