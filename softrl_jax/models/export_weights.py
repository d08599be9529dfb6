"""Writing weights as safetensors files. A host holds one file's worth at a time."""

import functools
import logging
import math
import operator
import zlib
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict

from softrl_jax.data.writing import write_json
from softrl_jax.errors import UserError
from softrl_jax.models import lora, weight_names
from softrl_jax.models.checkpoint import Checkpoint
from softrl_jax.models.decoder import Collection, Variables
from softrl_jax.models.stored import DTYPES, StoredTensor, save_tensors
from softrl_jax.runtime.hosts import on_first_host
from softrl_jax.runtime.mesh import to_host
from softrl_jax.runtime.weights import LAYERS

_SHARD_BYTES = 2**30
_DROPPED_BITS = {"bfloat16": 16, "float16": 13}  # Of float32's mantissa.
_VALUES_AT_ONCE = 2**20
_ROWS_COMPARED = 16  # Of each matrix, to estimate how much of the change was rounded away.


class _Part(NamedTuple):
    """The values for a `weight_names.Piece`, on the host."""

    weight: np.ndarray | None  # None where it is the stored one.
    adapter: Collection  # Its `lora.factors`.


def round_stochastically(values: np.ndarray, dtype: str, seed: int) -> np.ndarray:
    """float32 values in `dtype`, each rounded up or down with the odds that keep its mean. Those it holds stay.

    RL moves most weights by far less than bfloat16's spacing, so the nearest value is nearly always the untrained one.
    """
    if dtype == "float32":
        return values
    spacing = 1 << _DROPPED_BITS[dtype]
    rng = np.random.default_rng(seed)
    bits = values.reshape(-1).view(np.uint32)
    rounded = np.empty(values.size, jnp.dtype(dtype))
    for start in range(0, values.size, _VALUES_AT_ONCE):
        part = bits[start : start + _VALUES_AT_ONCE]
        carried = part + rng.integers(spacing, size=len(part), dtype=np.uint16)
        with np.errstate(over="ignore"):
            rounded[start : start + len(part)] = (carried & ~np.uint32(spacing - 1)).view(np.float32)
    return rounded.reshape(values.shape)


def write_weights(
    variables: Variables,
    shapes: Collection,
    family: str,
    base: Checkpoint | None,
    folder: Path | None,
    dtype: str,
) -> str:
    """Returns the largest tensor's type. Every host takes part in gathering each tensor, and the first writes.

    Args:
        variables: With "lora", that is merged in. Without "params", they are the stored ones.
        shapes: Of all the parameters.
        family: The decoder's `model_type`.
        base: The stored weights, if the model has files.
        folder: None writes nothing.
        dtype: "" keeps each stored tensor's own type, or else float32.
    """
    from huggingface_hub import split_state_dict_into_shards_factory

    tensors = weight_names.tensors_of(family, {path: leaf.shape for path, leaf in flatten_dict(shapes).items()})
    stored = base.tensors if base else {}
    if base and base.multimodal:  # It goes back whole, and its decoder has the names of the released checkpoints.
        tensors = {f"language_model.{name}": tensor for name, tensor in tensors.items()}
        tensors |= {name: weight_names.Tensor([], x.shape, False) for name, x in base.for_images.items()}
        stored = {f"language_model.{name}": tensor for name, tensor in stored.items()} | base.for_images
    dtypes = {name: dtype or (DTYPES[stored[name].kind] if name in stored else "float32") for name in tensors}
    sizes = {name: math.prod(tensor.shape) for name, tensor in tensors.items()}
    plan = split_state_dict_into_shards_factory(
        {name: jax.ShapeDtypeStruct((size,), dtypes[name]) for name, size in sizes.items()},
        get_storage_size=lambda tensor: tensor.size * tensor.dtype.itemsize,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=_shard_bytes(stored),
    )
    writer = _Writer(folder, stored, dtypes)
    for file, names in plan.filename_to_tensors.items():
        for name in names:
            writer.add(name, [_fetched(variables, piece) for piece in tensors[name].pieces], tensors[name].transposed)
        writer.write(file)
    writer.finish({"metadata": plan.metadata, "weight_map": plan.tensor_to_filename} if plan.is_sharded else None)
    return dtypes[max(sizes, key=sizes.__getitem__)]


def _shard_bytes(stored: Mapping[str, StoredTensor]) -> int:
    """A model that came in shards goes back in none larger."""
    files = {tensor.path for tensor in stored.values()}
    return min(_SHARD_BYTES, max(path.stat().st_size for path in files)) if len(files) > 1 else _SHARD_BYTES


@jax.jit
def _copy_at(array: jax.Array, index: tuple[int, ...]) -> jax.Array:
    """An array on an accelerator keeps the host's copy of itself for as long as it lives, so a copy is fetched."""
    return jnp.copy(array[index])


def _fetched(variables: Variables, piece: weight_names.Piece) -> _Part:
    weight = functools.reduce(operator.getitem, piece.path, variables["params"]) if "params" in variables else None
    adapter = {}
    if piece.path[0] == LAYERS and piece.path[-1] == "weight":
        adapter = lora.factors({name: own[LAYERS] for name, own in variables.items()}, piece.path[1])
    # A scale has an axis of layers, and none of experts.
    return to_host(jax.tree.map(lambda x: _copy_at(x, piece.place[: x.ndim]), _Part(weight, adapter)))


class _Writer:
    """Every host calls each method. The first does the work, and the others wait for it."""

    def __init__(self, folder: Path | None, stored: Mapping[str, StoredTensor], dtypes: Mapping[str, str]) -> None:
        self._folder = folder
        self._stored = stored
        self._dtypes = dtypes
        self._shard: dict[str, np.ndarray] = {}
        self._counts: Counter[str] = Counter()

    def add(self, name: str, parts: list[_Part], transposed: bool) -> None:
        on_first_host(lambda: self._add(name, parts, transposed))

    def write(self, file: str) -> None:
        on_first_host(lambda: self._write(file))

    def finish(self, index: dict[str, Any] | None) -> None:
        on_first_host(lambda: self._finish(index))

    def _add(self, name: str, parts: list[_Part], transposed: bool) -> None:
        weights = [part.weight for part in parts if part.weight is not None]
        values = _joined(weights, transposed) if weights else self._stored[name].read()
        if changes := [lora.change(part.adapter) for part in parts if part.adapter]:
            values = values + _joined(changes, transposed)
        rounded = round_stochastically(values, self._dtypes[name], zlib.crc32(name.encode()))
        if self._dtypes[name] == "float16" and not np.isfinite(rounded).all():
            raise UserError(f"the weight {name} is too large for float16; set model.export_dtype to another type")
        if name in self._stored and self._dtypes[name] != "float32" and values.ndim == 2:
            base = self._stored[name].read((slice(_ROWS_COMPARED),))
            changed = values[:_ROWS_COMPARED] != base
            self._counts.update(changed=changed.sum(), undone=(changed & (rounded[:_ROWS_COMPARED] == base)).sum())
        self._shard[name] = rounded

    def _write(self, file: str) -> None:
        if self._folder:
            save_tensors(self._shard, self._folder / file)
        self._shard.clear()

    def _finish(self, index: dict[str, Any] | None) -> None:
        if self._folder and index:
            write_json(self._folder / "model.safetensors.index.json", index)
        if self._counts["undone"] > self._counts["changed"] / 2:
            logging.getLogger(__name__).info(
                "in the export, %d%% of the changed weights round back to the base model's; rounding is at random, "
                "which keeps the change on average, and model.export_dtype=float32 keeps it exactly",
                100 * self._counts["undone"] // self._counts["changed"],
            )


def _joined(arrays: list[np.ndarray], transposed: bool) -> np.ndarray:
    whole = np.concatenate(arrays) if len(arrays) > 1 else arrays[0]
    return np.ascontiguousarray(whole.T if transposed else whole, np.float32)
