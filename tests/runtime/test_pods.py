"""Finding the other hosts, and Python calls on two processes."""

import json
import os
import socket
import subprocess
import sys
from types import SimpleNamespace

import jax
import pytest

from softrl_jax.runtime import cluster
from tests.support import ROOT, finish, series

EIGHT = "0,1,2,3,4,5,6,7"


@pytest.mark.parametrize(
    ("tasks", "local_id", "visible", "more", "expected"),
    [
        ("1(x2)", 0, EIGHT, {}, []),
        ("1(x2)", 0, "", {}, []),
        ("8(x2)", 5, EIGHT, {}, [5]),
        ("8(x2)", 5, "", {}, None),
        ("2(x2)", 1, EIGHT, {}, [4, 5, 6, 7]),
        ("8(x2)", 5, "5", {}, []),
        ("2", 1, "4,5,6,7", {"SLURM_GPUS_PER_TASK": "h100:4"}, []),
        ("8", 5, EIGHT, {"SLURM_GPUS_PER_TASK": "1"}, [5]),
        ("8(x2),1", 0, EIGHT, {"SLURM_NODEID": "2"}, []),
        ("1(x2)", 0, EIGHT, {"JAX_LOCAL_DEVICE_IDS": "3"}, None),
    ],
)
def test_a_nodes_gpus_are_divided_among_its_tasks(tasks, local_id, visible, more, expected):
    environment = {"SLURM_STEP_TASKS_PER_NODE": tasks, "SLURM_LOCALID": str(local_id), "CUDA_VISIBLE_DEVICES": visible}
    assert cluster.slurm_gpus(environment | more) == expected


@pytest.fixture
def joins(monkeypatch):
    """Whether a fresh process would join others, given its environment and the hosts that its TPU has."""

    def ask(environment, tpu_hosts=0, uses_jax=False):
        calls = []
        pod = SimpleNamespace(is_env_present=lambda: tpu_hosts > 0, get_process_count=lambda: tpu_hosts)
        monkeypatch.setattr(os, "environ", environment)
        monkeypatch.setattr(cluster, "clusters", SimpleNamespace(GceTpuCluster=pod))
        monkeypatch.setattr(cluster, "xla_bridge", SimpleNamespace(backends_are_initialized=lambda: uses_jax))
        monkeypatch.setattr(cluster, "_all_make", lambda call: True)
        config = SimpleNamespace(values=jax.config.values | {"jax_platforms": environment.get("JAX_PLATFORMS")})
        joining = SimpleNamespace(is_initialized=lambda: False, initialize=lambda **options: calls.append(options))
        monkeypatch.setattr(cluster, "jax", SimpleNamespace(config=config, distributed=joining))
        with cluster.joined("a call"):
            return bool(calls)

    return ask


def test_hosts_join_under_srun_and_on_a_pod(joins):
    assert joins({"SLURM_STEP_NUM_TASKS": "2"})
    assert joins({"TPU_WORKER_HOSTNAMES": "a,b"})
    assert joins({}, tpu_hosts=4)
    assert joins({"SOFTRL_DISTRIBUTED": "1"})


def test_a_process_that_works_alone_is_left_so(joins):
    assert not joins({})
    assert not joins({"SLURM_NTASKS": "8"})  # A batch script's own process.
    assert not joins({}, tpu_hosts=1)
    assert not joins({"TPU_PROCESS_BOUNDS": "1,1,1"}, tpu_hosts=4)
    assert not joins({"JAX_PLATFORMS": "cpu"}, tpu_hosts=4)
    assert not joins({"SLURM_STEP_NUM_TASKS": "2"}, uses_jax=True)
    for name, value in {"SOFTRL_DISTRIBUTED": "0", "TORCHELASTIC_RUN_ID": "x", "SLURM_PTY_PORT": "1"}.items():
        assert not joins({"SLURM_STEP_NUM_TASKS": "2", name: value})


def as_two_tasks(program, *arguments, own_caches=None, **environment):
    """Runs a program as `srun --ntasks=2` would, on loopback. Gives the JSON that each task prints after "found"."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    environment = {**os.environ, **environment, "SLURM_JOB_ID": "1", "SLURM_STEP_NODELIST": "127.0.0.1"}
    environment |= {"SLURM_NTASKS": "2", "SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_TASKS_PER_NODE": "2"}
    environment |= {"JAX_COORDINATOR_PORT": str(port), "JAX_COORDINATOR_BIND_ADDRESS": f"127.0.0.1:{port}"}
    tasks = []
    for index in "01":
        own = {"SLURM_PROCID": index, "SLURM_LOCALID": index}
        own |= {"SOFTRL_CACHE": str(own_caches / index)} if own_caches else {}
        command = [sys.executable, "-c", program, *map(str, arguments)]
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        tasks.append(subprocess.Popen(command, cwd=ROOT, env=environment | own, **streams))
    try:
        return [json.loads(finish(task).rpartition("found ")[2].splitlines()[0]) for task in tasks]
    finally:
        for task in tasks:
            task.kill()


TRAINING = """
import json, pathlib, sys, time
import jax, softrl_jax
from softrl_jax.runtime import hosts
from softrl_jax.training.run_folder import Run

model, workdir = sys.argv[1:]
found, claim, hosts._MEETING_SECONDS = {}, Run._claim, 0.05

def length(completions):
    found["caches"] = jax.config.values["jax_enable_compilation_cache"]
    return [len(text) for text in completions]

def train():
    return softrl_jax.train(model, ["a", "b a"], length, workdir, steps=1, prompts=2, group_size=2, max_new_tokens=3)

def slow_and_full(run, names):
    if "model/config.json" in names:
        time.sleep(0.3)
        if "error" not in found:
            raise OSError("the disk is full")
    claim(run, names)

Run._claim = slow_and_full
try:
    train()
except OSError as error:
    found["error"] = str(error)
result = train()
found |= {"hosts": jax.process_count(), "exported": pathlib.Path(result.model, "config.json").exists()}
found |= {"results": result.results, "replies": softrl_jax.generate(result.model, ["a"], max_new_tokens=3)}
try:
    softrl_jax.generate(result.model, [f"a {jax.process_index()}"])
except softrl_jax.errors.UserError as error:
    found["refusal"] = str(error)
print("found", json.dumps(found), flush=True)
"""


@pytest.mark.slow
def test_train_joins_two_tasks_which_share_the_first_ones_errors_and_wait_for_its_export(tiny_model, tmp_path):
    first, second = as_two_tasks(TRAINING, tiny_model, tmp_path / "run", own_caches=tmp_path)
    assert "the disk is full" in first.pop("error") and "the disk is full" in second.pop("error")
    assert first == second and first["hosts"] == 2 and first["exported"] and "the same call" in first["refusal"]
    assert first["caches"] is False and series(tmp_path / "run", "grpo", "step") == [1]


def test_tasks_that_make_different_calls_each_work_alone():
    program = """
import json, os, jax
from softrl_jax.runtime import cluster

with cluster.joined(os.environ["SLURM_PROCID"]), cluster.joined("a later call"):
    print("found", json.dumps([jax.process_count(), jax.process_index(), int(jax.numpy.arange(3).sum())]))
"""
    assert as_two_tasks(program) == [[1, 0, 3], [1, 0, 3]]


def test_hosts_that_the_program_has_joined_are_used_with_their_shared_cache():
    program = """
import json, jax
from softrl_jax.runtime import cluster, process

jax.distributed.initialize()
with process.settings(), cluster.joined("a call"):
    print("found", json.dumps([jax.process_count(), jax.config.values["jax_enable_compilation_cache"]]), flush=True)
"""
    assert as_two_tasks(program) == [[2, True], [2, True]]
