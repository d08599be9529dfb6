"""Through `train` and an empty cache: how many programs a run compiles, and how that time grows with depth."""

import collections
import json
import tempfile
from pathlib import Path

import jax

import softrl_jax
from benchmarks.model_features import length_reward, random_model
from benchmarks.workloads import prompts_in
from softrl_jax import cli

_LARGE = 0.3  # Seconds.
_STAGES = "jaxpr_to_mlir_module_duration", "backend_compile_duration"


def _model(folder: Path, layers: int, tokenizer: str) -> str:
    """Narrow and random, with a real tokenizer, and with stop ids enough to end a reply after about 100 tokens."""
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
    model = random_model(folder, layers, **sizes)
    transformers.AutoTokenizer.from_pretrained(tokenizer).save_pretrained(model)
    transformers.GenerationConfig(eos_token_id=list(range(500))).save_pretrained(model)
    return model


def main() -> None:
    parser = cli.parser(__doc__)
    parser.add_argument("--prompts", required=True, help="JSON lines with a `prompt`, of which 500 are used")
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    flags = parser.parse_args()
    seconds: list[float] = []
    large: list[str] = []

    def listen(event: str, duration_secs: float, **details: str | int) -> None:
        stage = event.rpartition("/")[2]
        if stage in _STAGES:
            seconds.append(duration_secs)
        if stage == _STAGES[-1] and duration_secs > _LARGE:
            large.append(str(details["fun_name"]))

    with tempfile.TemporaryDirectory() as folder:
        model = _model(Path(folder), flags.layers, flags.tokenizer)
        prompts = prompts_in(flags.prompts, 500)
        jax.monitoring.register_event_duration_secs_listener(listen)
        options = {"steps": flags.steps, "cache_dir": f"{folder}/cache"}
        softrl_jax.train(model, prompts, length_reward, f"{folder}/run", config=options)
    print(json.dumps({"large_programs": collections.Counter(large), "seconds": round(sum(seconds), 1)}))


if __name__ == "__main__":
    cli.run(main)
