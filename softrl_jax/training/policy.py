"""The model that a text job trains: which of its weights change, and which stay."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp

from softrl_jax.models import lora
from softrl_jax.models.config import ModelConfig
from softrl_jax.models.decoder import Collection, Variables
from softrl_jax.models.sizes import adapter_parameters, parameters
from softrl_jax.policy.budget import Memory
from softrl_jax.policy.language_model import LanguageModel
from softrl_jax.runtime.accelerators import Accelerator
from softrl_jax.runtime.mesh import Mesh, build_sharded
from softrl_jax.runtime.weights import is_stacked
from softrl_jax.training.keys import step_key
from softrl_jax.training.settings import Compute


@dataclass
class Policy:
    lm: LanguageModel
    frozen: Variables  # Under LoRA, the base model and the adapter's scales; empty otherwise.
    trainable: Variables  # As GRPO starts. A verifier's warm-up that shares these weights replaces them.
    adapter: lora.Adapter | None = None
    origin: Any = None  # What the base weights are, as part of a cache's key.

    @classmethod
    def of(
        cls, lm: LanguageModel, base: Variables, adapter: lora.Adapter | None, seed: int, origin: Any = None
    ) -> Policy:
        """From float32 weights, or under LoRA from ones that are narrow already, and may hold the adapter's."""
        if adapter is None:
            return cls(lm, {}, base, None, origin)

        def with_new_adapter(params: Collection) -> Variables:
            return {"lora": adapter.initial(params, step_key(seed, "lora"))} | adapter.scales()

        if "lora" not in base:
            base = base | build_sharded(lm.mesh, with_new_adapter, base["params"])
        frozen = {name: collection for name, collection in base.items() if name != "lora"}
        return cls(lm, lm.frozen(frozen), {"lora": base["lora"]}, adapter, origin)

    @property
    def lora_rank(self) -> int:
        return self.adapter.rank if self.adapter else 0

    def variables(self, trainable: Variables | None = None) -> Variables:
        """All the weights, ready to sample with."""
        return self.lm.for_sampling(self.frozen | (self.trainable if trainable is None else trainable))

    def first_layers(self, count: int) -> Policy:
        """Without its later layers. The arrays outside the layers, such as the embedding, are shared and not copied."""
        model = self.lm.model.clone(config=self.lm.model.config.first_layers(count))
        lm = replace(self.lm, model=model, budget=replace(self.lm.budget, model=model))

        def kept(path: jax.tree_util.KeyPath, leaf: jax.Array) -> jax.Array:
            return leaf[:count] if is_stacked(path) else leaf

        frozen, trainable = jax.tree.map_with_path(kept, (self.frozen, self.trainable))
        return replace(self, lm=lm, frozen=frozen, trainable=trainable, origin=(self.origin, count))


def training_memory(
    config: ModelConfig,
    compute: Compute,
    mesh: Mesh,
    accelerator: Accelerator,
    adapter: lora.Adapter | None,
    has_reference: bool,
    other_parameters: int,
) -> Memory:
    """What training this model holds on each device. `other_parameters` are those of local verifiers."""
    shards = mesh.shape["fsdp"] * mesh.shape["tensor"]
    narrow = jnp.dtype(compute.dtype).itemsize
    trained = adapter_parameters(config, adapter.rank, adapter.sizes) if adapter else parameters(config)
    frozen = other_parameters + (parameters(config) if adapter else 0) + (trained if has_reference else 0)
    # Weights and Adam's two moments are kept. An update holds the sum of the gradients so far, and one pass's.
    return Memory(accelerator, (12 * trained + narrow * frozen) // shards, 8 * trained // shards, compute.token_budget)
