"""Soft-SVeRL: the policy is its own verifier, with every stabiliser. The paper reports IFEval 73.89 to 74.77.

python -m experiments.instruct --config=configs/soft_sverl.py[:small]
"""

from ml_collections import ConfigDict

from softrl_jax.recipes.text_config import self_verifying


def get_config(size: str = "") -> ConfigDict:
    return self_verifying(size)
