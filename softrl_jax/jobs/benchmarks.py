"""IFEval, MATH500 and AIME: their prompts, and scores for responses to them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from softrl_jax.data.examples import Example, Prompt
from softrl_jax.data.prompts import read_prompts
from softrl_jax.data.responses import ID_COLUMNS
from softrl_jax.errors import UserError
from softrl_jax.policy.chat import Reply
from softrl_jax.reporting.intervals import wilson
from softrl_jax.tasks import maths
from softrl_jax.tasks.copying import copied_share
from softrl_jax.tasks.instructions import rules
from softrl_jax.tasks.instructions.columns import constraints_of

HUB_SETS = {
    "ifeval": "hf:google/IFEval",
    "math500": "hf:HuggingFaceH4/MATH-500@test",
    "aime": "hf:HuggingFaceH4/aime_2024",
}
Scores = tuple[dict[str, Any], list[dict[str, Any]]]  # The results, and a row for each response.


class Benchmark:
    """Reading one checks every row, so a mistake shows before any model runs."""

    def __init__(self, name: str, data: str | None = None) -> None:
        if name not in HUB_SETS:
            raise UserError(f"unknown benchmark '{name}'; there are {', '.join(HUB_SETS)}")
        self.name = name
        self.source = data or HUB_SETS[name]
        self.examples = list(read_prompts(self.source))
        self.suffix = "" if name == "ifeval" else maths.INSTRUCTION
        self._truths = [self._truth(example) for example in self.examples]

    def prompts(self) -> list[Example]:
        return [example._replace(prompt=_with_suffix(example.prompt, self.suffix)) for example in self.examples]

    def score(self, replies: Sequence[Sequence[Reply]], lengths_known: bool = True) -> Scores:
        """With k replies a prompt, each figure is the mean over all of them: pass@1."""
        rows = [
            {
                "key": _key(example, index),
                "prompt": example.text,
                "response": reply.text,
                **({"finished": reply.finished} if lengths_known else {}),
                "copied_share": copied_share(example.text, reply.answer),
                **self._judge(truth, reply.answer),
            }
            for index, (example, truth, group) in enumerate(zip(self.examples, self._truths, replies, strict=True))
            for reply in group
        ]
        results: dict[str, Any] = {}
        if self.name == "ifeval":
            for mode in ("strict", "loose"):
                results[f"prompt_{mode}"] = float(np.mean([all(row[mode]) for row in rows]))
                results[f"instruction_{mode}"] = float(np.concatenate([row[mode] for row in rows]).mean())
        else:
            results["accuracy"] = float(np.mean([row["correct"] for row in rows]))
        intervals = {name: wilson(share, len(replies)) for name, share in results.items()}
        cut_off = 1 - float(np.mean([row["finished"] for row in rows])) if lengths_known else None
        sizes = {"prompts": len(replies), "samples": len(replies[0])}
        copied = float(np.mean([row["copied_share"] for row in rows]))
        return {**results, "intervals": intervals, "cut_off": cut_off, "copied_share": copied, **sizes}, rows

    def _truth(self, example: Example) -> Any:
        if self.name != "ifeval":
            cell = example.row.require("answer", "expected_answer")
            try:
                return maths.true_answer(cell)
            except ValueError:
                raise UserError(f"{example.row.where}: cannot read the answer '{cell}'") from None
        if not (constraints := constraints_of(example.row)):
            raise UserError(f"{example.row.where}: no instructions in the columns 'instruction_id_list' and 'kwargs'")
        return constraints

    def _judge(self, truth: Any, response: str) -> dict[str, Any]:
        if self.name != "ifeval":
            return {"answer": truth, "correct": maths.is_correct(response, truth)}
        return {
            "instruction_id_list": [constraint.kind for constraint in truth],
            "strict": [rules.strict(constraint, response) for constraint in truth],
            "loose": [rules.loose(constraint, response) for constraint in truth],
        }


def _with_suffix(prompt: Prompt, suffix: str) -> Prompt:
    """The suffix goes on the user's last message, and the other messages stay as they are."""
    if isinstance(prompt, str):
        return prompt + suffix
    last = max((index for index, message in enumerate(prompt) if message["role"] == "user"), default=len(prompt) - 1)
    return [{**x, "content": x["content"] + suffix} if index == last else x for index, x in enumerate(prompt)]


def _key(example: Example, index: int) -> Any:
    column = example.row.find(*ID_COLUMNS)
    key = example.row.cells[column] if column else index
    return int(key) if isinstance(key, str) and key.isascii() and key.isdigit() and str(int(key)) == key else key
