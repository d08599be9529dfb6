"""What the recipes' configs have in common, and the checks on their values. Nothing here is slow to import."""

import difflib
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from softrl_jax.errors import UserError

# By the last parts of a key's name.
_CHOICES = {
    "dtype": ("bfloat16", "float32"),
    "export_dtype": ("bfloat16", "float16", "float32", ""),
    "attention": ("auto", "plain", "blockwise", "splash", "cudnn"),
    "optimizer": ("adamw", "muon"),
    "schedule": ("constant", "linear", "cosine"),
    "scale": ("group", "batch", "none"),
    "average": ("token", "sequence", "constant"),
    "ratio": ("token", "sequence"),
    "sft.order": ("random", "any", "solver"),
    "encoding": ("shah", "compact", "split"),
    "tie_break": ("cell", "clue"),
    "verifier.kind": ("local", "remote", "oracle", "self"),
    "verifier.mode": ("direct", "reasoned"),
    "combine": ("weights", "bootstrap", "normalize"),
    "item_score": ("pass", "votes", "probability"),
    "penalty": ("probability", "log"),
}
_JSON_OBJECTS = ("chat_template_kwargs", "extra_body")  # Kept as text, since a locked config takes no new keys.
_FRACTIONS = (
    *("solve_weight", "top_p", "flip_rate", "partial_credit", "threshold", "share", "_above", "_below"),
    *("warmup_ratio", "leniency"),
)
_LISTS_OF_TEXT = ("stop_strings", "lora_targets", "report_to")
_POSITIVE = (
    *("batch_size", "prompts", "micro_batches", "updates_per_batch", "log_every", "tensor", "votes", "top_p"),
    *("grpo.temperature", "max_grad_norm", "tokens", "layers", "width", "heads", "max_length", "samples"),
    *("puzzles.train", "puzzles.validation", "puzzles.test", "concurrency"),
)


def common(recipe: str) -> dict[str, Any]:
    return {
        "recipe": recipe,
        "seed": 0,
        "dtype": "bfloat16",
        "remat": False,
        "attention": "auto",
        "mesh": {"fsdp": 1, "tensor": 1},
        "checkpoint_every": 500,
        "cache_dir": "",
        "profile": False,
        "report_to": (),
    }


def optimizer(learning_rate: float, **changes: Any) -> dict[str, Any]:
    settings = {"optimizer": "adamw", "weight_decay": 0.0, "max_grad_norm": 1.0, "warmup_steps": 0, "micro_batches": 1}
    return {"learning_rate": learning_rate, **settings, **changes}


def grpo(steps: int, prompts: int, learning_rate: float, **changes: Any) -> dict[str, Any]:
    return {
        "steps": steps,
        "prompts": prompts,
        "group_size": 8,
        "temperature": 1.0,
        "top_p": 1.0,
        "top_k": 0,
        "beta": 0.0,
        "clip_low": 0.2,
        "clip_high": 0.2,
        "scale": "group",
        "average": "token",
        "ratio": "token",
        "updates_per_batch": 1,
        "loss": "",
        "entropy_coef": 0.0,
        **optimizer(learning_rate),
        "schedule": "constant",
        "warmup_ratio": 0.0,
        "adam_beta1": 0.9,
        "adam_beta2": 0.999,
        **changes,
    }


def flatten(config: ConfigDict) -> dict[str, Any]:
    from flax.traverse_util import flatten_dict

    return flatten_dict(config.to_dict(), sep=".")


def require_key(config: ConfigDict, key: str) -> Any:
    flat = flatten(config)
    if key not in flat:
        close = difflib.get_close_matches(key, list(flat), 1)
        raise UserError(f"unknown config key '{key}'" + "".join(f"; did you mean '{name}'?" for name in close))
    return flat[key]


def change(config: ConfigDict, changes: dict[str, Any]) -> ConfigDict:
    """Sets dotted keys in place, refusing unknown keys and values of another type."""
    for key, value in changes.items():
        current = require_key(config, key)
        value = value.tolist() if hasattr(value, "tolist") else value
        if key.endswith(_JSON_OBJECTS):
            value = json_object(value, f"config key '{key}'")
        if isinstance(value, Path):
            value = str(value)
        if isinstance(current, float) and type(value) is int:
            value = float(value)
        if key.endswith(_LISTS_OF_TEXT):
            value = texts(value, f"config key '{key}'")
        if isinstance(current, tuple) and isinstance(value, list):
            value = tuple(value)
        if type(value) is not type(current):
            raise UserError(f"config key '{key}' takes {type(current).__name__} values, not {value!r}")
        config.update_from_flattened_dict({key: value})
    return config


def json_object(value: Any, name: str) -> str:
    """A mapping, or JSON that holds one, in the one spelling that runs are compared by."""
    try:
        found = json.loads(value) if isinstance(value, str) else value
        if found is None or isinstance(found, Mapping):
            return json.dumps(dict(found or {}), sort_keys=True)
    except TypeError, ValueError:
        pass
    raise UserError(f'{name} must be a JSON object, such as {{"enable_thinking": false}}, not {value!r}')


def texts(value: Any, name: str) -> tuple[str, ...]:
    """From one text, several, or None."""
    if value is None:
        return ()
    found = [value] if isinstance(value, str) else value
    if not isinstance(found, list | tuple | set) or not all(isinstance(text, str) and text for text in found):
        raise UserError(f"{name} takes texts that are not empty, not {value!r}")
    return tuple(sorted(found) if isinstance(found, set) else found)


def sized(config: ConfigDict, size: str, changes_by_size: dict[str, dict[str, Any]]) -> ConfigDict:
    if size not in changes_by_size:
        raise UserError(
            f"this config's sizes are {', '.join(f':{name}' for name in changes_by_size if name)}, not :{size}"
        )
    return change(config, changes_by_size[size])


def check(config: ConfigDict) -> None:
    for key, value in flatten(config).items():
        if key.endswith(_JSON_OBJECTS):
            json_object(value, f"config key '{key}'")
        if key.endswith(_LISTS_OF_TEXT):
            texts(value, f"config key '{key}'")
        if wanted := _wanted(key, value):
            raise UserError(f"config key '{key}' must be {wanted}, not {value!r}")


def choices_for(key: str) -> tuple[str, ...]:
    """Empty unless the key takes one of a few texts."""
    return next((choices for name, choices in _CHOICES.items() if f".{key}".endswith(f".{name}")), ())


def _wanted(key: str, value: Any) -> str | None:
    """What a value should be, if it is not that."""
    if (choices := choices_for(key)) and value not in choices:
        return " or ".join(choice or "empty" for choice in choices)
    if type(value) not in (int, float):
        return None
    if key.endswith("fsdp"):
        return None if value >= 1 or value == -1 else "1 or more, or -1 for all devices"
    if key.endswith(("budget_requests", "budget_tokens")):
        return None if value >= -1 else "0 or more, or -1 for no limit"
    rules = (
        (not 0 <= value < math.inf, "finite and not negative"),
        (key.endswith(_FRACTIONS) and value > 1, "between 0 and 1"),
        (key.endswith(_POSITIVE) and value == 0, "above 0"),
        (key.endswith(("adam_beta1", "adam_beta2")) and value >= 1, "below 1"),
        (key.endswith("group_size") and value < 2, "2 or more"),
        (key.endswith("seed") and value >= 2**31, "below 2**31"),
    )
    return next((wanted for broken, wanted in rules if broken), None)
