"""The ladder's foot: one vote, and nothing holds the verifier in place. The paper reports IFEval 55.1.

python -m experiments.instruct --config=configs/sverl_naive.py[:small]
"""

from ml_collections import ConfigDict

from softrl_jax.recipes.text_config import self_verifying


def get_config(size: str = "") -> ConfigDict:
    config = self_verifying(size, verifier_weight=0.0, partition_weight=0.0)
    config.verifier.votes = 1
    config.monitor.enabled = False
    return config
