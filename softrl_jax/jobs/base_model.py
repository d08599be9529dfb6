"""The model that a text job starts from, and the way back to a folder that transformers loads."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Protocol

from softrl_jax.models.decoder import Variables
from softrl_jax.models.huggingface import Pretrained
from softrl_jax.policy.language_model import LanguageModel
from softrl_jax.policy.loading import language_model
from softrl_jax.rewards.base import Reward
from softrl_jax.runtime.accelerators import accelerator_of
from softrl_jax.runtime.digests import digest_of_files
from softrl_jax.training.policy import Policy, training_memory
from softrl_jax.training.run_folder import Run
from softrl_jax.training.settings import Compute


class ModelSource(Protocol):
    @property
    def name(self) -> str: ...

    def open(self) -> Pretrained: ...

    def inputs(self, pretrained: Pretrained, compute: Compute) -> dict[str, str]:
        """Its part in a run's identity, beyond the config."""

    def weights(self, pretrained: Pretrained, lm: LanguageModel, run: Run, compute: Compute, dtype: str) -> Variables:
        """With matrices in `dtype`, or wider."""


@dataclass(frozen=True)
class StoredModel:
    name: str  # A hub name or a folder.

    def open(self) -> Pretrained:
        return Pretrained.open(self.name)

    def inputs(self, pretrained: Pretrained, compute: Compute) -> dict[str, str]:
        return {"the base model": digest_of_files(pretrained.files(), compute.cache)}

    def weights(self, pretrained: Pretrained, lm: LanguageModel, run: Run, compute: Compute, dtype: str) -> Variables:
        return pretrained.load(lm.mesh, dtype)


@dataclass(frozen=True)
class ModelSettings:
    source: ModelSource
    lora_rank: int = 0
    chat: bool = True
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    export_dtype: str = ""  # Empty for the checkpoint's own.
    lora_alpha: float = 0.0  # 0 means the rank.
    lora_targets: Sequence[str] = ()  # PEFT's module names. Empty means every matrix of every block.
    adapter: str = ""  # A PEFT adapter to start from.


class BaseModel:
    """Opening one reads no weights."""

    def __init__(
        self,
        settings: ModelSettings,
        compute: Compute,
        seed: int,
        now: datetime,
        has_reference: bool = False,
        rewards: Sequence[Reward] = (),
    ) -> None:
        self.settings, self.compute, self.seed = settings, compute, seed
        self.pretrained = settings.source.open()
        chat = {"wrap_text": settings.chat, "template_options": settings.chat_template_kwargs, "now": now}
        mesh, config = compute.mesh(), self.pretrained.architecture
        others = sum(reward.local_parameters(config) for reward in rewards)
        memory = training_memory(config, compute, mesh, accelerator_of(mesh), settings.lora_rank, has_reference, others)
        self.lm = language_model(self.pretrained, mesh, compute.dtype, compute.remat, compute.attention, memory, **chat)

    @functools.cached_property
    def inputs(self) -> dict[str, str]:
        return self.settings.source.inputs(self.pretrained, self.compute)

    def policy(self, run: Run) -> Policy:
        origin = self.inputs or repr(self.settings.source)
        dtype = self.compute.dtype if self.settings.lora_rank else "float32"  # Only trained weights need be wide.
        return Policy.of(self.lm, self._weights(run, dtype), self.settings.lora_rank, self.seed, origin)

    def export(self, trainable: Variables, run: Run) -> None:
        """An adapter is merged into the stored base, not into the rounded copy that training read."""
        has_no_files = "lora" in trainable and self.pretrained.folder is None
        variables = self._weights(run) | trainable if has_no_files else trainable
        run.write_model(lambda folder: self.pretrained.export(variables, folder, dtype=self.settings.export_dtype))

    def _weights(self, run: Run, dtype: str = "float32") -> Variables:
        return self.settings.source.weights(self.pretrained, self.lm, run, self.compute, dtype)
