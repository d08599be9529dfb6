"""The best order reward that we found: each move is credited if it is right and its cell is forced at that point.

python -m experiments.zebra --config=configs/order_best.py[:small]
"""

from ml_collections import ConfigDict

from softrl_jax.recipes import puzzle_config, settings


def get_config(size: str = "") -> ConfigDict:
    return settings.change(puzzle_config.defaults(size), puzzle_config.by_move("forced"))
