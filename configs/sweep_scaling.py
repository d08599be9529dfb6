"""Does a small order weight matter only because advantages are divided by the group's deviation?

python -m experiments.sweep --config=configs/sweep_scaling.py[:small]
"""

from ml_collections import ConfigDict

from softrl_jax.recipes import sweep_config


def get_config(size: str = "") -> ConfigDict:
    arms = {"group std": {"grpo.scale": "group"}, "no scaling": {"grpo.scale": "none"}}
    return sweep_config.of_puzzles(size, arms, grid={"reward.solve_weight": (1.0, 0.99, 0.75)})
