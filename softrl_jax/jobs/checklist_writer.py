"""A local or remote model as the writer of checklists."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from softrl_jax.data.examples import Example, Item
from softrl_jax.data.prompts import read_prompts
from softrl_jax.errors import UserError
from softrl_jax.policy.generation import Generation, respond
from softrl_jax.policy.loading import chat_options, load_for_inference
from softrl_jax.verifiers.server import Server
from softrl_jax.verifiers.writer import write_checklists, writer_question, written_items


def run(options: dict[str, Any], out: Path) -> int:
    """`options` are the command's flags. Returns how many checklists were added."""
    if out.suffix != ".jsonl":
        raise UserError(f"--out must end in .jsonl, not {out}")
    examples = read_prompts(options["data"])
    count = options["max_items"]
    generation = Generation.from_flags(options)
    with contextlib.ExitStack() as stack:
        if options["base_url"]:
            request = generation.max_new_tokens, generation.temperature
            server = stack.enter_context(
                contextlib.closing(Server(options["base_url"], options["model"], None, *request))
            )

            def write(batch: Sequence[Example]) -> list[list[Item]]:
                answers = server.ask([writer_question(example, count) for example in batch])
                return [written_items(*replies[0], count) if replies else [] for replies in answers]
        else:
            lm, variables = load_for_inference(options["model"], options["dtype"], **chat_options(options))

            def write(batch: Sequence[Example]) -> list[list[Item]]:
                asked = [Example(writer_question(x, count, lm.chat.special_tokens), x.row) for x in batch]
                return [
                    written_items(x.answer, x.finished, count) for (x,) in respond(lm, variables, asked, generation)
                ]

        added, empty = write_checklists(examples, write, out, generation.batch_size)
    if empty:
        raise UserError(
            f"added {added} checklists to {out}, but the model listed nothing for {len(empty)} prompts, the first at "
            f"{empty[0].row.where}; add theirs by hand, or run again with another --temperature or --max_new_tokens"
        )
    return added
