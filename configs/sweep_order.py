"""Order rewards on Zebra, beside their controls: a dense reward with no order, and more fine-tuning.

python -m experiments.sweep --config=configs/sweep_order.py[:small]
"""

from typing import Any

from ml_collections import ConfigDict

from softrl_jax.recipes import puzzle_config, sweep_config


def get_config(size: str = "") -> ConfigDict:
    base = puzzle_config.defaults(size)
    # An answer costs about as much in GRPO as in fine-tuning, so the control is given as many.
    answers = base.grpo.steps * base.grpo.prompts * base.grpo.group_size
    arms: dict[str, dict[str, Any]] = {
        "1 : 0": {"reward.solve_weight": 1.0},
        "0.99 : 0.01": {"reward.solve_weight": 0.99},
        "right moves": puzzle_config.by_move("right"),
        "forced moves": puzzle_config.by_move("forced"),
        "longer fine-tuning": {"sft.steps": base.sft.steps + answers // base.sft.batch_size, "grpo.steps": 0},
    }
    return sweep_config.of_five_seeds(base, size, arms)
