"""Writing weights as safetensors files. A host holds one file's worth at a time."""

import functools
import logging
import zlib
from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict
from safetensors.numpy import save_file

from softrl_jax.data.writing import write_json
from softrl_jax.errors import UserError
from softrl_jax.models import architectures, lora
from softrl_jax.models.decoder import Collection, Variables
from softrl_jax.models.stored import DTYPES, StoredTensor
from softrl_jax.runtime.hosts import on_first_host
from softrl_jax.runtime.mesh import to_host
from softrl_jax.runtime.weights import LAYERS

_SHARD_BYTES = 2**30
_DROPPED_BITS = {"bfloat16": 16, "float16": 13}  # Of float32's mantissa.
_VALUES_AT_ONCE = 2**20
_ROWS_COMPARED = 16  # Of each matrix, to estimate how much of the change was rounded away.


class _Piece(NamedTuple):
    """One of our arrays. A stored tensor is one piece, or three where GPT-2 fuses them."""

    source: architectures.Source
    layer: int | None  # Its place in `weight` and `adapter`, where those are stacked.
    size: int
    weight: Any  # None where it is the stored one.
    adapter: Collection  # Empty if it has none.


def round_stochastically(values: np.ndarray, dtype: str, seed: int) -> np.ndarray:
    """float32 values in `dtype`, each rounded up or down with the odds that keep its mean. Those it holds stay.

    RL moves most weights by far less than bfloat16's spacing, so the nearest value is nearly always the untrained one.
    """
    if dtype == "float32":
        return values
    spacing, rng = 1 << _DROPPED_BITS[dtype], np.random.default_rng(seed)
    bits, rounded = values.reshape(-1).view(np.uint32), np.empty(values.size, jnp.dtype(dtype))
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
    stored: Mapping[str, StoredTensor],
    folder: Path | None,
    dtype: str,
) -> str:
    """Returns the largest tensor's type. Every host takes part in gathering each tensor, and the first writes.

    Args:
        variables: With "lora", that is merged in. Without "params", they are the stored ones.
        shapes: Of all the parameters.
        family: The config's `model_type`.
        stored: The base model's tensors by name, if it has files.
        folder: None writes nothing.
        dtype: "" keeps each stored tensor's own type, or else float32.
    """
    from huggingface_hub import split_state_dict_into_shards_factory

    params, tensors = flatten_dict(variables.get("params", {})), defaultdict(list)
    for path, leaf in flatten_dict(shapes).items():
        sources = architectures.sources_of(family, path, leaf.shape)
        for index, source in enumerate(sources):
            layer, size = index if path[0] == LAYERS else None, leaf.size // len(sources)
            tensors[source.name].append(_Piece(source, layer, size, params.get(path), lora.adapter_of(variables, path)))
    dtypes = {name: dtype or (DTYPES[stored[name].kind] if name in stored else "float32") for name in tensors}
    sizes = {name: sum(piece.size for piece in pieces) for name, pieces in tensors.items()}
    plan = split_state_dict_into_shards_factory(
        {name: jax.ShapeDtypeStruct((size,), dtypes[name]) for name, size in sizes.items()},
        get_storage_size=lambda tensor: tensor.size * tensor.dtype.itemsize,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=_shard_bytes(stored),
    )
    writer = _Writer(folder, stored, dtypes)
    for file, names in plan.filename_to_tensors.items():
        for name in names:
            writer.add(name, [_fetched(piece) for piece in sorted(tensors[name], key=lambda piece: piece.source)])
        writer.write(file)
    writer.finish({"metadata": plan.metadata, "weight_map": plan.tensor_to_filename} if plan.is_sharded else None)
    return dtypes[max(sizes, key=sizes.__getitem__)]


def _shard_bytes(stored: Mapping[str, StoredTensor]) -> int:
    """A model that came in shards goes back in none larger."""
    files = {tensor.path for tensor in stored.values()}
    return min(_SHARD_BYTES, max(path.stat().st_size for path in files)) if len(files) > 1 else _SHARD_BYTES


@jax.jit
def _layer_of(stacked: jax.Array, index: int) -> jax.Array:
    return stacked[index]


def _fetched(piece: _Piece) -> _Piece:
    # Through a copy, since an array on an accelerator keeps the host's copy of itself for as long as it lives.
    copy = jnp.copy if piece.layer is None else functools.partial(_layer_of, index=piece.layer)
    weight, adapter = to_host(jax.tree.map(copy, (piece.weight, piece.adapter)))
    return piece._replace(weight=weight, adapter=adapter)


class _Writer:
    """Every host calls each method. The first does the work, and the others wait for it."""

    def __init__(self, folder: Path | None, stored: Mapping[str, StoredTensor], dtypes: Mapping[str, str]) -> None:
        self._folder, self._stored, self._dtypes = folder, stored, dtypes
        self._shard: dict[str, np.ndarray] = {}
        self._counts: Counter[str] = Counter()

    def add(self, name: str, pieces: list[_Piece]) -> None:
        on_first_host(lambda: self._add(name, pieces))

    def write(self, file: str) -> None:
        on_first_host(lambda: self._write(file))

    def finish(self, index: dict[str, Any] | None) -> None:
        on_first_host(lambda: self._finish(index))

    def _add(self, name: str, pieces: list[_Piece]) -> None:
        transposed = pieces[0].source.transposed
        if pieces[0].weight is None:
            values = self._stored[name].read()
        else:
            values = _joined([piece.weight for piece in pieces], transposed)
        if pieces[0].adapter:
            values = values + _joined([lora.change(piece.adapter) for piece in pieces], transposed)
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
            path = self._folder / file
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
            usual_mode = path.stat().st_mode
            save_file(self._shard, path, metadata={"format": "pt"})
            path.chmod(usual_mode)  # safetensors lets only the owner read it, and a server often runs as another user.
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
