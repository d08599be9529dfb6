"""The paper's table: all seven mixes of solve and order rewards.

python -m experiments.sweep --config=configs/sweep_mix.py[:small]
"""

from ml_collections import ConfigDict

from softrl_jax.recipes import puzzle_config, settings, sweep_config

# The paper's regime: one layer soon levels off near its 28%. The runs are short, so that a laptop gets through all 35.
_SMALL = {"model.layers": 1, "model.heads": 4, "sft.steps": 1000, "grpo.steps": 200, "grpo.learning_rate": 3e-4}


def get_config(size: str = "") -> ConfigDict:
    weights = 1.0, 0.99, 0.95, 0.9, 0.75, 0.5, 0.0
    arms = {f"{weight:g} : {1 - weight:.2g}": {"reward.solve_weight": weight} for weight in weights}
    paper = {"start": 0.279, "1 : 0": 0.326, "0.99 : 0.01": 0.363, "0.9 : 0.1": 0.355, "0.75 : 0.25": 0.355}
    base = settings.sized(puzzle_config.defaults(size), size, {"": {}, "small": _SMALL})
    return sweep_config.of_five_seeds(base, size, arms, paper=paper)
