"""PEFT's names for the matrices that LoRA can adapt, and an adapter from a choice among them."""

import functools
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from softrl_jax.errors import UserError
from softrl_jax.models import architectures, sizes, weight_names
from softrl_jax.models.config import ModelConfig
from softrl_jax.models.lora import Adapter, Size
from softrl_jax.runtime.weights import LAYERS

ALL_LINEAR = "all-linear"


@dataclass(frozen=True)
class Modules:
    """A model's modules, such as model.layers.0.self_attn.q_proj."""

    family: str
    architecture: ModelConfig
    multimodal: bool

    @classmethod
    def of(cls, config: Any) -> Modules:
        """From a transformers config."""
        family = architectures.text_part(config).model_type
        return cls(family, architectures.translate(config), config.model_type in architectures.MULTIMODAL)

    @functools.cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of our matrices, with their first axis of layers."""
        layers = len(self.architecture.layers)
        return {matrix: (layers, *shape) for matrix, shape in sizes.block_matrices(self.architecture).items()}

    @functools.cached_property
    def tensors(self) -> dict[str, weight_names.Tensor]:
        """Each module's weight."""
        shapes: dict[weight_names.Path, Any] = {(LAYERS, name, "weight"): x for name, x in self.shapes.items()}
        return {name.removesuffix(".weight"): x for name, x in weight_names.tensors_of(self.family, shapes).items()}

    def in_transformers(self, name: str) -> str:
        """A module's name in the whole model."""
        return name.replace("model.", "model.language_model.", 1) if self.multimodal else name

    def matching(self, targets: Sequence[str]) -> set[str]:
        """As in PEFT, a target is the end of a name. None, or "all-linear", means every module but a router."""
        if not targets or list(targets) == [ALL_LINEAR]:
            return {name for name, tensor in self.tensors.items() if tensor.pieces[0].path[1] != "router"}
        found = set()
        for target in targets:
            matches = {name for name in self.tensors if f".{self.in_transformers(name)}".endswith(f".{target}")}
            if not matches:
                known = ", ".join(short_names(self.tensors))
                raise UserError(f"model.lora_targets has '{target}', but this model's blocks have only {known}")
            found |= matches
        return found

    def new_adapter(self, rank: int, alpha: float = 0.0, targets: Sequence[str] = ()) -> Adapter:
        """An `alpha` of 0 means the rank."""
        chosen = dict.fromkeys(self.matching(targets), Size(rank, alpha or rank))
        # The checkpoints of GPT-2 runs with no targets have an `a` for each of query, key and value.
        return self.adapter(chosen, shares_a=bool(targets) or self.family != "gpt2")

    def adapter(self, chosen: Mapping[str, Size], rslora: bool = False, shares_a: bool = True) -> Adapter:
        """From the size of each module that is adapted."""
        found: dict[str, dict[int, Size]] = defaultdict(dict)
        sharing: set[str] = set()
        for name, size in sorted(chosen.items()):
            pieces = self.tensors[name].pieces
            for piece in pieces:
                found[piece.path[1]][piece.place[0]] = size
            if shares_a:
                sharing.update(piece.path[1] for piece in pieces[1:])
        for name, tensor in self.tensors.items():
            first = tensor.pieces[0]
            if found.get(first.path[1], {}).get(first.place[0]) != chosen.get(name):
                raise UserError(f"LoRA must treat all of a layer's experts alike, but {name} differs from the others")
        if self.architecture.experts and found.get("gate") != found.get("up"):
            raise UserError("PEFT fuses the experts' gate and up projections, so LoRA must adapt both or neither")
        return Adapter(dict(found), len(self.architecture.layers), frozenset(sharing), rslora)

    def sizes_in(self, adapter: Adapter) -> dict[str, Size]:
        """The inverse of `adapter`."""
        firsts = {name: tensor.pieces[0] for name, tensor in self.tensors.items()}
        found = {name: adapter.sizes.get(first.path[1], {}).get(first.place[0]) for name, first in firsts.items()}
        return {name: size for name, size in found.items() if size}


def short_names(names: Iterable[str]) -> list[str]:
    return sorted({name.rpartition(".")[2] for name in names})


def by_pattern(patterns: Mapping[str, Any] | None, name: str, default: Any) -> Any:
    """A module's value in PEFT's `rank_pattern` or `alpha_pattern`, whose keys are expressions for a name's end."""
    return next((x for key, x in (patterns or {}).items() if re.fullmatch(rf"(.*\.)?({key})", name)), default)
