"""The solve reward alone, 1 : 0. The paper reports 0.326.

python -m experiments.zebra --config=configs/mix_100.py[:small]
"""

from ml_collections import ConfigDict

from softrl_jax.recipes.puzzle_config import defaults


def get_config(size: str = "") -> ConfigDict:
    config = defaults(size)
    config.reward.solve_weight = 1.0
    return config
