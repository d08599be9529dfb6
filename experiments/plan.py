"""Say what a config needs of each device, and whether it fits. It needs no weights and no accelerator.

For an H100 or an H200, with JAX's CUDA plugin installed, the figures are the compiler's own. Otherwise they are
estimates. The last line is JSON, in GB of 10^9 bytes.
"""

import json
import os
from typing import TYPE_CHECKING

from softrl_jax import cli
from softrl_jax.errors import UserError

if TYPE_CHECKING:
    from softrl_jax.jobs.planning import Plan


def _show_compiled(found: Plan) -> tuple[dict[str, int], int]:
    """Prints each program's figures. Returns each stage's peak, and the bytes gathered for each decoded token."""
    peaks = {"update": 0, "sampling": 0}
    gathered = 0
    for stage, name, peak, usage in found.compiled():
        peaks[stage] = max(peaks[stage], peak)
        if name.endswith("decoding"):
            gathered = max(gathered, usage.in_loops["all-gather"])
        print(f"Compiled, {stage}, {name}: {peak / 1e9:.1f} GB", flush=True)
        for where, sizes in (("once", usage.once), ("in each turn of its loops", usage.in_loops)):
            if sizes:
                print(f"  {where}:", ", ".join(f"{kind} {size / 1e9:.3f} GB" for kind, size in sorted(sizes.items())))
    return peaks, gathered


def main() -> None:
    parser = cli.config_parser(__doc__, trains=False)
    parser.add_argument(
        "--accelerator", type=str.lower, help="h100, h200, a100, v4, v5e, v5p, v6e, or cpu for this machine"
    )
    parser.add_argument("--devices", type=int, required=True, help="mesh.fsdp and mesh.tensor divide them")
    parser.add_argument(
        "--device_gb", type=float, help="the GiB that JAX can use on each, in place of the accelerator's"
    )
    parser.add_argument("--prompt_tokens", type=int, default=256, help="the longest prompt (default: %(default)s)")
    parser.add_argument("--estimate", action="store_true", help="do not compile, which takes minutes for a large model")
    config, flags = cli.parse_config(parser)
    if min(flags.devices, flags.prompt_tokens) <= 0 or (flags.device_gb is not None and not flags.device_gb > 0):
        raise UserError("--devices, --device_gb and --prompt_tokens must be above 0")
    import jax

    from softrl_jax.recipes.plan import plan
    from softrl_jax.runtime import accelerators, compiling

    if not os.environ.get("JAX_PLATFORMS"):
        jax.config.update("jax_platforms", "cpu")  # So that planning claims no device that a run is using.
    known = {**accelerators.NAMED, "cpu": accelerators.this_machine()}
    if flags.accelerator not in known and (flags.accelerator or not flags.device_gb):
        raise UserError(f"give --accelerator as one of {', '.join(known)}, or give --device_gb alone")
    accelerator = known[flags.accelerator or "h100"]
    if flags.device_gb:
        accelerator = accelerator._replace(memory=int(flags.device_gb * 2**30))
    config = config.get("base", config)
    compiles = not flags.estimate and config.recipe != "puzzles"
    devices = compiling.absent_devices(flags.accelerator, flags.devices) if compiles else None
    found = plan(config, list(devices) if devices else flags.devices, accelerator, flags.prompt_tokens)

    parts = found.estimate()
    budget = found.budget
    peaks = {stage: parts["kept"] + parts[stage] for stage in ("update", "sampling")}
    print(f"The update takes {found.pass_count} pass(es), with a budget of {budget.update_tokens:,} tokens a device.")
    print(f"The sampler shares each matrix among {budget.sampling_tensor} device(s).")
    print(
        "Estimated:",
        ", ".join(f"{name} {size / 1e9:.1f} GB" for name, size in {"kept": parts["kept"], **peaks}.items()),
    )
    gathered = 0
    if devices:
        try:
            peaks, gathered = _show_compiled(found)
        except jax.errors.JaxRuntimeError as error:
            if "cudnn" not in str(error).lower():
                raise
            config.attention = "blockwise"
            found = plan(config, list(devices), accelerator, flags.prompt_tokens)
            print("cuDNN's attention compiles only on a real GPU, so the blockwise form stands in for it.")
            print(f"With that, the update takes {found.pass_count} pass(es).")
            peaks, gathered = _show_compiled(found)
    elif compiles and flags.accelerator in ("h100", "h200"):
        print('Nothing was compiled, as that needs the CUDA plugin: pip install "jax[cuda12]".')
    if max(peaks.values()) <= accelerator.memory:
        print(f"It fits in {accelerator.memory / 2**30:.3g} GiB.")
    else:
        print(
            f"It does not fit in {accelerator.memory / 2**30:.3g} GiB.",
            "Try remat, mesh.fsdp, model.lora_rank or more devices.",
        )
    figures = {"update_gb": peaks["update"], "sampling_gb": peaks["sampling"], "gathered_gb_per_token": gathered}
    print(json.dumps({name: round(size / 1e9, 3) for name, size in figures.items()}))


if __name__ == "__main__":
    cli.run(main)
