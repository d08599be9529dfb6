"""The ladder's external comparison: the same starting weights, judged by a frozen copy of them.

python -m experiments.instruct --config=configs/sverl_frozen.py[:small]
"""

from ml_collections import ConfigDict

from softrl_jax.recipes.text_config import self_verifying


def get_config(size: str = "") -> ConfigDict:
    config = self_verifying(size)
    config.verifier.kind = "local"
    return config
