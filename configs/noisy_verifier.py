"""The verifier-quality ablation: a share of the verdicts is flipped at random.

python -m experiments.instruct --config=configs/noisy_verifier.py[:small]
"""

from ml_collections import ConfigDict

from softrl_jax.recipes.text_config import defaults


def get_config(size: str = "") -> ConfigDict:
    config = defaults(size)
    config.verifier.flip_rate = 0.25
    return config
