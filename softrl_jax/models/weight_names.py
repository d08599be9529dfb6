"""Where each of our arrays is in a Hugging Face checkpoint.

The names are those of the released checkpoints, which transformers 4 and 5 both read: each expert has its own matrices.
"""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from softrl_jax.runtime.weights import LAYERS

Path = tuple[str, ...]  # Of an array in "params".
HEAD = "lm_head.weight"

_LLAMA = {
    "embedding": "model.embed_tokens",
    "head": "lm_head",
    "final_norm": "model.norm",
    LAYERS: "model.layers",
    "attention_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
    "query": "self_attn.q_proj",
    "key": "self_attn.k_proj",
    "value": "self_attn.v_proj",
    "out": "self_attn.o_proj",
    "query_norm": "self_attn.q_norm",
    "key_norm": "self_attn.k_norm",
    "gate": "mlp.gate_proj",
    "up": "mlp.up_proj",
    "down": "mlp.down_proj",
}
_OUTPUT_NORMS = {"attention_output_norm": "post_attention_layernorm", "mlp_output_norm": "post_feedforward_layernorm"}
_EXPERTS = {"router": "mlp.gate"} | {name: f"mlp.experts.{{}}.{name}_proj" for name in ("gate", "up", "down")}
# Where a family differs from Llama. Arrays with one name are fused, in the order of `_ORDER`.
_CHANGES = {
    "gemma3_text": _OUTPUT_NORMS | {"mlp_norm": "pre_feedforward_layernorm"},
    "gpt2": {
        "embedding": "transformer.wte",
        "position_embedding": "transformer.wpe",
        "final_norm": "transformer.ln_f",
        LAYERS: "transformer.h",
        "attention_norm": "ln_1",
        "mlp_norm": "ln_2",
        **dict.fromkeys(("query", "key", "value"), "attn.c_attn"),
        "out": "attn.c_proj",
        "up": "mlp.c_fc",
        "down": "mlp.c_proj",
    },
    "mixtral": {
        "router": "block_sparse_moe.gate",
        "gate": "block_sparse_moe.experts.{}.w1",
        "up": "block_sparse_moe.experts.{}.w3",
        "down": "block_sparse_moe.experts.{}.w2",
    },
    "olmo2": _OUTPUT_NORMS,
    "olmo3": _OUTPUT_NORMS,
    "olmoe": _EXPERTS,
    "phi3": {
        **dict.fromkeys(("query", "key", "value"), "self_attn.qkv_proj"),
        **dict.fromkeys(("gate", "up"), "mlp.gate_up_proj"),
    },
    "qwen3_moe": _EXPERTS,
}
_ORDER = {"key": 1, "value": 2, "up": 1}
_TEXT_PART = re.compile(r"^(model\.)?language_model\.(model\.)?")
_IMAGE_PART = re.compile(r"(model\.)?(vision_tower|multi_modal_projector)\.")


class Piece(NamedTuple):
    """Some rows of a stored tensor, which are the array at `path`, indexed by `place`."""

    path: Path
    place: tuple[int, ...]  # Nothing, a layer, or a layer and an expert.
    rows: slice


class Tensor(NamedTuple):
    """A stored tensor is one piece, or several where a family fuses them."""

    pieces: list[Piece]
    shape: tuple[int, ...]  # With a matrix as [out, in].
    transposed: bool  # GPT-2 stores those of its blocks [in, out].


def tensors_of(family: str, shapes: Mapping[Path, tuple[int, ...]]) -> dict[str, Tensor]:
    """By name, the tensors that hold arrays of these shapes."""
    found: dict[str, Tensor] = {}
    for path in sorted(shapes, key=lambda path: _ORDER.get(path[1], 0) if path[0] == LAYERS else -1):
        axes = _name_template(family, path).count("{}")
        rows, *others = shapes[path][axes:]
        for index in np.ndindex(shapes[path][:axes]):
            name = name_of(family, path, index)
            pieces, start = (found[name].pieces, found[name].shape[0]) if name in found else ([], 0)
            pieces = [*pieces, Piece(path, index, slice(start, start + rows))]
            found[name] = Tensor(pieces, (start + rows, *others), family == "gpt2" and path[0] == LAYERS)
    return found


def pieces_by_array(tensors: Mapping[str, Tensor]) -> dict[Path, dict[tuple[int, ...], tuple[str, slice]]]:
    """For each array and each index into it: the name of the tensor that holds that part, and its rows there."""
    found: dict[Path, dict[tuple[int, ...], tuple[str, slice]]] = defaultdict(dict)
    for name, tensor in tensors.items():
        for piece in tensor.pieces:
            found[piece.path][piece.place] = name, piece.rows
    return found


def name_of(family: str, path: Path, index: tuple[int, ...] = ()) -> str:
    return _name_template(family, path).format(*index)


def usual_name(family: str, stored_name: str) -> str:
    """As `name_of` spells it. A checkpoint may be a bare decoder's, multimodal, or in version 5's words."""
    name = _TEXT_PART.sub("", stored_name)
    prefix = "transformer." if family == "gpt2" else "model."
    if family == "mixtral":
        name = name.replace(".mlp.", ".block_sparse_moe.")
    return name if name.startswith((prefix, "lm_head.")) else prefix + name


def is_for_images(name: str) -> bool:
    return _IMAGE_PART.match(name) is not None


def _name_template(family: str, path: Path) -> str:
    """With {} for the layer, and then for the expert."""
    names = _LLAMA | _CHANGES.get(family, {})
    if path[0] == LAYERS:
        return f"{names[LAYERS]}.{{}}.{names[path[1]]}.{path[2]}"
    return f"{names[path[0]]}.{path[1] if path[1:] else 'weight'}"
