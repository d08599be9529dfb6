"""Solve : order = 0.9 : 0.1. The paper reports about 0.355.

python -m experiments.zebra --config=configs/mix_090.py[:small]
"""

from ml_collections import ConfigDict

from softrl_jax.recipes.puzzle_config import defaults


def get_config(size: str = "") -> ConfigDict:
    config = defaults(size)
    config.reward.solve_weight = 0.9
    return config
