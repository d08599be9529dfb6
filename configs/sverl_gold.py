"""The ladder: votes, plus co-training on gold labels.

python -m experiments.instruct --config=configs/sverl_gold.py[:small]
"""

from ml_collections import ConfigDict

from softrl_jax.recipes.text_config import self_verifying


def get_config(size: str = "") -> ConfigDict:
    config = self_verifying(size, gold_share=1.0, partition_weight=0.0)
    config.monitor.enabled = False
    return config
