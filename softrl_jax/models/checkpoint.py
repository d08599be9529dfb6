"""A Hugging Face model's weights, streamed from its files into shards."""

import functools
import itertools
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from softrl_jax.errors import UserError
from softrl_jax.models import weight_names
from softrl_jax.models.folders import locate, read_json
from softrl_jax.models.stored import DTYPES, StoredTensor, tensors_in
from softrl_jax.models.weight_names import HEAD, Tensor
from softrl_jax.runtime.mesh import Mesh, weight_shardings
from softrl_jax.runtime.weights import LAYERS

_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_DERIVED = re.compile(r"\.attn\.(masked_)?bias$|\.inv_freq$|^lm_head\.weight$")  # Buffers, and a tied head's copy.
_ALL_EXPERTS = re.compile(r"model\.layers\.(\d+)\.\w+\.experts\.(gate_up|down)_proj")


@dataclass(frozen=True)
class Checkpoint:
    """Nothing is downloaded until it is asked for."""

    name: str  # A hub name or a folder.
    family: str
    tied_head: bool  # As its config has it.
    multimodal: bool

    @functools.cached_property
    def files(self) -> list[Path]:
        """One whole file, or else the shards that an index names: transformers looks in that order."""
        folder = locate(self.name, [_WEIGHTS, _INDEX])
        if (folder / _WEIGHTS).exists():
            return [folder / _WEIGHTS]
        if not (folder / _INDEX).exists():
            raise UserError(f"'{self.name}' has no {_WEIGHTS}; weights must be whole safetensors files")
        shards = sorted(set(read_json(folder / _INDEX).get("weight_map", {}).values()))
        folder = locate(self.name, [_INDEX, *shards])
        if missing := [shard for shard in shards if not (folder / shard).exists()]:
            raise UserError(f"'{self.name}' lacks {missing[0]}, which its index names")
        return [folder / file for file in (_INDEX, *shards)]

    @functools.cached_property
    def tensors(self) -> dict[str, StoredTensor]:
        """The decoder's, unread, by the names that `weight_names` gives them."""
        found: dict[str, StoredTensor] = {}
        for tensor in self._stored:
            if tensor.name not in self.for_images:
                found.update(self._named_parts(tensor))
        if self.tied_head and HEAD in found:  # A tied pair may be stored under either name.
            found.setdefault(self._embedding, found[HEAD])
        return found

    @functools.cached_property
    def for_images(self) -> dict[str, StoredTensor]:
        """The rest of a multimodal model."""
        return {x.name: x for x in self._stored if self.multimodal and weight_names.is_for_images(x.name)}

    def has_own_head(self) -> bool:
        """Whether it stores a head that differs from the embedding."""
        head = self.tensors.get(HEAD)
        return head is not None and not head.equals(self.tensors.get(self._embedding, head))

    def load(self, shapes: Mapping[str, Any], mesh: Mesh, dtype: str) -> dict[str, Any]:
        """Parameters of these shapes, with matrices in `dtype`. A host reads only what its devices hold."""
        leaves = flatten_dict(shapes)
        shardings = flatten_dict(weight_shardings(mesh, shapes))
        wanted = weight_names.tensors_of(self.family, {path: leaf.shape for path, leaf in leaves.items()})
        self._require_same_names(wanted.keys())
        for name, tensor in wanted.items():
            _require_same_form(name, self.tensors[name], tensor)
        pieces = weight_names.pieces_by_array(wanted)
        params = {}
        # The largest first, while there is the most room for its passing copy.
        for path, leaf in sorted(leaves.items(), key=lambda item: -item[1].size):
            kind = dtype if leaf.ndim > (2 if path[0] == LAYERS else 1) else "float32"
            read = _shared(functools.partial(self._read, wanted, pieces[path], kind), leaf.shape)
            params[path] = jax.make_array_from_callback(leaf.shape, shardings[path], read).block_until_ready()
        return unflatten_dict({path: params[path] for path in leaves})

    def _read(
        self, wanted: Mapping[str, Tensor], pieces: Mapping[tuple[int, ...], tuple[str, slice]], dtype: str, *box: range
    ) -> np.ndarray:
        """The values of one array within a range along each axis. Its first axes choose among its `pieces`."""
        axes = len(next(iter(pieces)))
        rows, *others = box[axes:]

        def read_piece(index: tuple[int, ...]) -> np.ndarray:
            name, held = pieces[index]
            part = slice(held.start + rows.start, held.start + rows.stop), *(slice(x.start, x.stop) for x in others)
            stored = self.tensors[name]
            return stored.read(part[::-1], dtype).T if wanted[name].transposed else stored.read(part, dtype)

        if not axes:
            return read_piece(())
        values = np.empty(tuple(map(len, box)), jnp.dtype(dtype))
        for place, index in zip(np.ndindex(values.shape[:axes]), itertools.product(*box[:axes]), strict=True):
            values[place] = read_piece(index)
        return values

    @functools.cached_property
    def _stored(self) -> list[StoredTensor]:
        return [tensor for path in self.files if path.name != _INDEX for tensor in tensors_in(path)]

    @property
    def _embedding(self) -> str:
        return weight_names.name_of(self.family, ("embedding",))

    def _named_parts(self, tensor: StoredTensor) -> Iterator[tuple[str, StoredTensor]]:
        """Itself, unless it holds all of a layer's experts, as transformers 5 can store them."""
        name = weight_names.usual_name(self.family, tensor.name)
        match = _ALL_EXPERTS.fullmatch(name)
        if not match or len(tensor.shape) != 3:
            yield name, tensor
            return
        matrices = match[2].split("_")
        rows = tensor.shape[1] // len(matrices)
        for expert in range(tensor.shape[0]):
            for place, matrix in enumerate(matrices):
                name = weight_names.name_of(self.family, (LAYERS, matrix, "weight"), (int(match[1]), expert))
                yield name, tensor._replace(shape=(rows, tensor.shape[2]), within=(expert,), first_row=place * rows)

    def _require_same_names(self, wanted: Collection[str]) -> None:
        """transformers would draw a missing weight at random and drop an unknown one. Neither is the stored model."""
        missing = sorted(name for name in wanted if name not in self.tensors)
        unknown = sorted(name for name in self.tensors if name not in wanted and not _DERIVED.search(name))
        for problem, names in (("lacks", missing), ("has unknown", unknown)):
            if not names:
                continue
            message = f"'{self.name}' {problem} weights: {', '.join(names[:3])} ({len(names)} in all)"
            if names == [HEAD]:
                message += "; if the head is the embedding, set tie_word_embeddings to true in config.json"
            elif all(name.endswith(".bias") for name in names):
                message += "; they disagree with config.json about biases (attention_bias, mlp_bias)"
            raise UserError(message)


def _require_same_form(name: str, stored: StoredTensor, wanted: Tensor) -> None:
    if stored.kind not in DTYPES:
        raise UserError(f"the weight {name} is stored as {stored.kind}; quantised models are not supported")
    shape = stored.shape[::-1] if wanted.transposed else stored.shape
    if shape != wanted.shape:
        raise UserError(f"the weight {name} has shape {shape}, but the config implies {wanted.shape}")


def _shared(reader: Callable[..., np.ndarray], shape: tuple[int, ...]) -> Callable[[Any], np.ndarray]:
    """From an index into an array to its values. Devices that hold the same slice share one reading."""
    read = functools.cache(reader)
    return lambda index: read(*(range(size)[part] for size, part in zip(shape, index, strict=True)))
