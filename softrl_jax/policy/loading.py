"""A model, placed on a mesh."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from softrl_jax.errors import UserError
from softrl_jax.models.config import ModelConfig
from softrl_jax.models.decoder import Decoder, Variables
from softrl_jax.models.fused.switch import platform_of
from softrl_jax.models.huggingface import Pretrained
from softrl_jax.policy.budget import Budget, Memory
from softrl_jax.policy.chat import Chat
from softrl_jax.policy.language_model import LanguageModel
from softrl_jax.runtime.accelerators import accelerator_of
from softrl_jax.runtime.mesh import Mesh, batch_sharding, make_mesh


def decoder(
    architecture: ModelConfig, mesh: Mesh, dtype: str, remat: bool = False, attention: str = "auto", platform: str = ""
) -> Decoder:
    """`platform` is for a mesh whose devices are not there to be asked."""
    sharding = batch_sharding(mesh) if mesh.size > 1 else None
    return Decoder(architecture, dtype, remat, sharding, attention, platform or platform_of(mesh.devices.flat[0]))


def language_model(
    pretrained: Pretrained,
    mesh: Mesh,
    dtype: str,
    remat: bool = False,
    attention: str = "auto",
    memory: Memory | None = None,
    **chat: Any,
) -> LanguageModel:
    """`chat` holds fields of `Chat`. Without `memory`, the model has the devices to itself."""
    model = decoder(pretrained.architecture, mesh, dtype, remat, attention)
    text = Chat(pretrained.tokenizer, pretrained.stop_ids, vocab_size=model.config.vocab_size, **chat)
    return LanguageModel(model, text, mesh, Budget(model, mesh, memory or Memory(accelerator_of(mesh))))


def name_in(model: Any) -> str:
    if not isinstance(model, str | Path):
        raise UserError(f"model must be a hub name or a folder, not a {type(model).__name__}; see its save_pretrained")
    return str(model)


def load_for_inference(model: str | Path, dtype: str = "bfloat16", **chat: Any) -> tuple[LanguageModel, Variables]:
    """In the sampler's layout, on all the devices."""
    if dtype not in ("bfloat16", "float32"):
        raise UserError(f"dtype must be bfloat16 or float32, not {dtype!r}")
    pretrained = Pretrained.open(name_in(model))
    lm = language_model(pretrained, make_mesh(), dtype, **chat).sampler
    return lm, lm.frozen(pretrained.load(lm.mesh, dtype))


def chat_options(flags: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of `Chat` that a command's flags set."""
    return {"wrap_text": not flags["no_chat"], "template_options": json.loads(flags["chat_template_kwargs"])}
