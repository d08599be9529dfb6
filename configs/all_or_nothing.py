"""Checklists without partial credit: the reward is 1 only if every item passes.

python -m experiments.instruct --config=configs/all_or_nothing.py[:small]
"""

from ml_collections import ConfigDict

from softrl_jax.recipes.text_config import defaults


def get_config(size: str = "") -> ConfigDict:
    config = defaults(size)
    config.reward.partial_credit = 0.0
    return config
