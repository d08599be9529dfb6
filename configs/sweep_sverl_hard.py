"""The self-verification ladder on the hard testbed: a verifier that leans to Yes, and next to no gold labels.

python -m experiments.sweep --config=configs/sweep_sverl_hard.py

The testbed has one size, which a laptop can run, so :small changes nothing.
"""

from ml_collections import ConfigDict

from softrl_jax.cli import load_config
from softrl_jax.recipes import settings


def get_config(size: str = "") -> ConfigDict:
    return settings.sized(load_config("sweep_sverl:hard")[0], size, {"": {}, "small": {}})
