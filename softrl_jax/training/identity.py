"""What a run's results belong to, and whether a folder holds that run."""

import importlib.metadata
import json
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

import jax
from etils import epath
from flax.traverse_util import flatten_dict

from softrl_jax.data.writing import plain
from softrl_jax.errors import UserError
from softrl_jax.runtime.digests import is_digest
from softrl_jax.training.migrations import FORMAT_VERSION, Record, upgraded_record

# These say where and how a run is computed, or how often it is saved and looked at, and not what it computes.
FREE_KEYS = (
    *(
        "mesh.",
        "remat",
        "attention",
        "cache_dir",
        "profile",
        "together",
        "checkpoint_every",
        "evaluate_every",
        "log_every",
    ),
    *("sft.micro_batches", "warmup.micro_batches", "grpo.micro_batches", "evaluation.batch_size", "batch_size"),
    *("token_budget", "verifier.batch_size", "verifier.server.base_url", "verifier.server.limits."),
    *("model.export_dtype", "report_to"),
    "grpo.epochs",  # A run records the steps that they come to.
)
_EXTENDABLE = "grpo.steps"
_LIBRARIES = ("jax", "flax", "optax", "orbax-checkpoint", "transformers")


@dataclass(frozen=True)
class Identity:
    config: Mapping[str, Any]
    # Digests or settings of what the config only names: models, data and functions. Those of a reward start "reward ".
    inputs: Mapping[str, Any] = field(default_factory=dict)
    paths: Sequence[str | Path] = ()  # Every file and folder that is read. None may be among those written.
    reward_was_fixed: bool = False


def new_record(identity: Identity, earlier: Record, started: datetime) -> Record:
    """config.json for a run that starts now, or that goes on from the `earlier` record."""
    old_inputs = earlier.get("inputs", {})
    if identity.reward_was_fixed:
        old_inputs = {key: x for key, x in old_inputs.items() if x is None or not key.startswith("reward ")}
    return {
        "format_version": FORMAT_VERSION,
        "config": plain(dict(identity.config)),
        "libraries": {name: importlib.metadata.version(name) for name in _LIBRARIES},
        "devices": [device.device_kind for device in jax.devices()],
        "inputs": plain(dict(identity.inputs)) | old_inputs,
        "id": earlier.get("id", uuid.uuid4().hex),
        "started": earlier.get("started", started.isoformat(timespec="seconds")),
        "started_in": earlier.get("started_in", FORMAT_VERSION),
    }


def stored_record(folder: Any) -> Record | None:
    """A run's config.json, in today's format, or None if the folder has none of ours."""
    path = epath.Path(folder) / "config.json"
    try:
        record = json.loads(path.read_text()) if path.exists() else None
    except ValueError:
        return None
    if not isinstance(record, dict) or not {"format_version", "config"} <= record.keys():
        return None
    if record["format_version"] > FORMAT_VERSION:
        raise UserError(f"{folder} has format version {record['format_version']}; upgrade softrl-jax to open it")
    return upgraded_record(record)


def stored_config(folder: Any) -> dict[str, Any]:
    if (record := stored_record(folder)) is None:
        raise UserError(f"{folder} is not a run's folder: it has no config.json of ours")
    return record["config"]


def record_of_work(folder: Any) -> Record | None:
    """The record of a run that has something to lose. One that ended before it saved anything binds nobody."""
    places = [epath.Path(folder) / name for name in ("checkpoints", "results.json", "members", "cohorts")]
    return stored_record(folder) if any(place.exists() for place in places) else None


def steps_of(config: Mapping[str, Any]) -> tuple[int | None, float | None]:
    """The steps and the epochs. A sweep's own config has only one of them, as its members' data may differ."""
    grpo = config.get("base", config).get("grpo", {})
    return grpo.get("steps"), grpo.get("epochs")


def require_same(folder: Any, record: Record, identity: Identity) -> None:
    """Refuses all but the stored run, or a longer one."""
    waived = ("reward.code", "reward.functions") if identity.reward_was_fixed else ()
    old = flatten_dict(record["config"], sep=".")
    new = flatten_dict(plain(dict(identity.config)), sep=".")
    keys = [
        key
        for key in sorted(old.keys() | new.keys())
        if old.get(key) != new.get(key)
        and not key.removeprefix("base.").startswith((*FREE_KEYS, *waived))
        and not (key.removeprefix("base.") == _EXTENDABLE and new.get(key, 0) > old.get(key, 0))
    ]
    differences = [f"{key} ({old.get(key)!r} there, {new.get(key)!r} now)" for key in keys]
    kind = "another config"
    if not keys:
        old = record["inputs"]
        new = plain(dict(identity.inputs))
        kind = "other inputs"
        keys = [key for key in new if None not in (old.get(key), new[key]) and old[key] != new[key]]
        keys = [key for key in keys if not (identity.reward_was_fixed and key.startswith("reward "))]
        differences = [
            f"{key} has changed" if is_digest(new[key]) else f"{key} ({old[key]!r} there, {new[key]!r} now)"
            for key in keys[:8]
        ]
    if differences:
        fixable = identity.config.get("recipe") == "rewards" and all(
            k.startswith(("reward ", "reward.code")) for k in keys
        )
        hint = ", or go on with reward_was_fixed=True" if fixable else ""
        raise UserError(f"{folder} holds a run with {kind}: {', '.join(differences)}. Give another workdir{hint}")
    _require_same_rates(folder, record["config"].get("grpo", {}), identity.config.get("grpo", {}))


def _require_same_rates(folder: Any, old: Mapping[str, Any], new: Mapping[str, Any]) -> None:
    """Where the rate follows from the run's length, a longer run would have taken the stored steps differently."""
    follows_length = old.get("schedule", "constant") != "constant" or old.get("warmup_ratio")
    if follows_length and 0 < old["steps"] < new["steps"]:
        raise UserError(
            f"{folder} holds a run whose learning rate was scheduled over {old['steps']} steps (grpo.schedule, "
            f"grpo.warmup_ratio), so it cannot grow to {new['steps']}. Give another workdir, with this run as "
            "the model if you want to go on from its weights"
        )
