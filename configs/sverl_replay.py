"""The ladder: votes and gold, plus replay. soft_sverl.py adds the partition penalty.

python -m experiments.instruct --config=configs/sverl_replay.py[:small]
"""

from ml_collections import ConfigDict

from softrl_jax.recipes.text_config import self_verifying


def get_config(size: str = "") -> ConfigDict:
    config = self_verifying(size, partition_weight=0.0)
    config.monitor.enabled = False
    return config
