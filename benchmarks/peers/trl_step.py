"""TRL's GRPO step, without vLLM. Usage: python -m benchmarks.peers.trl_step WORKLOAD {bfloat16,float32}"""

import random
import sys
import tempfile
import time
from typing import Any

import datasets
import tokenizers
import torch
import transformers
import trl

from benchmarks.workloads import BETA, STEPS, WORKLOADS, Workload, random_prompts, report


def save_random_model(workload: Workload, folder: str) -> None:
    config = transformers.AutoConfig.for_model(**workload.model, bos_token_id=0, eos_token_id=0, pad_token_id=0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    vocabulary = {f"<{index}>": index for index in range(config.vocab_size)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<0>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<0>", pad_token="<0>").save_pretrained(
        folder
    )


def main(workload: Workload, dtype: str) -> None:
    on_gpu = torch.cuda.is_available()
    ends = []

    class Stopwatch(transformers.TrainerCallback):
        def on_step_end(self, *arguments: Any, **options: Any) -> None:
            if on_gpu:
                torch.cuda.synchronize()
            ends.append(time.perf_counter())

    def reward(completions: list[str], **columns: Any) -> list[float]:
        return [random.random() for _ in completions]

    texts = [" ".join(f"<{token}>" for token in prompt) for prompt in random_prompts(workload)]
    stopping = (
        {"eos_token_id": list(range(workload.stop_ids))}
        if workload.stop_ids
        else {"min_new_tokens": workload.new_tokens}
    )
    with tempfile.TemporaryDirectory() as folder:
        save_random_model(workload, folder)
        settings = trl.GRPOConfig(
            folder,
            max_steps=STEPS,
            beta=BETA,
            num_generations=workload.group_size,
            per_device_train_batch_size=workload.prompts * workload.group_size,
            max_completion_length=workload.new_tokens,
            generation_kwargs=stopping,
            bf16=dtype == "bfloat16",
            use_cpu=not on_gpu,
            gradient_checkpointing=False,
            disable_dropout=True,
            disable_tqdm=True,
            save_strategy="no",
            report_to="none",
        )
        data = datasets.Dataset.from_dict({"prompt": texts})
        trl.GRPOTrainer(folder, reward, settings, data, callbacks=[Stopwatch()]).train()
    report(ends, torch.cuda.max_memory_allocated() if on_gpu else None)


if __name__ == "__main__":
    main(WORKLOADS[sys.argv[1]], sys.argv[2])
