"""Reading a model's tokenizer."""

from pathlib import Path
from typing import Any

from softrl_jax.errors import UserError
from softrl_jax.models import architectures
from softrl_jax.models.folders import one_line, read_json

_VOCABULARIES = ["tokenizer.json", "tokenizer.model", "vocab.json"]
_TEKKEN = "tekken.json"
_TEKKEN_TOKENS = 131072
PROCESSOR_TEMPLATE = "chat_template.json"
PATTERNS = [
    *_VOCABULARIES,
    "tokenizer.*.json",
    _TEKKEN,
    "merges.txt",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
]


def are_in(folder: Path) -> bool:
    return any((folder / file).exists() for file in (*_VOCABULARIES, _TEKKEN))


def read(folder: Path, config: Any, name: str) -> Any:
    """`config` is the model's, and `name` is for messages."""
    if not are_in(folder):
        raise UserError(f"'{name}' has no tokenizer files")
    try:
        tokenizer = _read(folder, architectures.text_part(config))
    except Exception as error:  # The tokenizers library raises nothing more specific.
        raise UserError(f"cannot read the tokenizer of '{name}': {one_line(error)}") from None
    is_multimodal = config.model_type in architectures.MULTIMODAL
    if is_multimodal and not tokenizer.chat_template and (folder / PROCESSOR_TEMPLATE).exists():
        tokenizer.chat_template = read_json(folder / PROCESSOR_TEMPLATE).get("chat_template")
    return tokenizer


def _read(folder: Path, config: Any) -> Any:
    from transformers import AutoTokenizer

    has_tekken = (folder / _TEKKEN).exists()
    if has_tekken and not (folder / "tokenizer.json").exists():
        return _from_tekken(folder)
    # Some tokenizer.json files that were made from Tekken split text by another pattern than the model was trained on.
    is_tekken = has_tekken or (config.model_type in ("mistral", "ministral") and config.vocab_size == _TEKKEN_TOKENS)
    options = {"fix_mistral_regex": True} if is_tekken else {}
    # With mistral-common installed, the default is a tokenizer that has no Jinja template and cannot be exported.
    return AutoTokenizer.from_pretrained(folder, trust_remote_code=False, mistral_format=False, **options)


def _from_tekken(folder: Path) -> Any:
    """`AutoTokenizer` would give it no special tokens."""
    from transformers.integrations.mistral import convert_tekken_tokenizer

    settings = folder / "tokenizer_config.json"
    template = read_json(settings).get("chat_template") if settings.exists() else None
    tokenizer = convert_tekken_tokenizer(str(folder / _TEKKEN), template)
    if not tokenizer.chat_template:  # Mistral keeps it in code, so this does not show that the model is a base model.
        raise UserError(f"it is only a {_TEKKEN}, with no chat template; put a chat_template.jinja beside it")
    tokenizer.add_bos_token = True
    return tokenizer
