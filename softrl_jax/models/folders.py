"""Finding the files of a Hugging Face model or a PEFT adapter, and reading its settings."""

import json
import re
from pathlib import Path
from typing import Any

from softrl_jax.errors import UserError
from softrl_jax.runtime import buckets
from softrl_jax.runtime.cache import cache_folder

ADAPTER_CONFIG = "adapter_config.json"


def locate(name: str, patterns: list[str]) -> Path:
    """A model's folder or a finished run's model. From a bucket or the hub, the matching files, downloaded."""
    if buckets.is_remote(name):
        return _download(name, patterns)
    folder = Path(name).expanduser()
    if folder.is_dir():
        return folder / "model" if (folder / "model" / "config.json").exists() else folder
    if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
        raise UserError(f"no model folder '{name}'")
    from huggingface_hub import errors, snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=patterns))
    except errors.GatedRepoError:
        raise UserError(f"'{name}' is gated: accept its terms on huggingface.co, then set HF_TOKEN") from None
    except (OSError, ValueError) as error:
        raise UserError(f"'{name}' is neither a folder nor a hub model that can be read: {one_line(error)}") from None


def _download(url: str, patterns: list[str]) -> Path:
    if not url.startswith("gs://"):
        raise UserError(f"a model is a hub name, a folder or a gs:// folder, not '{url}'")
    root = buckets.absolute(url)
    for folder in (root / "model", root):
        if (folder / "config.json").exists() or (folder / ADAPTER_CONFIG).exists():
            return buckets.local_copy(folder, patterns, cache_folder() / "models")
    raise UserError(f"no model folder '{url}'")


def read_json(path: Path) -> dict[str, Any]:
    try:
        settings = json.loads(path.read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        raise UserError(f"cannot read {path}: {error}") from None
    if not isinstance(settings, dict):
        raise UserError(f"{path} must hold a JSON object")
    return settings


def one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:200]
