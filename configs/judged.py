"""A starting point for your own prompts and judge server: Soft-RLVR on SmolLM2-135M-Instruct.

python -m experiments.instruct --config=configs/judged.py --config.data.source=FILE \
    --config.verifier.server.base_url=URL --config.verifier.model=NAME
"""

from ml_collections import ConfigDict

from softrl_jax.recipes import settings, text_config


def get_config(size: str = "") -> ConfigDict:
    model = {"model.name": "HuggingFaceTB/SmolLM2-135M-Instruct", "remat": False, "mesh.fsdp": 1}
    training = {"grpo.steps": 100, "grpo.prompts": 4, "grpo.max_new_tokens": 128, "grpo.learning_rate": 1e-5}
    config = settings.change(text_config.defaults(), model | training | {"evaluation.benchmarks": ()})
    return settings.sized(config, size, {"": {}, "small": {"grpo.steps": 20, "grpo.max_new_tokens": 48}})
