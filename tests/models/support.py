"""Tiny random models of each family, made by transformers."""

import copy
import re

import jax
import numpy as np
import transformers

from softrl_jax.models.attention import Tree
from softrl_jax.models.decoder import Decoder
from tests.support import byte_tokenizer

TOKENS = {"vocab_size": 264, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 256}
SIZES = {
    **TOKENS,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
}
WINDOWED = {"num_hidden_layers": 2, "sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
ORIGINAL = {"original_max_position_embeddings": 64}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL}
LINEAR = {"rope_type": "linear", "factor": 8.0}
YARN = {"rope_type": "yarn", "factor": 4.0, **ORIGINAL}
LONGROPE = {"type": "longrope", "short_factor": [1.0, 1.5, 2.0], "long_factor": [3.0, 5.0, 9.0]}
GEMMA = {**SIZES, **WINDOWED, "head_dim": 16, "rope_scaling": LINEAR}
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION |= {"image_size": 8, "patch_size": 4}
MINISTRAL3 = {**YARN, "rope_theta": 100.0, "mscale": 1.0, "mscale_all_dim": 0.5, "llama_4_scaling_beta": 0.1}
# Each has the features of its family's released configs, in their spelling. More than 4 layers run in a scan.
FAMILIES = {
    "llama": {**SIZES, "mlp_bias": True, "rope_theta": 100.0, "rope_scaling": LLAMA3},
    "qwen2": {**SIZES, **WINDOWED, "use_sliding_window": True},
    "qwen3": {**SIZES, "head_dim": 16, "attention_bias": True, "rope_theta": 100.0, "rope_scaling": YARN},
    "cohere2": {**SIZES, **WINDOWED, "logit_scale": 0.25},
    "gemma3_text": GEMMA,
    "gemma3": {"text_config": GEMMA, "vision_config": VISION, "mm_tokens_per_image": 4, "eos_token_id": [256, 9]},
    "gpt2": {**TOKENS, "n_embd": 32, "n_layer": 2, "n_head": 4},
    "mistral": {**SIZES, "sliding_window": 4, "head_dim": 16},
    "ministral": {**SIZES, **WINDOWED, "head_dim": 8},
    "mistral3": {
        "text_config": {**SIZES, "model_type": "ministral3", "head_dim": 8, "rope_parameters": MINISTRAL3},
        "vision_config": {**VISION, "model_type": "pixtral", "head_dim": 4},
        "tie_word_embeddings": False,
    },
    "smollm3": {**SIZES, "num_hidden_layers": 5, "rope_theta": 100.0},
    "olmo2": SIZES,
    "olmo3": {**SIZES, "num_hidden_layers": 5, "sliding_window": 4, "rope_scaling": {**YARN, "attention_factor": 1.2}},
    "phi3": {**SIZES, **ORIGINAL, "sliding_window": 6, "partial_rotary_factor": 0.75, "rope_scaling": LONGROPE},
    "qwen3_moe": {
        **SIZES,
        "num_hidden_layers": 5,
        "moe_intermediate_size": 12,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "norm_topk_prob": True,
    },
    "mixtral": {**SIZES, "num_local_experts": 3, "sliding_window": 4},
    "olmoe": {**SIZES, "num_experts": 5, "num_experts_per_tok": 3},
}
IDS = np.random.default_rng(0).integers(10, 250, (2, 14))
FORK = 8


def config_for(family, **changes):
    return transformers.AutoConfig.for_model(family, **copy.deepcopy(FAMILIES[family] | changes))


def model_class(family):
    return transformers.AutoModelForImageTextToText if family == "mistral3" else transformers.AutoModelForCausalLM


def shaken(model, only=""):
    """With large random weights, so that faults show."""
    import torch

    torch.manual_seed(0)
    for name, parameter in model.eval().named_parameters():
        if re.search(only, name):
            parameter.data += 0.2 * torch.randn_like(parameter)
    return model


def saved_model(family, folder, changes=None, **options):
    import torch

    torch.manual_seed(0)
    model = shaken(model_class(family).from_config(config_for(family, **changes or {})))
    model.save_pretrained(folder, **options)
    byte_tokenizer().save_pretrained(folder)
    return model


@jax.jit(static_argnums=(0, 3))
def _logits(model, variables, ids, fork):
    return model.logits(variables, model.hidden(variables, Tree.from_ids(ids[:, :fork], ids[:, None, fork:]))[0])


def our_logits(pretrained, variables, ids=IDS, fork=FORK):
    return _logits(Decoder(pretrained.architecture, "float32"), variables, ids, fork)


def their_logits(model, ids=IDS, fork=FORK):
    import torch

    with torch.no_grad():
        return model(torch.tensor(ids)).logits[:, fork:].numpy()
