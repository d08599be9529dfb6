"""Checklist against holistic rewards, as the verifier gets noisier.

python -m experiments.sweep --config=configs/sweep_holistic.py[:small]
"""

from ml_collections import ConfigDict

from softrl_jax.recipes import sweep_config, text_config


def get_config(size: str = "") -> ConfigDict:
    arms = {"holistic": {"reward.holistic": True}, "checklist": {"reward.holistic": False}}
    grid = {"verifier.flip_rate": (0.0, 0.2, 0.4)}
    return sweep_config.defaults(text_config.defaults(size), arms, grid, seeds=range(5))
