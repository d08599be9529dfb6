"""From a Hugging Face config to ours."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from softrl_jax.errors import UserError
from softrl_jax.models.config import Experts, LayerConfig, ModelConfig, gpt2
from softrl_jax.models.rope import exact_length, rope_of


class Family(NamedTuple):
    model_class: str
    windows: str  # The layers with a sliding window: "none", "all", or those "listed" in `layer_types`.
    traits: Mapping[str, Any] = {}  # The fields of `ModelConfig` in which all its models differ from Llama.


_COHERE = {"centred_norm": True, "parallel_block": True, "interleaved_rope": True}
_GEMMA = {"qk_norm": True, "norm_offset": 1.0, "output_norms": True}
_OLMO = {"whole_qk_norm": True, "input_norms": False, "output_norms": True}
FAMILIES = {
    "cohere2": Family("Cohere2ForCausalLM", "listed", _COHERE),
    "gemma3_text": Family("Gemma3ForCausalLM", "listed", _GEMMA),
    "gpt2": Family("GPT2LMHeadModel", "none"),
    "llama": Family("LlamaForCausalLM", "none"),
    "ministral": Family("MinistralForCausalLM", "listed"),
    "ministral3": Family("Ministral3ForCausalLM", "all"),
    "mistral": Family("MistralForCausalLM", "all"),
    "mixtral": Family("MixtralForCausalLM", "all"),
    "olmo2": Family("Olmo2ForCausalLM", "none", _OLMO),
    "olmo3": Family("Olmo3ForCausalLM", "listed", _OLMO),
    "olmoe": Family("OlmoeForCausalLM", "none", {"whole_qk_norm": True}),
    "phi3": Family("Phi3ForCausalLM", "all"),
    "qwen2": Family("Qwen2ForCausalLM", "listed", {"qkv_bias": True, "out_bias": False}),
    "qwen3": Family("Qwen3ForCausalLM", "listed", {"qk_norm": True}),
    "qwen3_moe": Family("Qwen3MoeForCausalLM", "all", {"qk_norm": True}),
    "smollm3": Family("SmolLM3ForCausalLM", "listed"),
}
# Models that also read images, with their classes. Their `text_config` is of one of the families.
MULTIMODAL = {"gemma3": "Gemma3ForConditionalGeneration", "mistral3": "Mistral3ForConditionalGeneration"}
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
    "clip_qkv": None,
    "mlp_only_layers": None,
}


def _unsupported(setting: str, value: Any) -> UserError:
    return UserError(f"the model's setting {setting} = {value!r} is not supported")


def require_family(model_type: Any) -> None:
    if model_type not in (known := sorted([*FAMILIES, *MULTIMODAL])):
        raise UserError(f"the architecture '{model_type}' is not supported; these are: {', '.join(known)}")


def text_part(config: Any) -> Any:
    """The config of the decoder alone."""
    return config.text_config if config.model_type in MULTIMODAL else config


def translate(config: Any) -> ModelConfig:
    """`config` is a transformers config, so its family's defaults and older spellings are already resolved."""
    hf = text_part(config)
    require_family(family := hf.model_type)
    for setting, required in _REQUIRED.items():
        for value in (getattr(config, setting, required), getattr(hf, setting, required)):
            if bool(value) != bool(required):
                raise _unsupported(setting, value)
    setting = {"gpt2": "activation_function", "gemma3_text": "hidden_activation"}.get(family, "hidden_act")
    if getattr(hf, setting) not in _ACTIVATIONS:
        raise _unsupported(setting, getattr(hf, setting))
    fields: dict[str, Any] = {
        "activation": _ACTIVATIONS[getattr(hf, setting)],
        "tied_head": bool(config.tie_word_embeddings),
    }
    if family == "gpt2":
        fields |= {"mlp_width": hf.n_inner or 4 * hf.n_embd, "norm_eps": hf.layer_norm_epsilon}
        return gpt2(hf.vocab_size, hf.n_layer, hf.n_embd, hf.n_head, hf.n_positions, **fields)
    return ModelConfig(**fields | _usual_fields(hf) | dict(FAMILIES[family].traits) | _own_fields(hf))


def _usual_fields(hf: Any) -> dict[str, Any]:
    """From the settings that nearly all families spell alike."""
    head_dim = getattr(hf, "head_dim", None) or hf.hidden_size // hf.num_attention_heads
    kinds = _layer_types(hf)
    biased = bool(getattr(hf, "attention_bias", False))
    return {
        "vocab_size": hf.vocab_size,
        "width": hf.hidden_size,
        "mlp_width": hf.intermediate_size,
        "heads": hf.num_attention_heads,
        "kv_heads": hf.num_key_value_heads,
        "head_dim": head_dim,
        "layers": tuple(_layer(hf, index, kind, head_dim) for index, kind in enumerate(kinds)),
        "max_length": min(exact_length(_rope(hf, kind), hf.max_position_embeddings) for kind in kinds),
        "norm_eps": hf.layer_norm_eps if hf.model_type == "cohere2" else hf.rms_norm_eps,
        "qkv_bias": biased,
        "out_bias": biased,
    }


def _own_fields(hf: Any) -> dict[str, Any]:
    """From the settings that only some families have."""
    match hf.model_type:
        case "llama" | "smollm3":
            return {"mlp_bias": hf.mlp_bias}
        case "cohere2":
            return {"logit_scale": hf.logit_scale}
        case "gemma3_text":
            return {"embedding_scale": hf.hidden_size**0.5, "query_scale": hf.query_pre_attn_scalar**-0.5}
        case "mixtral":
            return {"experts": _experts(hf, normalised=True)}
        case "olmoe":
            return {"experts": _experts(hf, hf.norm_topk_prob)}
        case "qwen3_moe":
            if hf.decoder_sparse_step != 1:
                raise _unsupported("decoder_sparse_step", hf.decoder_sparse_step)
            return {"experts": _experts(hf, hf.norm_topk_prob), "mlp_width": hf.moe_intermediate_size}
    return {}


def _experts(hf: Any, normalised: bool) -> Experts:
    if not 0 < hf.num_experts_per_tok <= hf.num_experts:
        raise UserError(f"the model has num_experts_per_tok = {hf.num_experts_per_tok} and {hf.num_experts} experts")
    return Experts(hf.num_experts, hf.num_experts_per_tok, normalised)


def _layer_types(hf: Any) -> list[str]:
    windows = FAMILIES[hf.model_type].windows
    if windows == "listed" and hf.layer_types:
        return hf.layer_types
    kind = "sliding_attention" if windows == "all" and hf.sliding_window else "full_attention"
    return [kind] * hf.num_hidden_layers


def _rope(hf: Any, kind: str) -> Mapping[str, Any]:
    return hf.rope_parameters.get(kind, hf.rope_parameters)


def _layer(hf: Any, index: int, kind: str, head_dim: int) -> LayerConfig:
    if kind not in ("full_attention", "sliding_attention"):
        raise _unsupported("layer_types", kind)
    window = hf.sliding_window if kind == "sliding_attention" else None
    if hf.model_type == "cohere2" and window is None:
        return LayerConfig()  # Its global layers have no position encoding.
    if hf.model_type == "smollm3" and not hf.no_rope_layers[index]:  # Despite the name, a 1 there means RoPE.
        return LayerConfig(window)
    rope = _rope(hf, kind)
    if rope.get("partial_rotary_factor", 1) != 1 and hf.model_type != "phi3":
        raise _unsupported("partial_rotary_factor", rope["partial_rotary_factor"])
    return LayerConfig(window, *rope_of(rope, head_dim, hf.max_position_embeddings))
