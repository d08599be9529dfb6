"""Reading a LoRA adapter that PEFT saved."""

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np

from softrl_jax.errors import UserError
from softrl_jax.models import weight_names
from softrl_jax.models.adapter_targets import Modules, by_pattern
from softrl_jax.models.folders import ADAPTER_CONFIG, locate, read_json
from softrl_jax.models.lora import Adapter, Size
from softrl_jax.models.stored import DTYPES, StoredTensor, tensors_in
from softrl_jax.runtime.mesh import Mesh, to_devices, weight_shardings
from softrl_jax.runtime.weights import LAYERS

ADAPTER_WEIGHTS = "adapter_model.safetensors"
PREFIX = "base_model.model."
SUBFOLDER = "adapter"  # Of an exported model.
_FACTOR = re.compile(r"(.*)\.lora_([AB])\.weight")
# The fields of adapter_config.json. Any other must be empty or false.
_HONOURED = {"r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "base_model_name_or_path", "revision"}
# These chose the modules, and the stored weights say which those are.
_CHOSE_MODULES = {"target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"}
_CHANGE_NOTHING = {
    *("peft_version", "auto_mapping", "inference_mode", "fan_in_fan_out", "runtime_config", "eva_config"),
    *("megatron_core", "qalora_group_size", "ensure_weight_tying"),  # Each needs a field that is refused.
    "lora_dropout",  # RL runs without dropout.
}
_ALLOWED = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM", None),
    "bias": ("none",),
    # PiSSA and most other starts also change the base model's weights.
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),
}


def read_settings(folder: Path, name: str) -> dict[str, Any]:
    """Its adapter_config.json, with PEFT's defaults, if we can honour all of it."""
    settings = {"peft_type": None, "r": 8, "lora_alpha": 8} | read_json(folder / ADAPTER_CONFIG)
    for field, value in settings.items():
        if field in _HONOURED | _CHOSE_MODULES | _CHANGE_NOTHING:
            continue
        is_allowed = value in _ALLOWED[field] if field in _ALLOWED else not value
        if not is_allowed:
            raise UserError(
                f"the PEFT adapter '{name}' has {field} = {value!r}, which is not supported; "
                "merge it with PEFT's merge_and_unload, and give the merged model"
            )
    return settings


def base_of(folder: Path, name: str) -> str:
    """The model that the adapter in `folder` names."""
    settings = read_settings(folder, name)
    base = settings.get("base_model_name_or_path")
    revision = settings.get("revision")
    advice = "give the base as the model, and this as model.adapter"
    if not base or not isinstance(base, str):
        raise UserError(f"the PEFT adapter '{name}' has no base_model_name_or_path; {advice}")
    if revision not in (None, "main"):
        raise UserError(f"the PEFT adapter '{name}' needs revision = {revision!r} of '{base}'; download that, {advice}")
    return base


@dataclass(frozen=True)
class StoredAdapter:
    name: str
    folder: Path
    modules: Modules
    settings: Mapping[str, Any]

    @classmethod
    def open(cls, name: str, modules: Modules) -> StoredAdapter:
        """From a hub name, a folder, or a finished LoRA run. It is checked against the model's config."""
        files = [ADAPTER_CONFIG, ADAPTER_WEIGHTS]
        folder = locate(name, [*files, *(f"{SUBFOLDER}/{file}" for file in files)])
        if not (folder / ADAPTER_CONFIG).exists():
            folder /= SUBFOLDER
        for file in files:
            if not (folder / file).exists():
                raise UserError(f"'{name}' is not a PEFT adapter in safetensors: it has no {file}")
        stored = cls(name, folder, modules, read_settings(folder, name))
        if not stored.adapter.sizes:
            raise UserError(f"the PEFT adapter '{name}' has no weights for the decoder")
        return stored

    @property
    def files(self) -> list[Path]:
        return [self.folder / ADAPTER_CONFIG, self.folder / ADAPTER_WEIGHTS]

    @functools.cached_property
    def adapter(self) -> Adapter:
        sizes = {module: self._size(module, factors) for module, factors in self._factors.items()}
        return self.modules.adapter(sizes, bool(self.settings.get("use_rslora")))

    def load(self, mesh: Mesh) -> dict[str, Any]:
        """The variables that go beside "params", in float32."""
        arrays: dict[str, dict[str, np.ndarray]] = {}
        for matrix in self.adapter.sizes:
            *leading, outputs, inputs = self.modules.shapes[matrix]
            rank = self.adapter.ranks(matrix).max()
            arrays[matrix] = {"b": np.zeros((*leading, outputs, rank), np.float32)}
            if matrix not in self.adapter.sharing:
                arrays[matrix]["a"] = np.zeros((*leading, rank, inputs), np.float32)
        for module, factors in self._factors.items():
            a = factors["A"].read()
            b = factors["B"].read()
            pieces = self.modules.tensors[module].pieces
            arrays[pieces[0].path[1]]["a"][pieces[0].place][: len(a)] = a
            for piece in pieces:
                arrays[piece.path[1]]["b"][piece.place][:, : len(a)] = b[piece.rows]
        variables = {"lora": {LAYERS: arrays}} | self.adapter.scales()
        return jax.tree.map(to_devices, variables, weight_shardings(mesh, variables))

    @functools.cached_property
    def _factors(self) -> dict[str, dict[str, StoredTensor]]:
        """The "A" and "B" of each module."""
        found: dict[str, dict[str, StoredTensor]] = {}
        for tensor in tensors_in(self.folder / ADAPTER_WEIGHTS):
            match = _FACTOR.fullmatch(tensor.name.removeprefix(PREFIX))
            if match and tensor.kind in DTYPES:
                module = weight_names.usual_name(self.modules.family, match[1])
                if module in self.modules.tensors:
                    found.setdefault(module, {})[match[2]] = tensor
                    continue
                # A target such as q_proj matches in the vision tower too, where training on text leaves B at 0.
                if weight_names.is_for_images(match[1]) and (match[2] == "A" or not tensor.read().any()):
                    continue
            raise UserError(
                f"the PEFT adapter '{self.name}' holds {tensor.name}, which is not a LoRA weight of this model's blocks"
            )
        return found

    def _size(self, module: str, factors: Mapping[str, StoredTensor]) -> Size:
        settings = self.settings
        name = self.modules.in_transformers(module)
        try:
            rank = int(by_pattern(settings.get("rank_pattern"), name, settings["r"]))
            alpha = float(by_pattern(settings.get("alpha_pattern"), name, settings["lora_alpha"]))
        except (re.error, AttributeError, TypeError, ValueError) as error:
            raise UserError(f"cannot read the ranks and alphas of the PEFT adapter '{self.name}': {error}") from None
        outputs, inputs = self.modules.tensors[module].shape
        for letter, implied in (("A", (rank, inputs)), ("B", (outputs, rank))):
            if letter not in factors:
                raise UserError(f"the PEFT adapter '{self.name}' lacks {name}.lora_{letter}")
            if factors[letter].shape != implied:
                raise UserError(
                    f"the PEFT adapter '{self.name}' does not fit: {name}.lora_{letter} has shape "
                    f"{factors[letter].shape}, but the model and the adapter's rank imply {implied}"
                )
        return Size(rank, alpha)
