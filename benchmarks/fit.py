"""Compile the full-size configs for 8 H100s, and fail if one does not fit. It needs JAX's CUDA plugin, and no GPU.

The model has Command R7B's shape. Its real files are gated, and the plan needs none of them.
"""

import itertools
import json
import subprocess
import sys
import tempfile

import transformers

from benchmarks.workloads import COMMAND_R7B
from softrl_jax import cli

MOST_GB = 70
MOST_GATHERED_GB = 1


def main() -> None:
    cli.parser(__doc__).parse_args()
    faults = []
    with tempfile.TemporaryDirectory() as model:
        transformers.Cohere2Config(**COMMAND_R7B).save_pretrained(model)
        for config, (prompt, new) in itertools.product(("soft_rlvr", "soft_sverl"), ((512, 1024), (2048, 4096))):
            flags = [f"--config={config}", f"--config.model.name={model}", f"--config.grpo.max_new_tokens={new}"]
            flags += ["--accelerator=h100", "--devices=8", f"--prompt_tokens={prompt}"]
            output = subprocess.check_output([sys.executable, "-m", "experiments.plan", *flags], text=True)
            print(f"{config} at {prompt} + {new} tokens\n{output}", flush=True)
            if "Compiled" not in output:
                sys.exit("not everything was compiled")
            found = json.loads(output.splitlines()[-1])
            if (
                max(found["update_gb"], found["sampling_gb"]) > MOST_GB
                or found["gathered_gb_per_token"] >= MOST_GATHERED_GB
            ):
                faults.append(f"{config} at {prompt} + {new}: {found}")
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    cli.run(main)
