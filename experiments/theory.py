"""Plot where checklists give a better policy gradient than a holistic verdict, over K, noise and correlation."""

from softrl_jax import cli


def main() -> None:
    parser = cli.parser(__doc__)
    parser.add_argument("--out", default="theory.png")
    parser.add_argument("--samples", type=int, default=512, help="completions a step (default: %(default)s)")
    flags = parser.parse_args()
    import numpy as np

    from softrl_jax.data.outputs import output_file
    from softrl_jax.reporting import plots
    from softrl_jax.verifiers.theory import error_ratios

    items = np.arange(2, 17)
    noise = np.linspace(0, 0.45, 19)
    ratios = {correlation: error_ratios(items, noise, correlation, flags.samples) for correlation in (0.0, 0.5, 1.0)}
    with output_file(flags.out) as out:
        out.write_bytes(plots.image(plots.regimes(items, noise, ratios), out.suffix[1:] or "png"))
    print(f"Wrote {flags.out}")


if __name__ == "__main__":
    cli.run(main)
