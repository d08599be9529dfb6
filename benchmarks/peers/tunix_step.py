"""Tunix's GRPO step. Usage: python -m benchmarks.peers.tunix_step WORKLOAD {bfloat16,float32}

Its model is a Qwen2 with as many weights: Tunix has no GPT-2, and its Llama has no choice of precision.
"""

import random
import sys
import time
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np
import optax
import tunix
from flax import nnx
from tunix.models.qwen2.model import ModelConfig, Qwen2

from benchmarks.workloads import BETA, STEPS, WORKLOADS, Workload, random_prompts, report

_LLAMA_SIZES = "num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"


def random_model(shape: dict[str, Any], dtype: str) -> Any:
    if shape["model_type"] == "gpt2":  # A gated MLP has three matrices to GPT-2's two.
        sizes = [shape["n_layer"], shape["n_embd"], round(shape["n_embd"] * 8 / 3), shape["n_head"], shape["n_head"]]
    else:
        sizes = [shape[name] for name in _LLAMA_SIZES]
    named = dict(zip(("num_layers", "embed_dim", "hidden_dim", "num_heads", "num_kv_heads"), sizes, strict=True))
    named |= {"vocab_size": shape["vocab_size"], "head_dim": sizes[1] // sizes[3], "dtype": getattr(jax.numpy, dtype)}
    model = Qwen2(ModelConfig(**named, rope_theta=10_000, norm_eps=1e-6, use_tied_embedding=True), rngs=nnx.Rngs(0))
    rng = np.random.default_rng(0)

    def redrawn(weight: jax.Array) -> jax.Array:  # Its own initial MLPs are zero, and would get no gradient.
        return weight if weight.ndim == 1 else jax.numpy.asarray(rng.normal(0, 0.02, weight.shape), "float32")

    nnx.update(model, jax.tree.map(redrawn, nnx.state(model, nnx.Param)))
    return model


def make_cluster(workload: Workload, dtype: str) -> Any:
    never = workload.model["vocab_size"]
    longest = workload.prompt_tokens[1]
    numbers = SimpleNamespace(
        encode=lambda text: list(map(int, text.split())),
        decode=lambda ids: " ".join(str(token) for token in ids),
        bos_id=lambda: None,
        eos_id=lambda: never,
        pad_id=lambda: -1,
    )
    mesh = jax.sharding.Mesh(np.reshape(jax.devices()[:1], (1, 1)), ("fsdp", "tp"))
    config = tunix.ClusterConfig(
        role_to_mesh=dict.fromkeys((tunix.Role.ACTOR, tunix.Role.REFERENCE, tunix.Role.ROLLOUT), mesh),
        rollout_engine="vanilla",
        training_config=tunix.RLTrainingConfig(
            actor_optimizer=optax.adamw(1e-6), max_steps=STEPS, eval_every_n_steps=2**30
        ),
        rollout_config=tunix.RolloutConfig(
            max_prompt_length=longest,
            max_tokens_to_generate=workload.new_tokens,
            kv_cache_size=longest + workload.new_tokens,
            eos_tokens=list(range(workload.stop_ids)) or None,
            temperature=1.0,
            top_p=1.0,
            top_k=None,
        ),
    )
    model = random_model(workload.model, dtype)
    return tunix.RLCluster(actor=model, reference=nnx.clone(model), tokenizer=numbers, cluster_config=config)


def main(workload: Workload, dtype: str) -> None:
    cluster = make_cluster(workload, dtype)
    ends = []

    def note_time() -> None:
        jax.block_until_ready(nnx.state(cluster.actor_trainer.model))
        ends.append(time.perf_counter())

    def batches() -> Iterator[dict[str, np.ndarray]]:
        texts = np.array([" ".join(map(str, prompt)) for prompt in random_prompts(workload)])
        for batch in texts.reshape(-1, workload.prompts):
            yield {"prompts": batch}
            note_time()  # It asks for a batch when it has finished the one before.

    def reward(prompts: list[str], completions: list[str], **columns: Any) -> list[float]:
        return [random.random() for _ in completions]

    settings = tunix.GRPOConfig(
        num_generations=workload.group_size, num_iterations=1, beta=BETA, kl_loss_mode="low_var_kl"
    )
    tunix.GRPOLearner(cluster, settings, reward_fns=reward).train(batches())
    note_time()
    report(ends[:STEPS], (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use"))


if __name__ == "__main__":
    main(WORKLOADS[sys.argv[1]], sys.argv[2])
