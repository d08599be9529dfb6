"""Write a model's responses to a file of prompts, as JSON Lines: {"prompt", "response"}."""

from softrl_jax import cli


def main() -> None:
    parser = cli.parser(__doc__)
    parser.add_argument("--model", required=True, help="a hub name, a model's folder or a finished run's folder")
    parser.add_argument("--data", required=True, help="a file of prompts, hf:NAME[@SPLIT] or tfds:NAME[@SPLIT]")
    parser.add_argument("--out", required=True)
    parser.add_argument("--samples", type=int, default=1, help="responses to each prompt, one a row")
    cli.add_writing_flags(parser, max_new_tokens=256)
    flags = parser.parse_args()
    cli.require_new_output(flags.out, flags.data)
    from softrl_jax.data.prompts import read_prompts
    from softrl_jax.data.writing import write_json_lines
    from softrl_jax.recipes import generation

    examples = read_prompts(flags.data)
    writing = generation.Writing.from_flags(vars(flags))
    responses = generation.respond(*generation.load(flags.model, flags.dtype, not flags.no_chat), examples, writing)
    pairs = zip(examples, responses, strict=True)
    write_json_lines(
        flags.out, ({"prompt": example.prompt, "response": text} for example, texts in pairs for text in texts)
    )
    print(f"Wrote {len(examples) * flags.samples} responses to {flags.out}")


if __name__ == "__main__":
    cli.run(main)
