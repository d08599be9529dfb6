"""Sampling alone, in one library: tokens a second at temperature 1, with each prompt given 8 times.

Usage: python -m benchmarks.sampling {ours,vllm} MODEL PROMPTS.jsonl. A peer's environment runs this too.
Ours goes through `softrl_jax.generate`, and so loads the model in every call. vLLM keeps its engine.
"""

import json
import os
import sys
import time
from collections.abc import Callable

from benchmarks.workloads import RUNS, prompts_in

ROWS = 16, 64
_NEW_TOKENS = RUNS["smol"].new_tokens
_REPEATS = 8
_TIMED = 2
Writer = Callable[[list[str]], list[str]]


def softrl_writer(model: str) -> Writer:
    import softrl_jax

    return lambda texts: softrl_jax.generate(model, texts, max_new_tokens=_NEW_TOKENS, temperature=1.0)


def vllm_writer(model: str) -> Writer:
    # One process on loopback, with every core and a cache of 2 GB.
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = os.environ["VLLM_CPU_NUM_OF_RESERVED_CPU"] = "0"
    os.environ |= {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    os.environ |= {"VLLM_CPU_KVCACHE_SPACE": "2", "VLLM_NO_USAGE_STATS": "1"}
    import vllm

    engine = vllm.LLM(model, dtype="bfloat16", max_model_len=1024)
    sampling = vllm.SamplingParams(temperature=1.0, max_tokens=_NEW_TOKENS)

    def write(texts: list[str]) -> list[str]:
        replies = engine.chat([[{"role": "user", "content": text}] for text in texts], sampling, use_tqdm=False)
        return [reply.outputs[0].text for reply in replies]

    return write


def main(library: str, model: str, prompts: str) -> None:
    import transformers

    write = {"ours": softrl_writer, "vllm": vllm_writer}[library](model)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    rates = {}
    for rows in ROWS:
        texts = [text for text in prompts_in(prompts, rows // _REPEATS) for _ in range(_REPEATS)]
        found = []
        for _ in range(1 + _TIMED):  # The first compiles.
            started = time.perf_counter()
            replies = write(texts)
            elapsed = time.perf_counter() - started
            found.append(sum(map(len, tokenizer(replies).input_ids)) / elapsed)
        rates[rows] = found[1:]
    print(json.dumps(rates))


if __name__ == "__main__":
    main(*sys.argv[1:])
