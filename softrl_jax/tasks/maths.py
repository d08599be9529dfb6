"""Maths answers, compared by math-verify."""

import functools
import threading
from typing import Any

INSTRUCTION = "\n\nWork step by step, and put your final answer in \\boxed{}."


def _time_limit() -> int | None:
    # math-verify enforces its limit with an alarm signal, which only the main thread may set.
    return 5 if threading.current_thread() is threading.main_thread() else None


@functools.lru_cache(1024)
def parse_answer(answer: str) -> list[Any]:
    from math_verify import parse

    return parse(f"\\boxed{{{answer.strip().strip('$')}}}", parsing_timeout=_time_limit())


def is_correct(response: str, answer: str) -> bool:
    from math_verify import LatexExtractionConfig, parse, verify
    from math_verify.parser import ExprExtractionConfig

    targets = [LatexExtractionConfig(boxed_match_priority=0), ExprExtractionConfig()]
    given = parse(response, targets, parsing_timeout=_time_limit())
    return verify(parse_answer(answer), given, timeout_seconds=_time_limit())
