"""Plans: the full-size steps on TPU pods, the estimate, and reading the compiler's output."""

import json
import math
import os
import subprocess
import sys
from collections import Counter

import jax
import pytest
import transformers

from benchmarks.workloads import COMMAND_R7B
from softrl_jax import cli
from softrl_jax.jobs.planning import Plan, Program
from softrl_jax.recipes.plan import plan
from softrl_jax.runtime import accelerators, compiling
from tests.support import ROOT


def config_for(folder, name="soft_sverl", layers=32, **overrides):
    transformers.Cohere2Config(**COMMAND_R7B | {"num_hidden_layers": layers}).save_pretrained(folder)
    return cli.load_config(name, {"model.name": str(folder), **overrides})[0]


@pytest.mark.parametrize(
    ("chip", "devices", "overrides"),
    [
        ("v5e", 64, {"mesh.fsdp": "16", "mesh.tensor": "4"}),
        ("v6e", 64, {"verifier.mode": "direct"}),
        ("v6e", 32, {"mesh.fsdp": "16", "verifier.kind": "remote"}),  # Two slices, data-parallel across them.
    ],
    ids=["v5e-64", "v6e-64", "two slices of v6e-16"],
)
def test_the_full_size_steps_lower_for_pods_with_splash(tmp_path, chip, devices, overrides):
    accelerator = accelerators.NAMED[chip]
    parts = plan(config_for(tmp_path, **overrides), devices, accelerator, 2048).estimate()
    assert parts["kept"] + max(parts["update"], parts["sampling"]) < accelerator.memory
    # Eight layers are enough for a loop over them, with each kind of layer that the model has.
    for stage, _, _, traced in plan(config_for(tmp_path, layers=8, **overrides), devices, accelerator, 2048).lowered():
        text = traced.lower(lowering_platforms=("tpu",)).as_text()
        assert f"num_partitions = {devices}" in text and ("splash" in text) == (stage == "update")
        if stage == "update":
            weights = [leaf for leaf in jax.tree.leaves(traced.args_info[0][1]) if math.prod(leaf.shape) > 10**6]
            assert sum(math.prod(leaf.shape) for leaf in weights) > 1.9e9


def test_a_plan_counts_only_the_adapted_matrices(tmp_path):
    def trained_bytes(**overrides):
        config = config_for(tmp_path, "soft_rlvr", layers=2, **{"model.lora_rank": "8", **overrides})
        return plan(config, 1, accelerators.NAMED["h100"], 16).budget.memory.gradients

    assert trained_bytes(**{"model.lora_targets": "q_proj"}) == 8 * 2 * 8 * (4096 + 4096) < trained_bytes()


def test_the_estimate_needs_no_weights_and_ends_in_json(command, tmp_path, capsys):
    found = plan(config_for(tmp_path, "soft_rlvr"), 8, accelerators.NAMED["h100"], 512)
    assert found.estimate()["kept"] == pytest.approx(8.03e9 * 12 / 8, rel=0.01) and found.budget.sampling_tensor == 1
    assert plan(config_for(tmp_path), 64, accelerators.NAMED["v5e"], 512).budget.sampling_tensor == 4
    flags = "plan", "--config=soft_rlvr", f"--config.model.name={tmp_path}"
    assert command(*flags, "--devices=1", "--device_gb=80") is None and "does not fit" in capsys.readouterr().out
    assert command(*flags, "--devices=8", "--accelerator=h100", "--estimate") is None
    figures = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert 12 < figures["update_gb"] < 64 and 28 < figures["sampling_gb"] < 64 and figures["gathered_gb_per_token"] == 0
    assert "one of h100" in command(*flags, "--devices=8")
    assert command("plan", "--config=sweep_mix", "--devices=1", "--accelerator=cpu") is None


def test_blockwise_attention_stands_in_where_the_compiler_refuses_cudnn(command, tmp_path, capsys, monkeypatch):
    def compiled(found):
        if found.lm.model.attention != "blockwise":
            raise jax.errors.JaxRuntimeError(refusal)
        yield Program("update", "GRPO", 3 * 10**9, compiling.Usage(0, 0, Counter(), Counter()))

    monkeypatch.setattr(compiling, "absent_devices", lambda name, count: jax.devices()[:count])
    monkeypatch.setattr(Plan, "compiled", compiled)
    config_for(tmp_path, layers=1)
    flags = "plan", "--config=soft_rlvr", f"--config.model.name={tmp_path}", "--devices=1", "--accelerator=h100"
    refusal = "cuDNN has no engine for this graph"
    assert command(*flags) is None
    printed = capsys.readouterr().out
    assert "blockwise form stands in" in printed and json.loads(printed.splitlines()[-1])["update_gb"] == 3
    refusal = "another fault"
    with pytest.raises(jax.errors.JaxRuntimeError, match=refusal):
        command(*flags)


def test_a_plan_counts_only_the_layers_that_a_verifier_keeps():
    def counted(changes):
        config = cli.load_config("soft_rlvr:small", changes)[0]
        return plan(config, 1, accelerators.this_machine(), 16).workload.verifier_parameters

    whole = counted({"testbed.layers": "3"})
    assert counted({"testbed.layers": "3", "warmup.depth": "1"}) == counted({"testbed.layers": "1"}) < whole
    assert counted({"testbed.layers": "3", "warmup.depth": "1", "warmup.steps": "0"}) == whole


SHARDED = """
import jax
from softrl_jax import cli
from softrl_jax.policy import scoring
from softrl_jax.recipes.plan import plan
from softrl_jax.runtime.accelerators import this_machine

scoring._LEAST_LOGITS = 1
changes = {"mesh.fsdp": "2", "mesh.tensor": "2", "testbed.layers": "1", "dtype": "float32"}
found = plan(cli.load_config("soft_rlvr:small", changes)[0], jax.devices(), this_machine(), 16)
head = 4 * 25 * 64
for _, name, _, usage in found.compiled():
    assert usage.in_loops["all-gather"] < head / 2, (name, usage)
    print(name, usage.once["all-gather"] > head, sum(usage.in_loops.values()) > 0)
"""


def test_no_weight_is_gathered_in_the_decode_loop_or_the_loop_over_logits():
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "4"}
    lines = subprocess.check_output([sys.executable, "-c", SHARDED], cwd=ROOT, env=environment, text=True).splitlines()
    # The update gathers weights outside its loops. Decoding sums over `tensor` inside its own, and gathers none.
    assert lines[0].startswith("GRPO True") and lines[-1] == "responses, decoding False True"


def test_collectives_are_counted_inside_and_outside_loops():
    hlo = """
%inner (p: f32[2]) -> f32[8] {
  ROOT %g = bf16[8,4]{1,0} all-gather(%p), dimensions={0}
}
%body (p: f32[2]) -> f32[2] {
  %call = f32[8] fusion(%p), calls=%inner
  %s = (f32[2], f32[16]) all-gather-start(%p)
  %d = f32[16]{0} all-gather-done(%s)
}
ENTRY %main (p: f32[2]) -> f32[2] {
  %r = (f32[], pred[3]) all-reduce(%p), to_apply=%add
  ROOT %w = f32[2] while(%p), condition=%test, body=%body
}
"""
    assert compiling.collectives_in(hlo) == ({"all-reduce": 7}, {"all-gather": 128})
