"""A whole run in gs://, against an emulator."""

import json
import os
import subprocess
import sys

import pytest

from tests.bucket_support import emulated_bucket
from tests.support import ROOT

PROGRAM = """
import json, sys
import softrl_jax
from softrl_jax.errors import UserError
from softrl_jax.recipes import export
from softrl_jax.runtime import buckets, locks
from softrl_jax.training.run_folder import checkpoints_of

base, local = sys.argv[1:]
found, url = {}, "gs://bucket/run"
folder, locks._RENEWAL_SECONDS = buckets.absolute(url), 0.2

def length(completions):
    return [len(text) for text in completions]

def train(model, workdir, steps):
    options = {"prompts": 2, "group_size": 2, "max_new_tokens": 3, "checkpoint_every": 1, "learning_rate": 0.01}
    return softrl_jax.train(model, ["a", "b a"], length, workdir, steps=steps, **options)

def refusal(model, workdir):
    try:
        train(model, workdir, 1)
    except UserError as error:
        return str(error)

def weights(model):
    from softrl_jax.models.huggingface import Pretrained
    from softrl_jax.runtime.digests import digest
    return digest(*(path.read_bytes() for path in Pretrained.open(model).files() if path.suffix == ".safetensors"))

with locks.held(folder / ".lock"):
    found["busy"] = refusal(base, url)
found["first"] = weights(train(base, url, 2).model)

# What a kill leaves: the lock, and a deletion cut short.
locks._EXPIRY_SECONDS = 0.2
(folder / ".lock.lease-0").write_text("0")
(folder / "checkpoints/grpo/1/commit_success.txt").unlink()
(folder / "checkpoints/grpo/1.being-deleted/commit_success.txt").write_text("")
model = train(base, url + "/", 4).model

found["resumed"], found["straight"] = weights(model), weights(train(base, local + "/straight", 4).model)
found["steps"] = [json.loads(line)["step"] for line in (folder / "metrics.jsonl").read_text().splitlines()]
found["checkpoints"] = sorted(path.name for path in (folder / "checkpoints/grpo").iterdir())
found["files"] = sorted(path.name for path in folder.iterdir())
found["replies"] = [softrl_jax.generate(x, ["a"], max_new_tokens=3) for x in (model, url, local + "/straight")]
found["prompts"] = softrl_jax.evaluate(model, ["a"], length, max_new_tokens=3)["prompts"]
found["onward"], found["onto itself"] = weights(train(model, local + "/onward", 1).model), refusal(model, url)
found["exported"] = export.run(url, "bfloat16"), json.loads((folder / "model/config.json").read_text())["dtype"]
print(json.dumps(found))
"""


@pytest.mark.slow
def test_a_run_in_a_bucket_is_locked_resumed_loaded_and_exported(tiny_model, tmp_path, monkeypatch):
    with emulated_bucket(monkeypatch) as environment:
        command = [sys.executable, "-c", PROGRAM, tiny_model, str(tmp_path)]
        done = subprocess.run(command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-5000:]
    found = json.loads(done.stdout.splitlines()[-1])
    assert "another run is using" in found["busy"] and "is an input" in found["onto itself"]
    assert found["first"] != found["resumed"] == found["straight"] != found["onward"]
    assert found["steps"] == [1, 2, 3, 4] and found["checkpoints"] == ["3", "4"]
    assert {"model", "results.json", "report.html"} <= set(found["files"]) and not found["files"][0].startswith(".")
    assert found["replies"][0] == found["replies"][1] == found["replies"][2] and found["prompts"] == 1
    assert found["exported"] == [4, "bfloat16"]
