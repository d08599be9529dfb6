"""The model that a text job starts from, and the way back to a folder that transformers loads."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any, Protocol

from softrl_jax.errors import UserError
from softrl_jax.models.adapter_targets import Modules, short_names
from softrl_jax.models.decoder import Variables
from softrl_jax.models.huggingface import Pretrained
from softrl_jax.models.lora import Adapter
from softrl_jax.models.stored_adapter import SUBFOLDER, StoredAdapter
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
        self.settings = settings
        self.compute = compute
        self.seed = seed
        self.pretrained = settings.source.open()
        if settings.adapter:
            self.pretrained = self.pretrained.with_adapter(settings.adapter)
        self.adapter = adapter_to_train(settings, self.pretrained.modules, self.pretrained.adapter)
        chat = {"wrap_text": settings.chat, "template_options": settings.chat_template_kwargs, "now": now}
        mesh = compute.mesh()
        config = self.pretrained.architecture
        others = sum(reward.local_parameters(config) for reward in rewards)
        memory = training_memory(config, compute, mesh, accelerator_of(mesh), self.adapter, has_reference, others)
        self.lm = language_model(self.pretrained, mesh, compute.dtype, compute.remat, compute.attention, memory, **chat)

    @functools.cached_property
    def inputs(self) -> dict[str, str]:
        return self.settings.source.inputs(self.pretrained, self.compute)

    def policy(self, run: Run) -> Policy:
        settings = self.settings
        origin: Any = self.inputs or repr(settings.source)
        if settings.lora_alpha or settings.lora_targets:
            origin = origin, settings.lora_alpha, sorted(settings.lora_targets)
        dtype = self.compute.dtype if self.adapter else "float32"  # Only trained weights need be wide.
        return Policy.of(self.lm, self._weights(run, dtype), self.adapter, self.seed, origin)

    def export(self, trainable: Variables, run: Run) -> None:
        """An adapter is merged into the stored base, not into the rounded copy that training read, and saved alone."""
        variables = trainable
        has_files = self.pretrained.folder is not None
        if self.adapter:
            variables = ({} if has_files else self._weights(run)) | trainable | self.adapter.scales()

        def write(folder: Path) -> None:
            self.pretrained.export(variables, folder, dtype=self.settings.export_dtype)
            if self.adapter and has_files:
                self.pretrained.export_adapter(self.adapter, trainable["lora"], folder / SUBFOLDER)

        run.write_model(write)

    def _weights(self, run: Run, dtype: str = "float32") -> Variables:
        return self.settings.source.weights(self.pretrained, self.lm, run, self.compute, dtype)


def adapter_to_train(settings: ModelSettings, modules: Modules, stored: StoredAdapter | None) -> Adapter | None:
    """None trains every weight. With a stored adapter, the settings may only repeat its own."""
    if stored is None:
        if settings.lora_rank:
            return modules.new_adapter(settings.lora_rank, settings.lora_alpha, settings.lora_targets)
        return None

    def refusal(key: str, own: Sequence[Any]) -> UserError:
        return UserError(
            f"the adapter '{stored.name}' goes on training as it is, with {', '.join(map(str, own))} for model.{key}; "
            "leave that out, or merge the adapter into its base to start a new one"
        )

    sizes = modules.sizes_in(stored.adapter)
    ranks, alphas = (sorted(set(values)) for values in zip(*sizes.values(), strict=True))
    if settings.lora_rank and ranks != [settings.lora_rank]:
        raise refusal("lora_rank", ranks)
    if settings.lora_alpha and alphas != [settings.lora_alpha]:
        raise refusal("lora_alpha", alphas)
    if settings.lora_targets and modules.matching(settings.lora_targets) != sizes.keys():
        raise refusal("lora_targets", short_names(sizes))
    return stored.adapter
