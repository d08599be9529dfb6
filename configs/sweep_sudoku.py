"""Order rewards on Sudoku, each beside its control without an order.

python -m experiments.sweep --config=configs/sweep_sudoku.py[:small]
"""

from typing import Any

from ml_collections import ConfigDict

from softrl_jax.cli import load_config
from softrl_jax.recipes import puzzle_config, sweep_config

_LONGER = 1.77  # At :small, the further steps take as long as GRPO does.
# Chosen on validation puzzles at :small. The other arms did best at the config's own rate.
_RATES = {"1 : 0": 2.5e-4, "right moves": 1e-3}


def get_config(size: str = "") -> ConfigDict:
    base = load_config(f"sudoku:{size}")[0]
    arms: dict[str, dict[str, Any]] = {
        "1 : 0": {"reward.solve_weight": 1.0},
        "0.99 : 0.01": {"reward.solve_weight": 0.99},
        "cells": {"reward.functions": ("cells", "order"), "reward.solve_weight": 1.0},
        "cells and order": {"reward.functions": ("cells", "order"), "reward.solve_weight": 0.75},
        "right moves": puzzle_config.by_move("right"),
        "forced moves": puzzle_config.by_move("forced"),
        "longer fine-tuning": {"sft.steps": round(_LONGER * base.sft.steps), "grpo.steps": 0},
    }
    for label, rate in _RATES.items() if size else ():
        arms[label]["grpo.learning_rate"] = rate
    return sweep_config.of_five_seeds(base, size, arms)
