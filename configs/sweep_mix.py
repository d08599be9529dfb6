"""The paper's table: all seven mixes of solve and order rewards.

python -m experiments.sweep --config=configs/sweep_mix.py[:small]
"""

from ml_collections import ConfigDict

from softrl_jax.recipes import puzzle_config, settings, sweep_config


def get_config(size: str = "") -> ConfigDict:
    weights = 1.0, 0.99, 0.95, 0.9, 0.75, 0.5, 0.0
    arms = {f"{weight:g} : {1 - weight:.2g}": {"reward.solve_weight": weight} for weight in weights}
    paper = {"start": 0.279, "1 : 0": 0.326, "0.99 : 0.01": 0.363, "0.9 : 0.1": 0.355, "0.75 : 0.25": 0.355}
    # At :small each run is a third as long as it is alone, so that a laptop gets through all 35.
    base = settings.sized(puzzle_config.defaults(size), size, {"": {}, "small": {"grpo.steps": 200}})
    return sweep_config.of_five_seeds(base, size, arms, paper=paper)
