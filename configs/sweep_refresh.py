"""Frozen scales, as in the paper, against scales measured again every 40 steps.

python -m experiments.sweep --config=configs/sweep_refresh.py[:small]
"""

from ml_collections import ConfigDict

from softrl_jax.recipes import sweep_config


def get_config(size: str = "") -> ConfigDict:
    arms = {"frozen": {"reward.refresh_every": 0}, "refreshed": {"reward.refresh_every": 40}}
    return sweep_config.of_puzzles(size, arms, grid={"reward.solve_weight": (0.99, 0.75)})
