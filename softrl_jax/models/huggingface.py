"""Hugging Face models, with or without a PEFT adapter: opening, loading and exporting them."""

import dataclasses
import functools
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np

from softrl_jax.errors import UserError
from softrl_jax.models import architectures, export, stored_adapter, tokenizer_files
from softrl_jax.models.adapter_targets import Modules
from softrl_jax.models.chat_template import ChatTemplate
from softrl_jax.models.checkpoint import Checkpoint
from softrl_jax.models.config import ModelConfig
from softrl_jax.models.decoder import Collection, Decoder, Variables
from softrl_jax.models.export_adapter import write_adapter
from softrl_jax.models.export_weights import write_weights
from softrl_jax.models.folders import ADAPTER_CONFIG, locate, one_line, read_json
from softrl_jax.models.lora import Adapter
from softrl_jax.models.stored_adapter import StoredAdapter
from softrl_jax.runtime.hosts import on_first_host
from softrl_jax.runtime.mesh import Mesh, to_host

_GENERATION = "generation_config.json"
_SETTINGS = ["config.json", _GENERATION, ADAPTER_CONFIG, *tokenizer_files.PATTERNS]
_PROCESSOR = ["preprocessor_config.json", "processor_config.json"]  # How a multimodal model reads images.
_FETCHED = [*_SETTINGS, *_PROCESSOR, tokenizer_files.PROCESSOR_TEMPLATE]


def read_config(name: str) -> Any:
    """For an adapter, its base model's."""
    base, folder = _base_of(name, locate(name, _FETCHED))
    return _config_in(folder, base)


def is_adapter(name: str) -> bool:
    return (locate(name, _FETCHED) / ADAPTER_CONFIG).exists()


_random_variables = jax.jit(Decoder.random_variables, static_argnums=0)  # Jitted, so that it is traced only once.


@dataclass(frozen=True)
class Pretrained:
    """Everything about a model but its weights."""

    name: str  # With an adapter, of the base model.
    config: Any
    tokenizer: Any
    generation: dict[str, Any]
    folder: Path | None = None  # None for a model that is made in memory.
    adapter: StoredAdapter | None = None

    @classmethod
    def open(cls, name: str) -> Pretrained:
        """An adapter is opened over the model that it names, with its own tokenizer if it has one."""
        given = locate(name, _FETCHED)
        base, folder = _base_of(name, given)
        config = _config_in(folder, base)
        architectures.translate(config)  # Refuses before any weight is fetched.
        tokenizer = tokenizer_files.read(given if tokenizer_files.are_in(given) else folder, config, name)
        generation = next((read_json(x / _GENERATION) for x in (given, folder) if (x / _GENERATION).exists()), {})
        model = cls(base, config, tokenizer, generation, folder)
        return model.with_adapter(name) if (given / ADAPTER_CONFIG).exists() else model

    def with_adapter(self, name: str) -> Pretrained:
        if self.adapter:
            raise UserError(f"the model '{self.adapter.name}' is an adapter already, so it cannot take '{name}' too")
        if self.folder is None:
            raise UserError(f"the model '{self.name}' has no stored weights for the adapter '{name}' to go with")
        return dataclasses.replace(self, adapter=StoredAdapter.open(name, self.modules))

    @functools.cached_property
    def modules(self) -> Modules:
        return Modules.of(self.config)

    @functools.cached_property
    def architecture(self) -> ModelConfig:
        """As in transformers, a stored head that differs from the embedding is kept, whatever the config says."""
        architecture = self.modules.architecture
        if architecture.tied_head and self._checkpoint and self._checkpoint.has_own_head():
            return dataclasses.replace(architecture, tied_head=False)
        return architecture

    @functools.cached_property
    def stop_ids(self) -> tuple[int, ...]:
        """Every EOS id that a config or the tokenizer names, and the token with which the template ends a reply."""
        named = [getattr(x, "eos_token_id", None) for x in (self.config, architectures.text_part(self.config))]
        named += [self.generation.get("eos_token_id"), self.tokenizer.eos_token_id]
        stops = {int(token) for ids in named if ids is not None for token in np.ravel(ids)}
        if (end_of_turn := ChatTemplate(self.tokenizer).end_of_turn(stops)) is not None:
            stops.add(end_of_turn)
        return tuple(sorted(stops))

    def files(self) -> list[Path]:
        """Every file that decides how the model behaves, and no other, downloaded if need be."""
        if self.folder is None or self._checkpoint is None:
            return []
        patterns = _FETCHED if self.modules.multimodal else _SETTINGS
        found = sorted([*self._checkpoint.files, *_matching(self.folder, patterns)])
        if self.adapter:
            found += sorted({*self.adapter.files, *_matching(self.adapter.folder, patterns)})
        return found

    def load(self, mesh: Mesh, dtype: str = "float32") -> Variables:
        """The weights, with matrices in `dtype`. An adapter stays apart: a narrow sum would round most of it away."""
        assert self._checkpoint, "a model that is made in memory has no weights to load"
        variables = {"params": self._checkpoint.load(self._shapes, mesh, dtype)}
        return variables | self.adapter.load(mesh) if self.adapter else variables

    def export(self, variables: Variables, folder: Path, writes: bool = True, dtype: str = "") -> None:
        """Fills an empty `folder` with a model that transformers loads. All hosts call this; the first `writes`.

        "lora" is merged into "params", or without those into the stored weights. `dtype` "" is the checkpoint's own.
        """
        family = self.modules.family
        written = write_weights(variables, self._shapes, family, self._checkpoint, folder if writes else None, dtype)

        def write_settings() -> None:
            if not writes:
                return
            export.write_config(self.config, self.architecture.tied_head, folder, written)
            export.write_generation_config(self.generation, self.stop_ids, folder)
            export.write_tokenizer(self.tokenizer, folder)
            if self.folder and self.modules.multimodal:
                for path in _matching(self.folder, _PROCESSOR):
                    shutil.copyfile(path, folder / path.name)

        on_first_host(write_settings)

    def export_adapter(self, adapter: Adapter, weights: Collection, folder: Path) -> None:
        """Writes a "lora" collection, with the tokenizer, as a folder that PEFT loads. All hosts call this."""
        assert self.folder, "an adapter needs a stored model to go with"
        base = str(self.folder.absolute()) if Path(self.name).expanduser().is_dir() else self.name
        weights = to_host(weights)

        def write() -> None:
            write_adapter(adapter, weights, self.modules, base, folder)
            export.write_tokenizer(self.tokenizer, folder)

        on_first_host(write)

    @functools.cached_property
    def _shapes(self) -> dict[str, Any]:
        return _random_variables.eval_shape(Decoder(self.architecture), jax.random.key(0))["params"]

    @functools.cached_property
    def _checkpoint(self) -> Checkpoint | None:
        if self.folder is None:
            return None
        modules = self.modules
        return Checkpoint(self.name, modules.family, modules.architecture.tied_head, modules.multimodal)


def _matching(folder: Path, patterns: list[str]) -> list[Path]:
    return [path for pattern in patterns for path in folder.glob(pattern)]


def _base_of(name: str, folder: Path) -> tuple[str, Path]:
    """The name and the folder of the whole model. That is this one, unless it holds an adapter and no model."""
    if not (folder / ADAPTER_CONFIG).exists():
        return name, folder
    if (folder / "config.json").exists() and any(folder.glob("model.safetensors*")):
        return name, folder
    base = stored_adapter.base_of(folder, name)
    try:
        folder = locate(base, _FETCHED)
    except UserError as error:
        raise UserError(f"the base model of the PEFT adapter '{name}' cannot be opened: {error}") from None
    if (folder / ADAPTER_CONFIG).exists():
        raise UserError(f"the base model of the PEFT adapter '{name}' is an adapter too: '{base}'")
    return base, folder


def _config_in(folder: Path, name: str) -> Any:
    from transformers import AutoConfig

    if not (folder / "config.json").exists():
        raise UserError(f"'{name}' has no config.json")
    stored = read_json(folder / "config.json")
    if "format_version" in stored:
        raise UserError(f"'{name}' is a run with no exported model; finish it, or use the export command")
    architectures.require_family(stored.get("model_type"))
    try:
        if stored["model_type"] == "olmo3":
            return AutoConfig.for_model(**_with_rope_by_layer(stored))
        return AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # Its checks raise errors with no base in common.
        raise UserError(f"transformers refuses the config.json of '{name}': {one_line(error)}") from None


def _with_rope_by_layer(olmo3: dict[str, Any]) -> dict[str, Any]:
    """Early releases of transformers 5 stored the full-attention layers' RoPE alone, and later ones overlook that."""
    rope = olmo3.get("rope_parameters") or {}
    if "rope_theta" not in rope or "full_attention" in rope:
        return olmo3
    sliding = {"rope_type": "default", "rope_theta": rope["rope_theta"]}
    return olmo3 | {"rope_parameters": {"full_attention": rope, "sliding_attention": sliding}}
