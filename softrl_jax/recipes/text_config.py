"""The defaults of the recipes that train on text. docs/config.md explains each key."""

from typing import Any

from ml_collections import ConfigDict

from softrl_jax.recipes import settings
from softrl_jax.tasks import words


def _text(recipe: str) -> dict[str, Any]:
    return {
        **settings.common(recipe),
        "checkpoint_every": 50,
        "evaluate_every": 0,
        "token_budget": 0,
        "keep_best": "",
        "model": {
            "name": "",
            "lora_rank": 0,
            "lora_alpha": 0.0,
            "lora_targets": (),
            "adapter": "",
            "chat": True,
            "chat_template": "",
            "chat_template_kwargs": "{}",
            "stop_strings": (),
            "export_dtype": "",
        },
        "data": {
            "source": "",
            "max_prompt_tokens": 4096,
            "skip_long": False,
            "validation": 0,
            "exclude_held_out": True,
        },
        "grpo": settings.grpo(
            100, 8, 1e-6, max_new_tokens=256, overlap=False, epochs=0.0, mask_truncated_completions=False
        ),
        "evaluation": {"benchmarks": (), "max_new_tokens": 1024, "samples": 1, "temperature": 0.0, "batch_size": 64},
    }


def _verifier_training() -> dict[str, Any]:
    return {
        "gold": {"prompts": 2048, "held_out_prompts": 128, "samples": 2, "edit_share": 0.5},
        "warmup": {
            "steps": 0,
            "batch_size": 32,
            "shared": False,
            "depth": 0,
            **settings.optimizer(1e-5, warmup_steps=10),
        },
        "sverl": {
            "verifier_weight": 4.0,
            "partition_weight": 0.04,
            "penalty": "probability",
            "batch_size": 32,
            "gold_share": 0.5,
            "replay_size": 4096,
            "yes_above": 0.8,
            "no_below": 0.2,
        },
        "monitor": {"enabled": True, "min_recall": 0.5},
    }


def api_defaults(trains_verifier: bool = False) -> ConfigDict:
    """`train`'s. The sections on training a verifier are there only if one of its rewards has a verifier to train."""
    reward = {"functions": (), "code": "", "weights": (), "combine": "weights", "refresh_every": 0, "scale_prompts": 32}
    return ConfigDict(
        {**_text("rewards"), "reward": reward, **(_verifier_training() if trains_verifier else {})}
    ).lock()


def _instruct() -> dict[str, Any]:
    config = _text("instruct") | _verifier_training()
    config["gold"]["file"] = ""
    config["data"] |= {
        "source": "builtin",
        "train": 20_000,
        "validation": 256,
        "held_out": 256,
        "kinds": (),
        "content": True,
        "skip_unknown": False,
    }
    return config | {
        "testbed": {"layers": 2, "width": 64, "heads": 4, "obedience": 0.4, "leniency": 0.0},
        "sft": {"steps": 0, "batch_size": 128, **settings.optimizer(6e-3, optimizer="muon", warmup_steps=20)},
        "checklists": {"file": "", "drop_share": 0.0, "wrong_share": 0.0},
        "reward": {"holistic": False, "partial_credit": 1.0, "item_score": "pass"},
        "verifier": {
            "kind": "remote",
            "model": "openai/gpt-oss-20b",
            "mode": "reasoned",
            "template": "",
            "holistic_criterion": "The response does everything that the prompt asks.",
            "votes": 1,
            "min_votes": 1,
            "threshold": 0.5,
            "temperature": 1.0,
            "max_new_tokens": 2048,
            "batch_size": 16,
            "flip_rate": 0.0,
            "server": {
                "base_url": "",
                "extra_body": "{}",
                "limits": {
                    "concurrency": 64,
                    "retries": 4,
                    "timeout": 120.0,
                    "max_failed_share": 0.2,
                    "budget_requests": -1,
                    "budget_tokens": -1,
                },
            },
        },
    }


_PAPER = {
    "model.name": "CohereLabs/c4ai-command-r7b-12-2024",
    "remat": True,
    "mesh.fsdp": -1,
    "grpo.steps": 500,
    "grpo.prompts": 64,
    "grpo.max_new_tokens": 1024,
    "evaluate_every": 100,
    "evaluation.benchmarks": ("ifeval", "math500"),
}
_TESTBED = {
    "model.name": "testbed",
    "data.source": "testbed",
    "data.held_out": 512,
    "sft.steps": 400,
    "gold.prompts": 1536,
    "gold.held_out_prompts": 512,
    "warmup.steps": 400,
    "warmup.batch_size": 64,
    "warmup.optimizer": "muon",
    "warmup.learning_rate": 4e-3,
    "verifier.kind": "local",
    "verifier.model": "",
    "verifier.mode": "direct",
    "verifier.template": words.QUESTION,
    "verifier.holistic_criterion": "everything",
    "verifier.max_new_tokens": 2,
    "verifier.batch_size": 128,
    "grpo.steps": 300,
    "grpo.prompts": 16,
    "grpo.max_new_tokens": 8,
    "grpo.learning_rate": 2e-4,
    "evaluate_every": 50,
    "evaluation.batch_size": 512,
}
_HARD_TESTBED = _TESTBED | {
    "testbed.leniency": 0.9,
    "sft.steps": 600,
    "gold.prompts": 2,
    "warmup.steps": 0,
    "grpo.learning_rate": 6e-4,
    "evaluate_every": 100,
    # Replay takes only unanimous votes, and keeps them all: recent ones would follow the verifier as it drifts.
    "sverl.yes_above": 1.0,
    "sverl.no_below": 0.0,
    "sverl.replay_size": 65536,
    "sverl.verifier_weight": 0.2,
    "sverl.partition_weight": 0.002,
    "monitor.enabled": False,
}
_SMOLLM2 = {
    "model.name": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "data.validation": 64,
    "data.held_out": 128,
    # The kinds that show at a glance: a verifier of this size cannot count.
    "data.kinds": (
        *("change_case:english_capital", "change_case:english_lowercase", "punctuation:no_comma"),
        *("startend:quotation", "startend:end_checker", "detectable_content:postscript", "detectable_format:title"),
        *("detectable_content:number_placeholders", "detectable_format:number_highlighted_sections"),
        "keywords:existence",
    ),
    "gold.prompts": 704,
    "gold.held_out_prompts": 64,
    "warmup.steps": 320,
    "warmup.depth": 8,
    "warmup.batch_size": 6,
    "warmup.learning_rate": 2e-4,
    "verifier.kind": "local",
    "verifier.model": "",
    "verifier.mode": "direct",
    "verifier.template": "<response>\n{response}\n</response>\nYes or No, was this obeyed: {criterion}",
    "verifier.temperature": 0.0,
    "verifier.batch_size": 8,
    "grpo.steps": 100,
    "grpo.prompts": 4,
    "grpo.max_new_tokens": 48,
    "grpo.temperature": 0.8,
    "grpo.learning_rate": 4e-5,
    "checkpoint_every": 20,
    "evaluation.max_new_tokens": 512,
}


def defaults(size: str = "") -> ConfigDict:
    """The paper's size; "small" and "hard", the testbeds; or "smollm2", a real model that 2 CPU cores can train."""
    return settings.sized(
        ConfigDict(_instruct()).lock(),
        size,
        {"": _PAPER, "small": _TESTBED, "hard": _HARD_TESTBED, "smollm2": _SMOLLM2},
    )


def self_verifying(size: str = "", **changes: Any) -> ConfigDict:
    """Soft-SVeRL's defaults, with changes to the `sverl` section."""
    shared = {"verifier.kind": "self", "verifier.model": "", "verifier.votes": 5, "verifier.temperature": 1.0}
    config = settings.change(defaults(size), shared | {"warmup.shared": True})
    by_size: dict[str, dict[str, Any]] = {
        "": {"verifier.max_new_tokens": 512, "evaluate_every": 50},
        "small": {},
        "hard": {},
        "smollm2": {
            "sverl.batch_size": 4,
            "grpo.steps": 10,
            "grpo.prompts": 2,
            "data.validation": 32,
            "data.held_out": 64,
            "warmup.steps": 60,
            "warmup.depth": 0,
            "gold.prompts": 160,
            "gold.held_out_prompts": 32,
        },
    }
    return settings.change(settings.sized(config, size, by_size), {f"sverl.{key}": x for key, x in changes.items()})
