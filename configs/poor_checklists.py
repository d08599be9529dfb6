"""The checklist-quality ablation: some items are missing, and some belong to another prompt.

python -m experiments.instruct --config=configs/poor_checklists.py[:small]
"""

from ml_collections import ConfigDict

from softrl_jax.recipes.text_config import defaults


def get_config(size: str = "") -> ConfigDict:
    config = defaults(size)
    config.checklists.drop_share = 0.25
    config.checklists.wrong_share = 0.25
    return config
