"""Fine-tuning on answers in the solver's order, with no GRPO.

python -m experiments.zebra --config=configs/sft_solver_order.py[:small]
"""

from ml_collections import ConfigDict

from softrl_jax.recipes.puzzle_config import defaults


def get_config(size: str = "") -> ConfigDict:
    config = defaults(size)
    config.sft.order = "solver"
    config.grpo.steps = 0
    return config
