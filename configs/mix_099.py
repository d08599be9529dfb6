"""Solve : order = 0.99 : 0.01, the paper's best mix. It reports 0.363.

python -m experiments.zebra --config=configs/mix_099.py[:small]
"""

from ml_collections import ConfigDict

from softrl_jax.recipes.puzzle_config import defaults


def get_config(size: str = "") -> ConfigDict:
    config = defaults(size)
    config.reward.solve_weight = 0.99
    return config
