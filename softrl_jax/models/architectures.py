"""From a Hugging Face config to ours, and from our weights' names to theirs."""

from typing import Any, NamedTuple

import numpy as np

from softrl_jax.errors import UserError
from softrl_jax.models.config import LayerConfig, ModelConfig, gpt2
from softrl_jax.runtime.weights import LAYERS

CLASSES = {
    "cohere2": "Cohere2ForCausalLM",
    "gemma3_text": "Gemma3ForCausalLM",
    "gpt2": "GPT2LMHeadModel",
    "llama": "LlamaForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}
FAMILIES = tuple(CLASSES)
_ACTIVATIONS = {"silu": "silu", "gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh"}
# Settings that change the computation, with the one value that we implement.
_REQUIRED = {
    "quantization_config": None,
    "transformers_weights": None,
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
    "use_bidirectional_attention": False,
    "add_cross_attention": False,
    "scale_attn_by_inverse_layer_idx": False,
    "scale_attn_weights": True,
}


def _unsupported(setting: str, value: Any) -> UserError:
    return UserError(f"the model's setting {setting} = {value!r} is not supported")


def require_family(model_type: Any) -> None:
    if model_type not in FAMILIES:
        raise UserError(f"the architecture '{model_type}' is not supported; these are: {', '.join(FAMILIES)}")


def translate(hf: Any) -> ModelConfig:
    """`hf` is a transformers config, so its family's defaults and older spellings are already resolved."""
    require_family(family := hf.model_type)
    for setting, required in _REQUIRED.items():
        if bool(value := getattr(hf, setting, required)) != bool(required):
            raise _unsupported(setting, value)
    setting = {"gpt2": "activation_function", "gemma3_text": "hidden_activation"}.get(family, "hidden_act")
    if getattr(hf, setting) not in _ACTIVATIONS:
        raise _unsupported(setting, getattr(hf, setting))
    shared = {"activation": _ACTIVATIONS[getattr(hf, setting)], "tied_head": hf.tie_word_embeddings}
    if family == "gpt2":
        shared |= {"mlp_width": hf.n_inner or 4 * hf.n_embd, "norm_eps": hf.layer_norm_epsilon}
        return gpt2(hf.vocab_size, hf.n_layer, hf.n_embd, hf.n_head, hf.n_positions, **shared)

    if family == "cohere2":
        shared |= {"centred_norm": True, "parallel_block": True, "interleaved_rope": True}
        shared |= {"logit_scale": hf.logit_scale}
    if family == "gemma3_text":
        shared |= {"norm_offset": 1.0, "output_norms": True, "embedding_scale": hf.hidden_size**0.5}
        shared |= {"query_scale": hf.query_pre_attn_scalar**-0.5}
    head_dim = getattr(hf, "head_dim", None) or hf.hidden_size // hf.num_attention_heads
    kinds = (family != "llama" and hf.layer_types) or ["full_attention"] * hf.num_hidden_layers
    biased = family != "qwen2" and hf.attention_bias
    return ModelConfig(
        vocab_size=hf.vocab_size,
        width=hf.hidden_size,
        mlp_width=hf.intermediate_size,
        heads=hf.num_attention_heads,
        kv_heads=hf.num_key_value_heads,
        head_dim=head_dim,
        layers=tuple(_layer(hf, kind, head_dim) for kind in kinds),
        max_length=hf.max_position_embeddings,
        norm_eps=hf.layer_norm_eps if family == "cohere2" else hf.rms_norm_eps,
        qk_norm=family in ("qwen3", "gemma3_text"),
        qkv_bias=family == "qwen2" or biased,
        out_bias=biased,
        mlp_bias=family == "llama" and hf.mlp_bias,
        **shared,
    )


def _layer(hf: Any, kind: str, head_dim: int) -> LayerConfig:
    if kind not in ("full_attention", "sliding_attention"):
        raise _unsupported("layer_types", kind)
    window = hf.sliding_window if kind == "sliding_attention" else None
    if hf.model_type == "cohere2" and window is None:
        return LayerConfig()  # Its global layers have no position encoding.
    rope = hf.rope_parameters.get(kind, hf.rope_parameters)
    if rope.get("partial_rotary_factor", 1) != 1:
        raise _unsupported("partial_rotary_factor", rope["partial_rotary_factor"])
    frequencies = 1 / rope["rope_theta"] ** (np.arange(0, head_dim, 2) / head_dim)
    if rope["rope_type"] == "linear":
        frequencies /= rope["factor"]
    elif rope["rope_type"] == "llama3":
        # Waves that turn few times in the original context are slowed, fast ones are kept, and the rest blended.
        turns = rope["original_max_position_embeddings"] * frequencies / (2 * np.pi)
        kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
        frequencies *= kept + (1 - kept) / rope["factor"]
    elif rope["rope_type"] != "default":
        raise _unsupported("rope_type", rope["rope_type"])
    return LayerConfig(window, tuple(frequencies.tolist()))


class Source(NamedTuple):
    """Where one of our arrays is in a checkpoint."""

    name: str
    transposed: bool = False  # GPT-2 stores matrices [in, out].
    third: int | None = None  # It also fuses query, key and value.


_NAMES = {
    "embedding": "model.embed_tokens",
    "head": "lm_head",
    "final_norm": "model.norm",
    "attention_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
    "query": "self_attn.q_proj",
    "key": "self_attn.k_proj",
    "value": "self_attn.v_proj",
    "out": "self_attn.o_proj",
    "query_norm": "self_attn.q_norm",
    "key_norm": "self_attn.k_norm",
    "gate": "mlp.gate_proj",
    "up": "mlp.up_proj",
    "down": "mlp.down_proj",
}
_GEMMA_NAMES = _NAMES | {
    "attention_output_norm": "post_attention_layernorm",
    "mlp_norm": "pre_feedforward_layernorm",
    "mlp_output_norm": "post_feedforward_layernorm",
}
_FUSED = ("query", "key", "value")
_GPT2_NAMES = dict.fromkeys(_FUSED, "attn.c_attn") | {
    "embedding": "transformer.wte",
    "position_embedding": "transformer.wpe",
    "head": "lm_head",
    "final_norm": "transformer.ln_f",
    "attention_norm": "ln_1",
    "mlp_norm": "ln_2",
    "out": "attn.c_proj",
    "up": "mlp.c_fc",
    "down": "mlp.c_proj",
}


def sources_of(family: str, path: tuple[str, ...], shape: tuple[int, ...]) -> list[Source]:
    """One for each layer of a block's array, and one for any other array."""
    return [source_of(family, path, index) for index in range(shape[0] if path[0] == LAYERS else 1)]


def source_of(family: str, path: tuple[str, ...], index: int = 0) -> Source:
    names = {"gpt2": _GPT2_NAMES, "gemma3_text": _GEMMA_NAMES}.get(family, _NAMES)
    if path[0] != LAYERS:
        return Source(f"{names[path[0]]}.{path[1] if path[1:] else 'weight'}")
    module, leaf = path[1:]
    if family != "gpt2":
        return Source(f"model.layers.{index}.{names[module]}.{leaf}")
    return Source(
        f"transformer.h.{index}.{names[module]}.{leaf}", True, _FUSED.index(module) if module in _FUSED else None
    )
