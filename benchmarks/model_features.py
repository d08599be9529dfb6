"""The features that need a language model. It has SmolLM2-135M's shape, and random weights."""

import functools
import json
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import jax
import numpy as np
import tokenizers
import transformers

from benchmarks.measuring import Figure, seconds, seconds_in_turn
from benchmarks.workloads import WORKLOADS
from softrl_jax.data.examples import Item
from softrl_jax.data.prompts import read_prompts
from softrl_jax.models.decoder import Decoder
from softrl_jax.models.huggingface import Pretrained
from softrl_jax.policy.generation import Generation, respond
from softrl_jax.policy.loading import load_for_inference
from softrl_jax.runtime.mesh import build_sharded, make_mesh
from softrl_jax.training.checkpoints import Checkpoints
from softrl_jax.training.learner import first_state
from softrl_jax.training.optimizer import Optimizer
from softrl_jax.verifiers.interface import Case
from softrl_jax.verifiers.judges import local, remote
from softrl_jax.verifiers.local_verifier import LocalVerifier
from softrl_jax.verifiers.remote_verifier import RemoteVerifier

_WEIGHTS = 134.5e6
_BODY_WEIGHTS = 106.2e6
_LATENCY = 0.05
_CONCURRENCY = 16


def random_model(folder: Path, layers: int = 30, **changes: Any) -> str:
    shape = WORKLOADS["smol"].model | {"num_hidden_layers": layers, **changes}
    config = transformers.AutoConfig.for_model(**shape, eos_token_id=None)
    words = ["Yes", "No", *map(str, range(2, config.vocab_size))]
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: index for index, word in enumerate(words)}, "2"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    model = Pretrained("", config, transformers.PreTrainedTokenizerFast(tokenizer_object=backend), {})
    model.export(
        build_sharded(make_mesh(), Decoder(model.architecture).random_variables, jax.random.key(0)), folder / "model"
    )
    return str(folder / "model")


def random_text(tokens: int, seed: int) -> str:
    return " ".join(map(str, np.random.default_rng(seed).integers(3, 40_000, tokens)))


def length_reward(completions: list[str]) -> list[int]:
    return list(map(len, completions))


def grpo_step(folder: Path) -> Iterator[Figure]:
    """`benchmarks.compare` has the peers. The least work is five passes over the distinct tokens."""
    for name, weights, tokens in (("zebra", 3.15e6, 16 * (100 + 8 * 27)), ("smol", _WEIGHTS, 2 * (96 + 8 * 64))):
        output = subprocess.check_output([sys.executable, "-m", "benchmarks.step", name], cwd=Path(__file__).parents[1])
        yield Figure(name, json.loads(output.splitlines()[-1])["seconds_per_step"], operations=10 * weights * tokens)


def generating(folder: Path) -> Iterator[Figure]:
    import torch

    name = random_model(folder)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    lm, variables = load_for_inference(name)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="bfloat16").to(device)
    for count, new_tokens in ((8, 48), (64, 48), (32, 256)):
        examples = read_prompts([random_text(64, seed) for seed in range(count)])
        ids = torch.tensor(lm.chat.encode([example.prompt for example in examples]), device=device)
        options = {"attention_mask": torch.ones_like(ids), "do_sample": False, "pad_token_id": 0}
        ours, peer = seconds_in_turn(
            functools.partial(respond, lm, variables, examples, Generation(new_tokens)),
            functools.partial(theirs.generate, ids, max_new_tokens=new_tokens, **options),
        )
        work = 2 * count * (64 * _BODY_WEIGHTS + new_tokens * _WEIGHTS)
        size = f"{count} prompts of 64 tokens, {new_tokens} new"
        yield Figure(size, ours, peer, "transformers", work, new_tokens * 2 * _WEIGHTS)


def local_verification(folder: Path) -> Iterator[Figure]:
    """J = 5, a prompt of 32 tokens, a response of 256, and items of 10. The peer gives each item a pass of its own."""
    name = random_model(folder)
    verifier = LocalVerifier(local(name, votes=5), *load_for_inference(name))
    for count in (8, 80):
        items = tuple(Item(random_text(10, seed)) for seed in range(count))
        cases = [Case(random_text(32, 100 + seed), random_text(256, 200 + seed), items) for seed in range(2)]
        shared = seconds(functools.partial(verifier, cases, 0))
        figure = Figure(f"2 responses, K = {count}", shared, operations=4 * _BODY_WEIGHTS * (315 + 13 * count))
        if count == 8:
            separate = [Case(case.prompt, case.response, (item,)) for case in cases for item in items]
            gap = np.abs(verifier(separate, 0).probability.ravel() - verifier(cases, 0).probability.ravel()).max()
            peer = seconds(functools.partial(verifier, separate, 0), 0, 2)
            figure = figure._replace(peer_seconds=peer, peer=f"a pass an item, P(Yes) within {gap:.4f}")
        yield figure


def uneven_rubrics(folder: Path) -> Iterator[Figure]:
    """16 responses, each with its own rubric. The medians are 256 tokens, and 10 criteria of 40. It has 5 layers."""
    name = random_model(folder, 5)
    verifier = LocalVerifier(local(name), *load_for_inference(name))
    rng = np.random.default_rng(0)

    def text(median: int) -> str:
        return random_text(round(rng.lognormal(np.log(median), 0.6)), int(rng.integers(2**31)))

    counts = rng.lognormal(np.log(10), 0.5, 16).round().astype(int)
    cases = [Case(text(32), text(256), tuple(Item(text(40)) for _ in range(count))) for count in counts]
    yield Figure(f"16 responses, {counts.sum()} criteria", seconds(functools.partial(verifier, cases, 0), 1, 1))


class _Yes(BaseHTTPRequestHandler):
    server: YesJudge
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["Content-Length"]))
        self.server.think()
        body = json.dumps({"choices": [{"message": {"content": "Yes"}, "finish_reason": "stop"}]}).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments: Any) -> None:
        pass


class YesJudge(ThreadingHTTPServer):
    """A server on loopback that calls `think`, and then says Yes."""

    request_queue_size = 128

    def __init__(self, think: Callable[[], None]) -> None:
        super().__init__(("127.0.0.1", 0), _Yes)
        self.think = think
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def server_close(self) -> None:
        self.shutdown()
        super().server_close()


def remote_verification(folder: Path) -> Iterator[Figure]:
    """Against a loopback server that takes 50 ms a request. The peer is that latency alone, 16 at a time."""
    with YesJudge(functools.partial(time.sleep, _LATENCY)) as mock:
        judge = remote(mock.url, "judge", mode="direct", concurrency=_CONCURRENCY)
        verifier = RemoteVerifier(judge, folder)
        for count in (25, 250):
            cases = [Case(str(count), random_text(256, seed), tuple(map(Item, "abcdefgh"))) for seed in range(count)]
            elapsed = seconds(functools.partial(verifier, cases, 0), 0, 1)
            yield Figure(f"{8 * count} requests", elapsed, 8 * count * _LATENCY / _CONCURRENCY, "latency alone")
        verifier.close()


def loading_and_checkpoints(folder: Path) -> Iterator[Figure]:
    for layers in (3, 30):
        name = random_model(folder, layers)
        mesh = make_mesh()
        peer = seconds(functools.partial(transformers.AutoModelForCausalLM.from_pretrained, name, dtype="bfloat16"))
        yield Figure(
            f"load {layers} layers", seconds(functools.partial(load_for_inference, name)), peer, "transformers"
        )
        state = first_state(mesh, Optimizer(0.0), Pretrained.open(name).load(mesh))
        state = state._replace(optimizer=jax.tree.map(_noise, state.optimizer))
        store = Checkpoints(folder / str(layers))
        size = f"{sum(leaf.nbytes for leaf in jax.tree.leaves(state)) / 1e9:.1f} GB"
        yield Figure(f"save {size}", seconds(functools.partial(store.save, 1, state, {}), 1, 1))
        yield Figure(f"restore {size}", seconds(functools.partial(store.restore, state), 0, 1))


def _noise(leaf: jax.Array) -> jax.Array:
    """Zeros would compress to nothing."""
    return jax.device_put(np.random.default_rng(0).random(leaf.shape, np.float32), leaf.sharding) if leaf.ndim else leaf


ALL = grpo_step, generating, local_verification, uneven_rubrics, remote_verification, loading_and_checkpoints
