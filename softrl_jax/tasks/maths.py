"""Maths answers: numbers are compared exactly, and everything else by math-verify."""

import functools
import numbers
import re
from collections.abc import Sequence
from decimal import Context, Decimal
from typing import Any

from softrl_jax.tasks.maths_answers import boxes, final_answer, listed, plain_number, spelt_out, with_plain_numbers
from softrl_jax.tasks.maths_process import alarm_is_free, call_with_alarm

INSTRUCTION = "\n\nWork step by step, and put your final answer in \\boxed{}."
_SECONDS = 5  # For each parse or comparison: a tower of powers would take for ever.
_ROUNDED_DIGITS = 6  # A decimal with this many may stand for a number that has no end, as 0.333333 does for 1/3.
_ENDLESS_DIGITS = 12  # A decimal with this many is taken for such a number, as a float holds it.
_FLOAT_DIGITS = 15  # Any more in a float are noise, as in 0.30000000000000004.


def true_answer(cell: Any) -> str:
    """The answer in a data cell: a number, LaTeX, or a worked solution that ends in `#### N` or has a box."""
    if getattr(cell, "ndim", 0):
        cell = cell.tolist()
    if isinstance(cell, list | tuple) and len(cell) == 1:
        return true_answer(cell[0])
    if isinstance(cell, numbers.Rational):
        return str(cell)
    if isinstance(cell, numbers.Real | Decimal):
        number = Decimal(str(cell))
        if not number.is_finite():
            raise ValueError(f"the answer is {cell}, which is not a number")
        if not isinstance(cell, Decimal) and number != number.to_integral_value():
            number = Context(prec=_FLOAT_DIGITS).plus(number)
        return plain_number(number)
    if not isinstance(cell, str):
        raise ValueError(f"the answer must be text or a number, not {cell!r:.60}")
    answer = _stated_answer(cell)
    words = re.findall(r"(?<![\\\w{])[^\W\d]{2,}", re.sub(r"\\(?:text|mbox)\w*\{[^{}]*\}", "", answer))
    if len(words) >= 8 or (len(words) >= 2 and re.search(r"\b(?:is|are)\b", answer) and re.search(r"\d", answer)):
        raise ValueError(f"the answer {cell!r:.60} is prose; give the answer alone, in \\boxed{{}} or after ####")
    if answer.lower() in ("", "nan") or not call_with_alarm(_is_readable, answer):
        raise ValueError(f"cannot read the answer {cell!r:.60}")
    return answer


def _stated_answer(truth: str) -> str:
    answer = final_answer(truth)
    return spelt_out(truth.rpartition("####")[2]) if answer is None else answer


def _is_readable(answer: str) -> bool:
    return bool(parse_answer(answer))


@functools.lru_cache(1024)
def parse_answer(answer: str) -> list[Any]:
    """math-verify's readings of an answer: an expression, if it parses, and then its text."""
    from math_verify import parse

    return parse(f"\\boxed{{{_stated_answer(answer)}}}", parsing_timeout=_SECONDS if alarm_is_free() else None)


def is_correct(response: str, truth: str) -> bool:
    """Whether the response's final answer is the true one. Any thread may call this."""
    return call_with_alarm(_is_correct, response, truth)


def _is_correct(response: str, truth: str) -> bool:
    from math_verify import parse
    from sympy import FiniteSet, Tuple

    expected = parse_answer(truth)
    answer = final_answer(response)
    if not expected or answer == "":
        return False
    if answer is None:
        return _agree(expected, parse(with_plain_numbers(response), parsing_timeout=_SECONDS))
    if _agree(expected, parse_answer(answer)):
        return True
    if isinstance(expected[0], FiniteSet | Tuple) and len(expected[0]) > 1:  # Its parts may have a box each.
        parts = boxes(response)[-len(expected[0]) :]
        return len(parts) == len(expected[0]) and _agree(expected, parse_answer(listed(parts)))
    return False


def _agree(expected: list[Any], given: list[Any]) -> bool:
    from math_verify import verify
    from math_verify.errors import TimeoutException
    from math_verify.utils import timeout

    if not given:
        return False
    try:
        same = timeout(_SECONDS)(_same_number)(expected[0], given[0])
    except TimeoutException:
        return False
    except ArithmeticError, AttributeError, TypeError, ValueError, RecursionError:  # SymPy cannot evaluate it.
        same = None
    if same is not None:
        return same
    places = _places([expected[0], given[0]])
    return verify(expected, given, float_rounding=places, numeric_precision=100, timeout_seconds=_SECONDS)


def _same_number(truth: Any, given: Any) -> bool | None:
    """None unless both are plain numbers. math-verify rounds to six places, where 1e-7 and 2e-7 are both 0."""
    from sympy import Expr, Float, Rational, UnevaluatedExpr

    pair = (truth, given)
    if not all(isinstance(x, Expr) and x.is_number and not x.has(UnevaluatedExpr) for x in pair):  # A percentage.
        return None
    exact = [x.xreplace({part: Rational(str(part)) for part in x.atoms(Float)}).doit() for x in pair]
    if not all(x.is_finite for x in exact):
        return None
    difference = exact[0] - exact[1]
    if difference == 0:
        return True
    gap = abs(difference if difference.is_Rational else difference.evalf(30))
    if not difference.is_Rational and gap < 1e-80:  # Too close to tell by digits, so algebra decides.
        return difference.equals(0)
    for decimal, other, value in ((truth, given, exact[1]), (given, truth, exact[0])):
        if isinstance(decimal, Float) and _is_rounded(_decimal(decimal)):
            ends = value.is_Rational and pow(10, value.q.bit_length(), value.q) == 0
            is_endless = isinstance(other, Float) and len(_decimal(other).as_tuple().digits) >= _ENDLESS_DIGITS
            if (is_endless or not ends) and gap < Rational(1, 10 ** _decimal_places(_decimal(decimal))):
                return True
    return False


def _decimal(number: Any) -> Decimal:
    return Decimal(plain_number(Decimal(str(number))))


def _decimal_places(number: Decimal) -> int:
    return -int(number.as_tuple().exponent)


def _is_rounded(number: Decimal) -> bool:
    return min(len(number.as_tuple().digits), _decimal_places(number)) >= _ROUNDED_DIGITS


def _places(expressions: Sequence[Any]) -> int:
    """Where to round inside tuples, sets and equations, so that no written digit is lost."""
    from sympy import Float

    decimals = [_decimal(part) for x in expressions if not isinstance(x, str) for part in x.atoms(Float)]
    places = [_decimal_places(x) if _is_rounded(x) else _decimal_places(x) + _ROUNDED_DIGITS for x in decimals]
    return max(places, default=_ROUNDED_DIGITS)
