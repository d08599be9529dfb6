"""Tiny models and configs that many tests share."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np

from softrl_jax import cli
from softrl_jax.models.config import LayerConfig, ModelConfig
from softrl_jax.models.decoder import Decoder
from softrl_jax.models.lora import Adapter, Size
from softrl_jax.models.sizes import block_matrices
from softrl_jax.policy.budget import Budget, Memory
from softrl_jax.policy.language_model import LanguageModel
from softrl_jax.recipes import settings
from softrl_jax.runtime.accelerators import this_machine
from softrl_jax.runtime.mesh import make_mesh
from softrl_jax.runtime.weights import is_matrix

ROOT = Path(__file__).parents[1]
TINY_PUZZLES = {
    "dtype": "float32",
    "model.layers": 1,
    "model.width": 16,
    "model.heads": 2,
    "puzzles.encoding": "compact",  # An untrained model makes some valid moves in it.
    "puzzles.train": 60,
    "puzzles.validation": 16,
    "puzzles.test": 16,
    "sft.steps": 4,
    "sft.batch_size": 16,
    "sft.optimizer": "adamw",
    "sft.warmup_steps": 0,
    "grpo.steps": 6,
    "grpo.prompts": 16,
    "grpo.group_size": 4,
    "grpo.optimizer": "adamw",
    "grpo.beta": 0.04,
    "log_every": 2,
    "checkpoint_every": 2,
    "evaluate_every": 0,
}
TINY_INSTRUCT = {
    "dtype": "float32",
    "testbed.layers": 1,
    "testbed.width": 16,
    "testbed.heads": 2,
    "data.train": 64,
    "data.validation": 0,
    "data.held_out": 16,
    "gold.prompts": 16,
    "gold.held_out_prompts": 16,
    "sft.steps": 20,
    "sft.batch_size": 16,
    "sft.optimizer": "adamw",
    "sft.warmup_steps": 0,
    "warmup.steps": 2,
    "warmup.batch_size": 16,
    "warmup.optimizer": "adamw",
    "sverl.batch_size": 16,
    "grpo.steps": 4,
    "grpo.prompts": 4,
    "grpo.group_size": 4,
    "verifier.batch_size": 16,
    "checkpoint_every": 2,
    "evaluate_every": 0,
    "monitor.enabled": False,
}


def adapter_for(config, rank):
    """Of every matrix but a router, with a scale of 1."""
    by_layer = dict.fromkeys(range(len(config.layers)), Size(rank, rank))
    return Adapter(dict.fromkeys(block_matrices(config).keys() - {"router"}, by_layer), len(by_layer))


def config_of(name, tiny, changes=None):
    return settings.change(cli.load_config(f"{name}:small")[0], {**tiny, **(changes or {})})


def flags_of(name, tiny, workdir, changes=None):
    overrides = [f"--config.{key}={value}" for key, value in {**tiny, **(changes or {})}.items()]
    return [f"--config=configs/{name}.py:small", f"--workdir={workdir}", *overrides]


def start(experiment, *flags, devices=1, **environment):
    environment = {**os.environ, "JAX_NUM_CPU_DEVICES": str(devices), **environment}
    command = [sys.executable, "-m", f"experiments.{experiment}", *map(str, flags)]
    return subprocess.Popen(
        command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def finish(process):
    output = process.communicate(timeout=400)[0]
    assert process.returncode == 0, output[-3000:]
    return output


def wait_for(process, condition):
    while not condition():
        assert process.poll() is None, process.communicate()[0]
        time.sleep(0.002)


def rows_of(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def series(folder, phase, name):
    return [row[name] for row in rows_of(Path(folder) / "metrics.jsonl") if row["phase"] == phase and name in row]


def stored_weights(folder, phase="grpo"):
    """The newest checkpoint's weights as one vector, read without our own loader."""
    import orbax.checkpoint.experimental.v1 as ocp

    newest = max((Path(folder) / "checkpoints" / phase).glob("*[0-9]"), key=lambda path: int(path.name))
    shapes = ocp.checkpointables_metadata(newest).metadata["trainable"]
    like = jax.tree.map(lambda leaf: np.empty(leaf.shape, leaf.dtype), shapes)
    return flat(ocp.load_checkpointables(newest, {"trainable": like})["trainable"])


def flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def language_model_of(model, chat, token_budget=0):
    mesh = make_mesh()
    return LanguageModel(
        model,
        chat,
        mesh,
        Budget(model, mesh, Memory(this_machine(), token_budget=token_budget)),
    )


def tiny_decoder(vocab_size=11, dtype="float32", remat=False, seed=0, depth=2, **changes):
    """Grouped-query attention, with a window of 4 in every other layer. The weights are large, so that faults show."""
    layers = LayerConfig(4, (1.0, 0.1)), LayerConfig(None, (1.0, 0.1))
    model = Decoder(ModelConfig(vocab_size, 16, 24, 4, 2, 4, layers * (depth // 2), 512, **changes), dtype, remat)
    rng, shapes = np.random.default_rng(seed), jax.eval_shape(model.random_variables, jax.random.key(0))

    def drawn(path, leaf):
        return jax.numpy.asarray(rng.normal(0 if is_matrix(path, leaf) else 1, 0.3, leaf.shape), "float32")

    return model, jax.tree.map_with_path(drawn, shapes)


def byte_tokenizer(template=None, special=(), added=(), **options):
    """One token for each byte, so that ids decode to exactly their text, then `<eos>`, `special` and `added`."""
    import tokenizers
    import transformers

    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<eos>", *special])
    backend.add_tokens(list(added))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<eos>", chat_template=template, **options
    )
