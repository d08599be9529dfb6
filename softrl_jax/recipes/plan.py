"""From a config and a kind of device to a plan. It needs a model's config.json, and no weights or accelerators."""

import dataclasses
import math

import jax
import numpy as np
from jax.sharding import AbstractMesh, AxisType
from ml_collections import ConfigDict

from softrl_jax.jobs import testbed
from softrl_jax.jobs.base_model import adapter_to_train
from softrl_jax.jobs.planning import Plan, Workload
from softrl_jax.models.adapter_targets import Modules
from softrl_jax.models.huggingface import is_adapter, read_config
from softrl_jax.models.lora import Adapter
from softrl_jax.models.sizes import parameters
from softrl_jax.models.stored_adapter import StoredAdapter
from softrl_jax.recipes import instruct, puzzles, sections, settings, text
from softrl_jax.runtime.accelerators import Accelerator
from softrl_jax.runtime.mesh import AXES, Mesh, batch_shards, mesh_shape
from softrl_jax.sverl.warmup import verifier_architecture
from softrl_jax.verifiers.judges import PolicyJudge


def plan(config: ConfigDict, devices: int | list[jax.Device], accelerator: Accelerator, prompt_tokens: int) -> Plan:
    """With `devices` as a number, the plan can be estimated and lowered, but not compiled."""
    settings.check(config)
    mesh = _mesh(devices, **config.mesh)
    compute = sections.compute(config)
    grpo = sections.grpo(config.grpo)
    if config.recipe == "puzzles":
        spelling = puzzles.make_task(config.puzzles).spelling
        new_tokens = spelling.shape[0] * spelling.shape[2]
        # A puzzle step is one program, which `micro_batches` alone divides.
        trunks = math.ceil(grpo.prompts / batch_shards(mesh))
        compute = dataclasses.replace(compute, token_budget=2 * trunks * (prompt_tokens + grpo.group_size * new_tokens))
        return Plan(Workload(puzzles.architecture(config), compute, grpo, prompt_tokens, new_tokens), mesh, accelerator)

    modules = _modules(config, config.model.name)
    adapter = _adapter(config, modules)
    workload = Workload(modules.architecture, compute, grpo, prompt_tokens, config.grpo.max_new_tokens, adapter)
    section = config.verifier
    if section.kind == "local":
        whole = _modules(config, section.model or config.model.name).architecture
        verifier = verifier_architecture(whole, text.verifier_depth(config.warmup))
        workload = dataclasses.replace(workload, verifier_parameters=parameters(verifier))
    if section.kind == "self" and isinstance(judge := instruct.judge(section), PolicyJudge):
        learns = config.sverl.verifier_weight or config.sverl.partition_weight
        workload = dataclasses.replace(
            workload, self_verifier=judge, verifier_batch=config.sverl.batch_size if learns else 0
        )
    return Plan(workload, mesh, accelerator)


def _mesh(devices: int | list[jax.Device], fsdp: int, tensor: int) -> Mesh:
    kinds = (AxisType.Auto,) * len(AXES)
    if isinstance(devices, int):
        return AbstractMesh(mesh_shape(devices, fsdp, tensor), AXES, kinds)
    return jax.sharding.Mesh(np.reshape(np.array(devices), mesh_shape(len(devices), fsdp, tensor)), AXES, kinds)


def _modules(config: ConfigDict, name: str) -> Modules:
    if name == testbed.NAME:
        return testbed.untrained(config.testbed.layers, config.testbed.width, config.testbed.heads).modules
    return Modules.of(read_config(name))


def _adapter(config: ConfigDict, modules: Modules) -> Adapter | None:
    name = config.model.name
    stored = config.model.adapter
    if name != testbed.NAME and is_adapter(name):
        stored = name
    return adapter_to_train(text.model(config), modules, StoredAdapter.open(stored, modules) if stored else None)
