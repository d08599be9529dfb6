"""What an OpenAI-compatible server's response means: replies, or a fault of a certain kind.

Servers disagree on statuses. llama.cpp has refused `n` and long prompts with 500, and vLLM has reported its own parsing
errors with 400 and with 200. So the wording is read before the status.
"""

import enum
import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from softrl_jax.verifiers.usage import Usage, tokens_in

Reply = tuple[str | None, bool]  # The content, and whether the model finished it.


class Kind(enum.Enum):
    # These may pass, and are retried.
    BUSY = "the server is overloaded"
    TIMEOUT = "the server did not reply in time"
    BROKEN = "the server failed"
    UNPARSED = "the server could not parse its model's output"
    WITHHELD = "a content filter withheld the reply"
    # These hold for one question.
    TOO_LONG = "too long for the model's context"
    FILTERED = "refused by a content filter"
    REFUSED = "refused by the server"
    # These hold for every question.
    KEY = "the server refuses the key"
    QUOTA = "the account is out of credit"
    MODEL = "the server does not have the model"
    ADDRESS = "there is no chat API at this address"


OVERLOADS = (Kind.BUSY, Kind.TIMEOUT)
OUTAGES = (*OVERLOADS, Kind.BROKEN)
RETRIED = (*OUTAGES, Kind.UNPARSED, Kind.WITHHELD)


class Fault(NamedTuple):
    kind: Kind
    detail: str  # The server's own words, which may echo the key.
    retry_after: float | None = None  # Seconds, if the server named a wait.


_CUT_OFF = re.compile(r"length|max_tokens|repetition")
_ABORTED = re.compile(r"abort|error|cancel|timeout|fail|insufficient")
_FILTERED = re.compile(
    r"content.?(?:filter|policy|management)|responsibleai|invalid_prompt|moderation|flagged|safety|data_inspection"
)
_TOO_LONG = re.compile(
    r"context.?(?:length|window|size)|max.model.len|maximum model length|kv cache holds|too long|too many tokens"
    r"|request.too.large|maximum (?:allowed (?:input )?length|number of tokens)|`inputs` (?:tokens|must have less)"
)
_UNPARSED = re.compile(
    r"harmony|unexpected (?:token|eos)|unknown (?:role|channel)|channel marker|message header"
    r"|(?:failed to|could not|error) pars(?:e|ing) (?:the )?(?:model|output|input at|tool call)"
)
_NO_MODEL = re.compile(
    r"model_not_found|pinned to|(?:invalid|unknown|no such) model\b|not a valid model"
    r"|\bmodel\b.{0,200}?(?:not found|not exist)"
)
_NAMES_N = re.compile(r"(?<![\w\\/-])n(?![\w/-])|completion choice|multiple (?:candidates|choices)|n_cmpl|n_choices")
_UNSUPPORTED = re.compile(
    r"support|unknown|unrecogni[sz]ed|unexpected|not (?:permitted|allowed)|\bonly\b|deprecated|cannot be set"
)
_TOO_LARGE = re.compile(r"too large|greater than max|less than|at most|exceed|range|maximum|<=")
_CAPACITY = re.compile(r"(?:context length (?:is|of) |max_model_len=(?:max_total_tokens=)?|supports at most )(\d{1,9})")
TOKEN_LIMITS = ("max_tokens", "max_completion_tokens")


def read_response(status: int, headers: Mapping[str, str], text: str) -> list[Reply] | Fault:
    """The choices that were not aborted, or the fault if there are none."""
    body = _parsed(text)
    choices = body.get("choices") if isinstance(body, dict) else None
    if status == 200 and choices and isinstance(choices, list):
        outcomes = [_read_choice(choice) for choice in choices]
        faults = [outcome for outcome in outcomes if isinstance(outcome, Fault)]
        return [outcome for outcome in outcomes if not isinstance(outcome, Fault)] or faults[0]
    detail = " ".join(_error_text(body).split())
    if status == 200:
        error = body.get("error", body) if isinstance(body, dict) else None
        code = error.get("code") if isinstance(error, dict) else None
        if not isinstance(code, int):
            return Fault(_kind(500, detail.lower()), f"the reply has no choices: {detail}")
        status = code
    return Fault(_kind(status, detail.lower()), f"HTTP {status}: {detail}", _retry_after(headers))


def read_usage(text: str, question: str) -> Usage:
    """What a response cost. An error that reports no usage is taken to be free."""
    body = _parsed(text)
    if not isinstance(body, dict):
        return Usage()
    reported = body["usage"] if isinstance(body.get("usage"), dict) else {}
    prompt, completion, total = (_count(reported.get(f"{name}_tokens")) for name in ("prompt", "completion", "total"))
    if prompt or total:
        # xAI's and Gemini's servers have counted thinking in the total alone.
        return Usage(1, prompt, max(completion, total - prompt))
    choices = body.get("choices")
    if not choices or not isinstance(choices, list):
        return Usage()
    written = [choice.get("message") for choice in choices if isinstance(choice, dict)]
    texts = [
        str(x) for message in written if isinstance(message, dict) for k, x in message.items() if x and k != "role"
    ]
    return Usage(1, estimated_tokens=tokens_in(question) + sum(map(tokens_in, texts)))


def token_limit(request: Mapping[str, Any]) -> int:
    """On each reply, or 0 if there is none."""
    return max(_count(request.get(name)) for name in TOKEN_LIMITS)


def _count(value: Any) -> int:
    return int(value) if isinstance(value, int | float) and 0 < value < 2**53 else 0


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text


def _read_choice(choice: Any) -> Reply | Fault:
    if not isinstance(choice, dict):
        return Fault(Kind.BROKEN, "a choice is not an object")
    reason = str(choice.get("finish_reason")).lower()
    if _FILTERED.search(reason):
        return Fault(Kind.WITHHELD, f"finish_reason is '{reason}'")
    if _ABORTED.search(reason):
        return Fault(Kind.BROKEN, f"the reply was aborted: finish_reason is '{reason}'")
    if not isinstance(choice.get("message"), dict):
        return Fault(Kind.BROKEN, "a choice has no message")
    content = choice["message"].get("content")
    if isinstance(content, list):
        content = "".join(map(_part_text, content))
    return content if isinstance(content, str) else None, not _CUT_OFF.search(reason)


def _part_text(part: Any) -> str:
    """Parts of other types hold thinking or a refusal, which are not the answer."""
    if isinstance(part, dict) and part.get("type", "text") in ("text", "output_text") and not part.get("thought"):
        part = part.get("text")
    return part if isinstance(part, str) else ""


def _error_text(error: Any) -> str:
    """An error's words and codes, without the copy of the request that validation errors carry."""
    if isinstance(error, list):
        return " ".join(map(_error_text, error))
    if isinstance(error, dict):
        fields = ("error", "message", "detail", "msg", "loc", "param", "code", "type", "metadata", "raw")
        return _error_text([error.get(field) for field in fields])
    return error.partition("'input':")[0] if isinstance(error, str) else ""


def _kind(status: int, words: str) -> Kind:
    if status == 401:
        return Kind.KEY
    if status == 402 or "insufficient_quota" in words:
        return Kind.QUOTA
    if status == 413 or "request too large" in words:  # OpenAI sends 429 for a prompt above a whole minute's quota.
        return Kind.TOO_LONG
    if status in (408, 429, 503, 504, 529) or "context size has been exceeded" in words:  # llama.cpp's shared cache.
        return Kind.BUSY
    if _NO_MODEL.search(words):
        return Kind.MODEL
    if status in (404, 405):
        return Kind.ADDRESS
    if _TOO_LONG.search(words):
        return Kind.TOO_LONG
    if status < 500 and _FILTERED.search(words):
        return Kind.FILTERED
    if status == 403 or re.search(r"api.key", words):
        return Kind.KEY
    if _UNPARSED.search(words):
        return Kind.UNPARSED
    if "only one completion choice" in words or (status < 500 and status != 409):
        return Kind.REFUSED
    return Kind.BROKEN


def _retry_after(headers: Mapping[str, str]) -> float | None:
    for name, seconds in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
        if re.fullmatch(r"\d+(?:\.\d+)?", headers.get(name, "")):
            return float(headers[name]) * seconds
    return None


class Change(NamedTuple):
    """A parameter to leave out of requests, or to send under another name."""

    parameter: str
    new_name: str | None = None
    for_all: bool = True  # Otherwise for this question alone.


def remedy(fault: Fault, request: Mapping[str, Any]) -> Change | None:
    """The change to a refused request that lets the server answer the same question, if there is one."""
    if fault.kind not in (Kind.REFUSED, Kind.TOO_LONG):
        return None
    words = fault.detail.lower()
    limit = next((name for name in TOKEN_LIMITS if name in request), None)
    # With no limit a server writes until its context is full, which here comes before the limit that it refused.
    if fault.kind is Kind.TOO_LONG:
        if limit and re.search(r"completion|output|max_(?:new_)?tokens", words):
            capacity = _CAPACITY.search(words)
            return Change(limit, for_all=capacity is not None and int(capacity[1]) <= request[limit])
        return None
    if limit and any(name in words for name in TOKEN_LIMITS):
        if _TOO_LARGE.search(words):
            return Change(limit, for_all=_CAPACITY.search(words) is not None)
        if limit == "max_tokens" and ("max_completion_tokens" in words or _UNSUPPORTED.search(words)):
            return Change(limit, "max_completion_tokens")
    if "n" in request and _NAMES_N.search(words):
        return Change("n")
    if "temperature" in request and "temperature" in words and _UNSUPPORTED.search(words):
        return Change("temperature")
    return None
