"""Write one page that compares runs: their curves, the settings that differ, and their replies to the same prompts.

A run may be finished, under way or stopped. A sweep's folder stands for all of its members.
"""

from softrl_jax import cli


def main() -> None:
    parser = cli.parser(__doc__)
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a run's folder, local or gs://")
    parser.add_argument("--out", default="comparison.html", help="default: %(default)s")
    flags = parser.parse_args()
    from softrl_jax.data.outputs import output_file
    from softrl_jax.data.writing import write_text
    from softrl_jax.reporting.comparison import comparison
    from softrl_jax.training.identity import stored_record

    with output_file(flags.out) as out:
        write_text(out, [comparison(flags.runs, stored_record)])
    print(f"Wrote {flags.out}")


if __name__ == "__main__":
    cli.run(main)
