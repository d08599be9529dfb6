"""Say how much memory each device needs for a config, and whether it fits. It needs no weights or accelerators."""

from softrl_jax import cli
from softrl_jax.errors import UserError


def main() -> None:
    parser = cli.config_parser(__doc__, trains=False)
    parser.add_argument("--devices", type=int, required=True, help="mesh.fsdp and mesh.tensor divide them")
    parser.add_argument("--device_gb", type=float, required=True, help="each device's memory, in GiB")
    parser.add_argument("--prompt_tokens", type=int, default=256, help="the longest prompt (default: %(default)s)")
    config, flags = cli.parse_config(parser)
    if min(flags.devices, flags.device_gb, flags.prompt_tokens) <= 0:
        raise UserError("--devices, --device_gb and --prompt_tokens must be above 0")
    from softrl_jax.recipes import plan

    parts = plan.memory(config.get("base", config), flags.devices, flags.prompt_tokens)
    for name, size in {**parts, "peak": plan.peak(parts)}.items():
        print(f"{name:<12}{size / 2**30:9.2f} GiB")
    if plan.peak(parts) <= plan.HEADROOM * flags.device_gb * 2**30:
        print(f"It fits in {flags.device_gb:g} GiB.")
    else:
        print(
            f"It does not fit in {flags.device_gb:g} GiB. Try remat, grpo.micro_batches, mesh.fsdp or model.lora_rank."
        )


if __name__ == "__main__":
    cli.run(main)
