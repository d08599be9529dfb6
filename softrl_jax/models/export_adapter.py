"""Writing an adapter as PEFT saves one."""

import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from softrl_jax.data.writing import write_json
from softrl_jax.models.adapter_targets import Modules, short_names
from softrl_jax.models.folders import ADAPTER_CONFIG
from softrl_jax.models.lora import Adapter, Size
from softrl_jax.models.stored import save_tensors
from softrl_jax.models.stored_adapter import ADAPTER_WEIGHTS, PREFIX
from softrl_jax.runtime.weights import LAYERS


def write_adapter(adapter: Adapter, weights: Mapping[str, Any], modules: Modules, base: str, folder: Path) -> None:
    """`weights` is the "lora" collection, on the host. It is written in float32, so nothing is rounded away."""
    from scipy.linalg import block_diag

    tensors = {}
    sizes = {}
    for module, (rank, alpha) in modules.sizes_in(adapter).items():
        parts = [(weights[LAYERS][piece.path[1]], piece.place) for piece in modules.tensors[module].pieces]
        a = [arrays["a"][index][:rank] for arrays, index in parts if "a" in arrays]
        b = [arrays["b"][index][:, :rank] for arrays, index in parts]
        # Fused matrices with an `a` each are one adapter with the sum of their ranks.
        name = PREFIX + modules.in_transformers(module)
        tensors[f"{name}.lora_A.weight"] = np.concatenate(a)
        tensors[f"{name}.lora_B.weight"] = np.concatenate(b) if len(a) == 1 else block_diag(*b)
        sizes[module] = Size(len(a) * rank, len(a) * alpha)
    save_tensors({name: np.ascontiguousarray(x, np.float32) for name, x in tensors.items()}, folder / ADAPTER_WEIGHTS)
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "target_modules": _targets(sizes, modules),
        **_ranks_and_alphas({modules.in_transformers(module): size for module, size in sizes.items()}),
        "use_rslora": adapter.rslora,
        "fan_in_fan_out": modules.family == "gpt2",
        "lora_dropout": 0.0,
        "bias": "none",
        "inference_mode": True,
    }
    write_json(folder / ADAPTER_CONFIG, settings)


def _targets(sizes: Mapping[str, Size], modules: Modules) -> list[str] | str:
    """Short names, if they match just these modules."""
    short = short_names(sizes)
    if {name for name in modules.tensors if name.rpartition(".")[2] in short} != sizes.keys():
        # PEFT takes a layer's experts as one module.
        return sorted({re.sub(r"\.experts\.\d+\.", ".experts.", modules.in_transformers(name)) for name in sizes})
    # A vision tower has modules of the same names.
    return rf".*language_model\..*\.({'|'.join(short)})" if modules.multimodal else short


def _ranks_and_alphas(sizes: Mapping[str, Size]) -> dict[str, Any]:
    """The commonest size, and the exceptions."""
    [(usual, _)] = Counter(sizes.values()).most_common(1)
    return {
        "r": usual.rank,
        "lora_alpha": _plain(usual.alpha),
        "rank_pattern": {name: size.rank for name, size in sizes.items() if size.rank != usual.rank},
        "alpha_pattern": {name: _plain(size.alpha) for name, size in sizes.items() if size.alpha != usual.alpha},
    }


def _plain(alpha: float) -> float:
    """PEFT declares alpha an integer, and some readers hold it to that."""
    return int(alpha) if alpha == int(alpha) else alpha
