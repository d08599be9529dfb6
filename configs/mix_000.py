"""The order reward alone, 0 : 1.

python -m experiments.zebra --config=configs/mix_000.py[:small]
"""

from ml_collections import ConfigDict

from softrl_jax.recipes.puzzle_config import defaults


def get_config(size: str = "") -> ConfigDict:
    config = defaults(size)
    config.reward.solve_weight = 0.0
    return config
