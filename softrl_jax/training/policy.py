"""The model that a text job trains: which of its weights change, and which stay."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp

from softrl_jax.models import lora
from softrl_jax.models.config import ModelConfig
from softrl_jax.models.decoder import Collection, Variables
from softrl_jax.models.sizes import adapter_parameters, parameters
from softrl_jax.policy.budget import Memory
from softrl_jax.policy.language_model import LanguageModel
from softrl_jax.runtime.accelerators import Accelerator
from softrl_jax.runtime.mesh import Mesh, build_sharded
from softrl_jax.training.keys import step_key
from softrl_jax.training.settings import Compute


@dataclass
class Policy:
    lm: LanguageModel
    frozen: Variables  # Under LoRA, the base model and the adapter's scales; empty otherwise.
    trainable: Variables  # As GRPO starts. A verifier's warm-up that shares these weights replaces them.
    lora_rank: int = 0
    origin: Any = None  # What the base weights are, as part of a cache's key.

    @classmethod
    def of(
        cls,
        lm: LanguageModel,
        base: Variables,
        lora_rank: int,
        seed: int,
        origin: Any = None,
        adapter: lora.Adapter | None = None,
    ) -> "Policy":
        """From float32 weights, or under LoRA from ones that are narrow already.

        If `base` has an adapter, that is what is trained. A new one follows `adapter`, or else has a scale of 1 and
        every matrix.
        """
        if not lora_rank and "lora" not in base:
            return cls(lm, {}, base, 0, origin)
        key = step_key(seed, "lora")

        def with_new_adapter(params: Collection) -> Variables:
            if adapter is None:
                return {"lora": lora.new_adapter(params, lora_rank, key)}
            return {"lora": adapter.initial(params, key)} | adapter.scales()

        if "lora" not in base:
            base = base | build_sharded(lm.mesh, with_new_adapter, base["params"])
        frozen = {name: collection for name, collection in base.items() if name != "lora"}
        return cls(lm, lm.frozen(frozen), {"lora": base["lora"]}, lora_rank, origin)

    def variables(self, trainable: Variables | None = None) -> Variables:
        """All the weights, ready to sample with."""
        return self.lm.for_sampling(self.frozen | (self.trainable if trainable is None else trainable))


def training_memory(
    config: ModelConfig,
    compute: Compute,
    mesh: Mesh,
    accelerator: Accelerator,
    lora_rank: int,
    has_reference: bool,
    other_parameters: int,
    adapted: Sequence[str] = (),
) -> Memory:
    """What training this model holds on each device.

    `other_parameters` are those of local verifiers, and `adapted` names LoRA's matrices if they are not the default.
    """
    shards, narrow = mesh.shape["fsdp"] * mesh.shape["tensor"], jnp.dtype(compute.dtype).itemsize
    trained = adapter_parameters(config, lora_rank, adapted) if lora_rank else parameters(config)
    frozen = other_parameters + (parameters(config) if lora_rank else 0) + (trained if has_reference else 0)
    # Weights and Adam's two moments are kept. An update holds the sum of the gradients so far, and one pass's.
    return Memory(accelerator, (12 * trained + narrow * frozen) // shards, 8 * trained // shards, compute.token_budget)
