"""Writing a model's settings as in a Hugging Face folder, which transformers 4 and 5 read alike."""

import json
from pathlib import Path
from typing import Any

from softrl_jax.models import architectures

_STANDARD_TOKENS = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_LONGROPE = ("short_factor", "long_factor", "factor", "attention_factor")


def write_config(config: Any, tied_head: bool, folder: Path, dtype: str = "float32") -> None:
    """In transformers 5's words, and beside them in those of version 4, which ignores the others in silence."""
    settings = json.loads(config.to_json_string())
    settings.pop("auto_map", None)  # It names code that is not exported.
    text = architectures.text_part(config)
    if text is config:
        settings["architectures"] = [architectures.FAMILIES[config.model_type].model_class]
        text_settings = settings
    else:
        settings["architectures"] = [architectures.MULTIMODAL[config.model_type]]
        text_settings = settings["text_config"]
    for part in (settings, text_settings):
        part |= {"tie_word_embeddings": tied_head, "dtype": dtype, "torch_dtype": dtype}
    if text.model_type != "gpt2":
        text_settings |= _older_rope(text) | _older_windows(text)
    if text.model_type == "qwen3_moe":
        text_settings["num_experts"] = text.num_experts
    _write_json(folder / "config.json", settings)


def write_generation_config(generation: dict[str, Any], stop_ids: tuple[int, ...], folder: Path) -> None:
    settings = {**generation, "eos_token_id": list(stop_ids) or None}
    settings.pop("_from_model_config", None)  # With it, version 4 may take the stop ids from config.json instead.
    _write_json(folder / "generation_config.json", settings)


def write_tokenizer(tokenizer: Any, folder: Path) -> None:
    """As the generic class, which takes tokenizer.json as it is. A family's own class rebuilds it, by version."""
    # Before 4.52, several named templates are read only from tokenizer_config.json.
    tokenizer.save_pretrained(folder, save_jinja_files=not isinstance(tokenizer.chat_template, dict))
    path = folder / "tokenizer_config.json"
    settings = json.loads(path.read_text(encoding="utf-8"))
    for key in ("auto_map", "model_specific_special_tokens", "fix_mistral_regex"):
        settings.pop(key, None)
    special = tokenizer.special_tokens_map
    settings |= {
        "tokenizer_class": "PreTrainedTokenizerFast",
        # In version 4 the unnamed special tokens are "additional", and "extra" ones have names.
        "additional_special_tokens": list(map(str, tokenizer.extra_special_tokens)),
        "extra_special_tokens": {name: token for name, token in special.items() if name not in _STANDARD_TOKENS},
        # The rest would take the generic class's defaults, which differ from a family's and between versions.
        "add_prefix_space": getattr(tokenizer.backend_tokenizer.pre_tokenizer, "add_prefix_space", False),
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
        "padding_side": tokenizer.padding_side,
        "truncation_side": tokenizer.truncation_side,
    }
    _write_json(path, settings)


def _older_rope(config: Any) -> dict[str, Any]:
    rope = config.rope_parameters
    scaling = dict(rope.get("full_attention", rope))
    older = {"rope_theta": scaling.pop("rope_theta")}
    older["rope_scaling"] = None if scaling["rope_type"] == "default" else scaling
    if config.model_type == "gemma3_text":
        older["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
    if config.model_type == "phi3":
        older["partial_rotary_factor"] = scaling["partial_rotary_factor"]
        if older["rope_scaling"]:  # Version 4 refuses any key but the type and the factors.
            older["rope_scaling"] = {"type": "longrope"} | {key: scaling[key] for key in _LONGROPE if key in scaling}
    return older


def _older_windows(config: Any) -> dict[str, int]:
    """Before 4.53 there is no `layer_types`, only a number from which each family works them out."""
    if config.model_type not in ("qwen2", "qwen3", "cohere2", "gemma3_text"):
        return {}
    full = [kind == "full_attention" for kind in config.layer_types]
    if config.model_type in ("qwen2", "qwen3"):
        return {"max_window_layers": [*full, False].index(False)}
    return {"sliding_window_pattern": [*full, True].index(True) + 1}


def _write_json(path: Path, settings: dict[str, Any]) -> None:
    path.write_text(json.dumps(settings, indent=2, sort_keys=True) + "\n", encoding="utf-8")
