"""Write a model's responses to a file of prompts, as JSON Lines: {"prompt", "response"}."""

from softrl_jax import cli


def main() -> None:
    parser = cli.parser(__doc__)
    parser.add_argument("--model", required=True, help="a hub name, a model's folder or a finished run's folder")
    parser.add_argument("--data", required=True, help="a file of prompts, hf:NAME[@SPLIT] or tfds:NAME[@SPLIT]")
    parser.add_argument("--out", required=True)
    parser.add_argument("--samples", type=int, default=1, help="responses to each prompt, one a row")
    cli.add_generation_flags(parser, max_new_tokens=256)
    flags = parser.parse_args()
    cli.set_up_jax()
    from softrl_jax.data.outputs import output_file
    from softrl_jax.data.prompts import read_prompts
    from softrl_jax.data.writing import write_json_lines
    from softrl_jax.policy.generation import Generation, respond
    from softrl_jax.policy.loading import chat_options, load_for_inference

    with output_file(flags.out, flags.data) as out:
        examples = read_prompts(flags.data)
        generation = Generation.from_flags(vars(flags))
        lm, variables = load_for_inference(flags.model, flags.dtype, **chat_options(vars(flags)))
        pairs = zip(examples, respond(lm, variables, examples, generation), strict=True)
        replies = [(example, reply) for example, group in pairs for reply in group]
        write_json_lines(out, ({"prompt": example.prompt, "response": reply.text} for example, reply in replies))
    cut_off = sum(not reply.finished for _, reply in replies)
    print(f"Wrote {len(replies)} responses to {flags.out}; {cut_off} were cut off at {flags.max_new_tokens} tokens")


if __name__ == "__main__":
    cli.run(main)
