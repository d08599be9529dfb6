"""The ladder: naive self-verification, plus J votes an item.

python -m experiments.instruct --config=configs/sverl_votes.py[:small]
"""

from ml_collections import ConfigDict

from softrl_jax.recipes.text_config import self_verifying


def get_config(size: str = "") -> ConfigDict:
    config = self_verifying(size, verifier_weight=0.0, partition_weight=0.0)
    config.monitor.enabled = False
    return config
