"""The baseline: one Yes or No on the whole response.

python -m experiments.instruct --config=configs/holistic.py[:small]
"""

from ml_collections import ConfigDict

from softrl_jax.recipes.text_config import defaults


def get_config(size: str = "") -> ConfigDict:
    config = defaults(size)
    config.reward.holistic = True
    return config
