"""The self-verification ladder: each rung adds one stabiliser, and a frozen verifier is the comparison.

python -m experiments.sweep --config=configs/sweep_sverl.py[:small]
"""

from ml_collections import ConfigDict

from softrl_jax.cli import load_config
from softrl_jax.recipes import sweep_config

RUNGS = {
    "naive": "sverl_naive",
    "+ votes": "sverl_votes",
    "+ gold": "sverl_gold",
    "+ replay": "sverl_replay",
    "+ partition penalty": "soft_sverl",
    "frozen verifier": "sverl_frozen",
}


def get_config(size: str = "") -> ConfigDict:
    base = load_config(f"soft_sverl:{size}")[0]
    arms = {label: sweep_config.differences(base, load_config(f"{name}:{size}")[0]) for label, name in RUNGS.items()}
    # A rung that collapses should show it, not stop.
    arms = {label: changes | {"monitor.enabled": False} for label, changes in arms.items()}
    paper = {"start": 0.7389, "naive": 0.551, "+ partition penalty": 0.7477, "frozen verifier": 0.85}
    return sweep_config.defaults(base, arms, seeds=range(5), paper=paper)
