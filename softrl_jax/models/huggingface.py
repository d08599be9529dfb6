"""Hugging Face models: finding them, and streaming their weights into shards."""

import dataclasses
import functools
import json
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from softrl_jax.errors import UserError
from softrl_jax.models import architectures, export
from softrl_jax.models.chat_template import ChatTemplate
from softrl_jax.models.config import ModelConfig
from softrl_jax.models.decoder import Decoder, Variables
from softrl_jax.models.export_weights import write_weights
from softrl_jax.models.stored import DTYPES, StoredTensor, tensors_in
from softrl_jax.runtime import buckets
from softrl_jax.runtime.cache import cache_folder
from softrl_jax.runtime.hosts import on_first_host
from softrl_jax.runtime.mesh import Mesh, weight_shardings
from softrl_jax.runtime.weights import LAYERS

Reader = Callable[..., np.ndarray]  # From a range along each axis to the values there.
_WEIGHTS, _INDEX, _HEAD = "model.safetensors", "model.safetensors.index.json", "lm_head.weight"
_DERIVED = re.compile(r"\.attn\.(masked_)?bias$|\.inv_freq$|^lm_head\.weight$")  # Buffers, and a tied head's copy.
_VOCABULARIES = ["tokenizer.json", "tokenizer.model", "vocab.json"]
_SETTINGS = [
    "config.json",
    "generation_config.json",
    "adapter_config.json",
    *_VOCABULARIES,
    "tokenizer.*.json",
    "tekken.json",
    "merges.txt",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
]


def locate(name: str, patterns: list[str]) -> Path:
    """A model's folder or a finished run's model. From a bucket or the hub, the matching files, downloaded."""
    if buckets.is_remote(name):
        return _download(name, patterns)
    folder = Path(name).expanduser()
    if folder.is_dir():
        return folder / "model" if (folder / "model" / "config.json").exists() else folder
    if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
        raise UserError(f"no model folder '{name}'")
    from huggingface_hub import errors, snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=patterns))
    except errors.GatedRepoError:
        raise UserError(f"'{name}' is gated: accept its terms on huggingface.co, then set HF_TOKEN") from None
    except (OSError, ValueError) as error:
        raise UserError(f"'{name}' is neither a folder nor a hub model that can be read: {_line(error)}") from None


def _download(url: str, patterns: list[str]) -> Path:
    if not url.startswith("gs://"):
        raise UserError(f"a model is a hub name, a folder or a gs:// folder, not '{url}'")
    root = buckets.absolute(url)
    for folder in (root / "model", root):
        if (folder / "config.json").exists():
            return buckets.local_copy(folder, patterns, cache_folder() / "models")
    raise UserError(f"no model folder '{url}'")


def read_config(name: str) -> Any:
    return _config_in(locate(name, _SETTINGS), name)


@dataclass(frozen=True)
class Pretrained:
    """Everything about a model but its weights."""

    name: str
    config: Any
    tokenizer: Any
    generation: dict[str, Any]
    folder: Path | None = None  # None for a model that is made in memory.

    @classmethod
    def open(cls, name: str) -> "Pretrained":
        from transformers import AutoTokenizer

        folder = locate(name, _SETTINGS)
        config = _config_in(folder, name)
        architectures.translate(config)  # Refuses before any weight is fetched.
        if not any((folder / file).exists() for file in _VOCABULARIES):
            raise UserError(f"'{name}' has no tokenizer files")
        try:
            tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:  # The tokenizers library raises nothing more specific.
            raise UserError(f"cannot read the tokenizer of '{name}': {_line(error)}") from None
        path = folder / "generation_config.json"
        return cls(name, config, tokenizer, _read_json(path) if path.exists() else {}, folder)

    @functools.cached_property
    def architecture(self) -> ModelConfig:
        """As in transformers, a stored head that differs from the embedding is kept, whatever the config says."""
        architecture = architectures.translate(self.config)
        if architecture.tied_head and self.folder:
            tensors = self._tensors()
            if _HEAD in tensors and not tensors[_HEAD].equals(tensors.get(self._embedding, tensors[_HEAD])):
                return dataclasses.replace(architecture, tied_head=False)
        return architecture

    @functools.cached_property
    def stop_ids(self) -> tuple[int, ...]:
        """Every EOS id that a config or the tokenizer names, and the token with which the template ends a reply."""
        named = self.generation.get("eos_token_id"), self.config.eos_token_id, self.tokenizer.eos_token_id
        stops = {int(token) for ids in named if ids is not None for token in np.ravel(ids)}
        if (end_of_turn := ChatTemplate(self.tokenizer).end_of_turn(stops)) is not None:
            stops.add(end_of_turn)
        return tuple(sorted(stops))

    def files(self) -> list[Path]:
        """Every file that decides how the model behaves, and no other, downloaded if need be."""
        if self.folder is None:
            return []
        return sorted([*self._weight_files, *(path for pattern in _SETTINGS for path in self.folder.glob(pattern))])

    def load(self, mesh: Mesh, dtype: str = "float32") -> Variables:
        """The weights, with matrices in `dtype`. A host reads only what its devices hold, one tensor at a time."""
        tensors, shapes = self._tensors(), flatten_dict(self._shapes)
        shardings, params = flatten_dict(weight_shardings(mesh, self._shapes)), {}
        sources = {path: architectures.sources_of(self.config.model_type, path, x.shape) for path, x in shapes.items()}
        self._require_same_names({source.name for each in sources.values() for source in each}, tensors.keys())
        # The largest first, while there is the most room for its passing copy.
        for path, leaf in sorted(shapes.items(), key=lambda item: -item[1].size):
            shape = leaf.shape[1:] if path[0] == LAYERS else leaf.shape
            kind = dtype if len(shape) > 1 else "float32"
            readers = [_reader(tensors[source.name], source, shape, kind) for source in sources[path]]
            read = _shared(_stacked(readers) if path[0] == LAYERS else readers[0], leaf.shape)
            params[path] = jax.make_array_from_callback(leaf.shape, shardings[path], read).block_until_ready()
        return {"params": unflatten_dict({path: params[path] for path in shapes})}

    def export(self, variables: Variables, folder: Path, writes: bool = True, dtype: str = "") -> None:
        """Fills an empty `folder` with a model that transformers loads. All hosts call this; the first `writes`.

        "lora" is merged into "params", or without those into the stored weights. `dtype` "" is the checkpoint's own.
        """
        stored, family = self._tensors() if self.folder else {}, self.config.model_type
        written = write_weights(variables, self._shapes, family, stored, folder if writes else None, dtype)

        def write_settings() -> None:
            if writes:
                export.write_config(self.config, self.architecture.tied_head, folder, written)
                export.write_generation_config(self.generation, self.stop_ids, folder)
                export.write_tokenizer(self.tokenizer, folder)

        on_first_host(write_settings)

    @functools.cached_property
    def _shapes(self) -> dict[str, Any]:
        return jax.eval_shape(Decoder(self.architecture).random_variables, jax.random.key(0))["params"]

    @property
    def _embedding(self) -> str:
        return architectures.source_of(self.config.model_type, ("embedding",)).name

    @functools.cached_property
    def _weight_files(self) -> list[Path]:
        """One whole file, or else the shards that an index names: transformers looks in that order."""
        folder = locate(self.name, [_WEIGHTS, _INDEX])
        if (folder / _WEIGHTS).exists():
            return [folder / _WEIGHTS]
        if not (folder / _INDEX).exists():
            raise UserError(f"'{self.name}' has no {_WEIGHTS}; weights must be whole safetensors files")
        shards = sorted(set(_read_json(folder / _INDEX).get("weight_map", {}).values()))
        folder = locate(self.name, [_INDEX, *shards])
        if missing := [shard for shard in shards if not (folder / shard).exists()]:
            raise UserError(f"'{self.name}' lacks {missing[0]}, which its index names")
        return [folder / file for file in (_INDEX, *shards)]

    def _tensors(self) -> dict[str, StoredTensor]:
        """The stored tensors, unread, by their full names."""
        prefix, tensors = "transformer." if self.config.model_type == "gpt2" else "model.", {}
        for path in self._weight_files:
            for tensor in tensors_in(path) if path.name != _INDEX else ():
                name = tensor.name
                tensors[name if name.startswith((prefix, "lm_head.")) else prefix + name] = tensor
        if self.config.tie_word_embeddings and _HEAD in tensors:  # A tied pair may be stored under either name.
            tensors.setdefault(self._embedding, tensors[_HEAD])
        return tensors

    def _require_same_names(self, wanted: set[str], stored: Collection[str]) -> None:
        """transformers would draw a missing weight at random and drop an unknown one. Neither is the stored model."""
        missing = sorted(wanted.difference(stored))
        unknown = sorted(name for name in stored if name not in wanted and not _DERIVED.search(name))
        for problem, names in (("lacks", missing), ("has unknown", unknown)):
            if not names:
                continue
            message = f"'{self.name}' {problem} weights: {', '.join(names[:3])} ({len(names)} in all)"
            if names == [_HEAD]:
                message += "; if the head is the embedding, set tie_word_embeddings to true in config.json"
            elif all(name.endswith(".bias") for name in names):
                message += "; they disagree with config.json about biases (attention_bias, mlp_bias)"
            raise UserError(message)


def _config_in(folder: Path, name: str) -> Any:
    from transformers import AutoConfig

    if (folder / "adapter_config.json").exists():
        raise UserError(f"'{name}' holds a PEFT adapter (adapter_config.json); merge it into a folder of its own")
    if not (folder / "config.json").exists():
        raise UserError(f"'{name}' has no config.json")
    stored = _read_json(folder / "config.json")
    if "format_version" in stored:
        raise UserError(f"'{name}' is a run with no exported model; finish it, or use the export command")
    architectures.require_family(stored.get("model_type"))
    try:
        return AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # Its checks raise errors with no base in common.
        raise UserError(f"transformers refuses the config.json of '{name}': {_line(error)}") from None


def _read_json(path: Path) -> dict[str, Any]:
    try:
        settings = json.loads(path.read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        raise UserError(f"cannot read {path}: {error}") from None
    if not isinstance(settings, dict):
        raise UserError(f"{path} must hold a JSON object")
    return settings


def _line(error: Exception) -> str:
    return " ".join(str(error).split())[:200]


def _reader(tensor: StoredTensor, source: architectures.Source, shape: tuple[int, ...], dtype: str) -> Reader:
    if tensor.kind not in DTYPES:
        raise UserError(f"the weight {source.name} is stored as {tensor.kind}; quantised models are not supported")
    stored = tensor.shape[::-1] if source.transposed else tensor.shape
    implied = shape if source.third is None else (3 * shape[0], *shape[1:])
    if stored != implied:
        raise UserError(f"the weight {source.name} has shape {stored}, but the config implies {implied}")
    offset = (source.third or 0) * shape[0]

    def read(rows: range, *others: range) -> np.ndarray:
        index = slice(offset + rows.start, offset + rows.stop), *(slice(x.start, x.stop) for x in others)
        return tensor.read(index[::-1], dtype).T if source.transposed else tensor.read(index, dtype)

    return read


def _stacked(readers: list[Reader]) -> Reader:
    return lambda layers, *within: np.stack([readers[layer](*within) for layer in layers])


def _shared(reader: Reader, shape: tuple[int, ...]) -> Callable[[Any], np.ndarray]:
    """From an index into an array to its values. Devices that hold the same slice share one reading."""
    read = functools.cache(reader)
    return lambda index: read(*(range(size)[part] for size, part in zip(shape, index, strict=True)))
