"""Soft-RLVR: checklist rewards from a learned verifier. The paper reports IFEval 73.89 to 84.20.

python -m experiments.instruct --config=configs/soft_rlvr.py[:small]

The paper's size trains Command R7B, and needs GPT-OSS-20B at --config.verifier.server.base_url.
:small is the testbed, and :smollm2 is SmolLM2-135M-Instruct, judged by a warmed-up copy of its first 8 layers.
"""

from ml_collections import ConfigDict

from softrl_jax.recipes.text_config import defaults


def get_config(size: str = "") -> ConfigDict:
    return defaults(size)
