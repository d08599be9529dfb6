"""The upper baseline: the rule checkers give the verdicts.

python -m experiments.instruct --config=configs/oracle.py[:small]
"""

from ml_collections import ConfigDict

from softrl_jax.recipes.text_config import defaults


def get_config(size: str = "") -> ConfigDict:
    config = defaults(size)
    config.verifier.kind = "oracle"
    return config
