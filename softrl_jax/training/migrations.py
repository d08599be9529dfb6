"""Brings what an earlier format version stored up to date.

To add a config key, list it in `CHANGES` under a new `FORMAT_VERSION`, with the value that computes what older runs
computed. To change a default, list it in `CHANGED_DEFAULTS`. Older runs then keep their values.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from flax.traverse_util import flatten_dict, unflatten_dict

from softrl_jax.data.writing import plain
from softrl_jax.runtime.digests import digest_of_value

FORMAT_VERSION = 2
Record = dict[str, Any]  # The content of config.json.


class Change(NamedTuple):
    version: int  # The first format that has it.
    recipes: tuple[str, ...]
    key: str
    old: Any  # For a run that has no such key.
    renamed_from: str | None = None


_TEXT = ("instruct", "rewards")
CHANGES = (
    Change(2, ("puzzles", *_TEXT), "grpo.loss", ""),
    Change(2, ("puzzles", *_TEXT), "attention", "auto"),
    Change(2, ("puzzles", *_TEXT), "report_to", []),
    Change(2, ("puzzles", *_TEXT), "grpo.schedule", "constant"),
    Change(2, ("puzzles", *_TEXT), "grpo.warmup_ratio", 0.0),
    Change(2, ("puzzles", *_TEXT), "grpo.adam_beta1", 0.9),
    Change(2, ("puzzles", *_TEXT), "grpo.adam_beta2", 0.999),
    Change(2, ("puzzles", *_TEXT), "grpo.entropy_coef", 0.0),
    Change(2, ("puzzles",), "reward.functions", ["solve", "order"]),
    Change(2, ("puzzles",), "reward.weights", []),
    Change(2, ("puzzles",), "puzzles.tie_break", "cell"),
    Change(2, _TEXT, "model.chat_template_kwargs", "{}"),
    Change(2, _TEXT, "model.chat_template", ""),
    Change(2, _TEXT, "model.stop_strings", []),
    Change(2, _TEXT, "model.lora_alpha", 0.0),
    Change(2, _TEXT, "model.lora_targets", []),
    Change(2, _TEXT, "model.adapter", ""),
    Change(2, _TEXT, "keep_best", ""),
    Change(2, _TEXT, "grpo.epochs", 0.0),
    Change(2, _TEXT, "grpo.mask_truncated_completions", False),
    Change(2, _TEXT, "token_budget", 0),
    Change(2, _TEXT, "grpo.overlap", False),
    Change(2, _TEXT, "model.export_dtype", "float32"),
    Change(2, _TEXT, "data.validation", 0),
    Change(2, _TEXT, "data.exclude_held_out", False),
    Change(2, _TEXT, "warmup.depth", 0),
    Change(2, ("instruct",), "verifier.server.extra_body", "{}"),
    Change(2, ("instruct",), "verifier.server.limits.budget_requests", -1),
    Change(2, ("instruct",), "verifier.server.limits.budget_tokens", -1),
    Change(2, ("instruct",), "data.content", False),
    Change(2, ("instruct",), "testbed.leniency", 0.0),
    Change(2, ("evaluate",), "chat_template_kwargs", "{}"),
)
_KINDS = (
    *("change_case:english_capital", "change_case:english_lowercase", "punctuation:no_comma"),
    *("startend:quotation", "startend:end_checker", "detectable_content:postscript", "detectable_format:title"),
)
_ADDED_KINDS = ("detectable_content:number_placeholders", "detectable_format:number_highlighted_sections")
# Each default that has changed in some shipped config: what an earlier format had, and what today's has.
CHANGED_DEFAULTS: dict[str, list[tuple[Any, Any]]] = {
    "seeds": [((0, 1, 2), (0, 1, 2, 3, 4))],
    "data.validation": [(0, 256), (0, 64), (0, 32)],
    "data.exclude_held_out": [(False, True)],
    "data.content": [(False, True)],
    "data.held_out": [(192, 128)],
    "data.kinds": [
        (
            (*_KINDS, "keywords:existence", "length_constraints:number_words"),
            (*_KINDS, *_ADDED_KINDS, "keywords:existence"),
        )
    ],
    "gold.prompts": [(384, 704)],
    "gold.held_out_prompts": [(96, 64)],
    "warmup.steps": [(160, 320)],
    "warmup.depth": [(0, 8)],
    "evaluation.max_new_tokens": [(64, 512)],
    "model.export_dtype": [("float32", "")],
    "puzzles.tie_break": [("cell", "clue")],
    "puzzles.encoding": [("compact", "split")],
    "puzzles.test": [(8192, 4096), (2048, 4096)],
    "model.layers": [(3, 2), (3, 1)],
    "model.heads": [(4, 8)],
    "model.max_length": [(64, 128)],
    "sft.steps": [(2100, 6000), (2100, 1000), (600, 3000)],
    "sft.batch_size": [(128, 64)],
    "sft.weight_decay": [(0.01, 0.3)],
    "sft.order": [("random", "any")],
    "grpo.steps": [(1000, 300), (240, 200), (200, 800), (40, 100)],
    "grpo.learning_rate": [(3e-4, 1e-4), (3e-4, 5e-4), (2e-5, 4e-5)],
    "grpo.temperature": [(1.0, 0.8)],
    "grpo.prompts": [(128, 64), (128, 32)],
    "grpo.group_size": [(8, 4)],
}


def upgraded_record(record: Record) -> Record:
    """config.json in today's format. `started_in` remembers the format that the run began with."""
    version = record["format_version"]
    record = {"started_in": version, **record, "format_version": FORMAT_VERSION}
    record["config"] = _upgraded_config(record["config"], version)
    for step in range(version, FORMAT_VERSION):
        record = _RECORD_STEPS[step](record)
    return record


def kept_values(record: Record, current: Mapping[str, Any]) -> dict[str, Any]:
    """The old defaults that a run began with, for the keys of the flat config `current` that have the new ones."""
    if record["started_in"] == FORMAT_VERSION:
        return {}
    config = record["config"]
    stored = flatten_dict(config | config.get("base", {}), sep=".")
    kept = {}
    for key in sorted(CHANGED_DEFAULTS.keys() & stored.keys() & current.keys()):
        for old, new in CHANGED_DEFAULTS[key]:
            if stored[key] == plain(old) and current[key] == new:
                kept[key] = old
    return kept


def upgraded_memory(memory: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint's host state in today's format."""
    for step in range(memory.get("format_version", 1), FORMAT_VERSION):
        memory = _MEMORY_STEPS[step](memory)
    return memory


def _upgraded_config(config: dict[str, Any], version: int) -> dict[str, Any]:
    if "base" in config:
        return config | {"base": _upgraded_config(config["base"], version)}
    flat = flatten_dict(config, sep=".")
    for change in CHANGES:
        section, dot, _ = change.key.partition(".")
        in_use = not dot or section in config  # A run of `train` has some sections only if it trains a verifier.
        if change.version > version and config.get("recipe") in change.recipes and in_use:
            flat[change.key] = flat.pop(change.renamed_from, change.old)
    return unflatten_dict(flat, sep=".")


def _record_from_1(record: Record) -> Record:
    """Version 1 kept its one digest in the config, and no list of the files that it wrote."""
    config = dict(record["config"])
    name = "data of checklist" if config.get("recipe") == "instruct" else "data"
    inputs = {name: config.pop("data_digest")} if "data_digest" in config else {}
    if config.get("recipe") == "rewards":
        inputs |= dict.fromkeys(("the validation data", "the held-out data"), digest_of_value([]))
    written = ["config.json", "metrics.jsonl", "results.json", "samples.jsonl", "report.html"]
    written += ["checkpoints", "tensorboard", "profile"]
    if config.get("recipe") == "sweep":
        written += ["members", "cohorts", "table.md", "table.csv", "table.tex", "sweep.png"]
    if config.get("recipe") == "instruct":
        written += ["audit.json", "gold.jsonl"]
    if config.get("recipe") in _TEXT:
        weights = ["model.safetensors", "model-?????-of-?????.safetensors", "model.safetensors.index.json"]
        tokenizer = ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "additional_chat_templates"]
        written += ["model", *(f"model/{x}" for x in ("config.json", "generation_config.json", *weights, *tokenizer))]
    return record | {"config": config, "inputs": inputs, "written": written}


def _memory_from_1(memory: dict[str, Any]) -> dict[str, Any]:
    """Version 1 had two text pipelines, which stored evaluations differently, and only one reward with a state."""
    memory = dict(memory)
    for stage in {"before", "after"} & memory.keys():
        old = memory[stage] if "counts" in memory[stage] else {"figures": memory[stage], "counts": None, "samples": []}
        ratios = {}
        if old["counts"]:
            ratios["oracle_item_pass"] = {"totals": old["counts"][0], "counts": old["counts"][1], "is_share": True}
        memory[stage] = {"figures": old["figures"], "ratios": ratios, "samples": old["samples"]}
    if "replay" in memory:
        replay: Any = {label: [[*entry, {}] for entry in entries] for label, entries in memory.pop("replay").items()}
        memory["rewards"] = {"checklist": {"replay": replay}}
    memory.pop("yes_rate", None)
    return memory


_RECORD_STEPS: dict[int, Callable[[Record], Record]] = {1: _record_from_1}
_MEMORY_STEPS: dict[int, Callable[[dict[str, Any]], dict[str, Any]]] = {1: _memory_from_1}
