"""Descriptions of verifiers. Making one checks it, and loads nothing: `opening.open_verifier` does that."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from softrl_jax.data.tables import Source
from softrl_jax.errors import UserError
from softrl_jax.runtime.fingerprints import signature_of
from softrl_jax.verifiers.server import check_address
from softrl_jax.verifiers.server_client import KEY_VARIABLE
from softrl_jax.verifiers.server_protocol import token_limit
from softrl_jax.verifiers.templates import TEMPLATES, columns_of
from softrl_jax.verifiers.usage import Budget

SECOND_KEY_VARIABLE = "SOFTRL_SECOND_API_KEY"


@dataclass(frozen=True, kw_only=True)
class Judge:
    """What every verifier has: how its votes on an item become a verdict."""

    votes: int = 1
    min_votes: int = 1  # With fewer valid votes an item counts against the response.
    threshold: float = 0.5  # The share of Yes at which an item is met.
    flip_rate: float = 0.0  # The share of verdicts reversed at random, as an ablation.

    def __post_init__(self) -> None:
        if not 1 <= self.min_votes <= self.votes:
            raise UserError("the verifier's min_votes must be from 1 to its votes, or every item would fail")
        if not (0 <= self.threshold <= 1 and 0 <= self.flip_rate <= 1):
            raise UserError("the verifier's threshold and flip_rate must be between 0 and 1")

    @property
    def columns(self) -> tuple[str, ...]:
        """The columns of the data that it reads, beside the prompt and the checklist."""
        return ()

    @property
    def name(self) -> str:
        """For people to tell two judges apart by."""
        return getattr(self, "model", "") or type(self).__name__.removesuffix("Judge").lower()


@dataclass(frozen=True, kw_only=True)
class ModelJudge(Judge):
    """A language model that is asked one question for each item."""

    mode: str = "direct"  # The verdict is the first word ("direct"), or ends a trace ("reasoned").
    template: str = ""  # Empty for the mode's own.
    temperature: float = 1.0
    max_new_tokens: int = 2048

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.mode not in TEMPLATES:
            raise UserError(f"the verifier's mode must be {' or '.join(TEMPLATES)}, not {self.mode!r}")
        if self.max_new_tokens < 1 or not self.temperature >= 0:
            raise UserError("the verifier's max_new_tokens must be above 0, and its temperature not below it")
        columns_of(self.question)

    @property
    def question(self) -> str:
        return self.template or TEMPLATES[self.mode]

    @property
    def direct(self) -> bool:
        return self.mode == "direct"

    @property
    def columns(self) -> tuple[str, ...]:
        return columns_of(self.question)


@dataclass(frozen=True, kw_only=True)
class RemoteJudge(ModelJudge):
    base_url: str
    model: str
    mode: str = "reasoned"
    extra_body: Mapping[str, Any] = field(default_factory=dict)  # More fields for each request.
    concurrency: int = 64
    retries: int = 4
    timeout: float = 120.0
    max_failed_share: float = 0.2
    budget_requests: float | None = None  # A run stops when it has used this many, over all of its resumes.
    budget_tokens: float | None = None  # The same, for prompt and completion tokens together.
    key_variable: str = KEY_VARIABLE  # The environment variable that holds the server's key.

    def __post_init__(self) -> None:
        check_address(self.base_url)
        super().__post_init__()
        for limit in self.budget:
            if limit is not None and (isinstance(limit, bool) or not isinstance(limit, Real) or not limit >= 0):
                raise UserError(f"budget_requests and budget_tokens take a number that is 0 or more, not {limit!r}")
        if not re.fullmatch(r"[A-Z_][A-Z0-9_]*", str(self.key_variable)):
            raise UserError("key_variable takes the name of an environment variable in capitals, and not the key")

    @property
    def budget(self) -> Budget:
        return Budget(self.budget_requests, self.budget_tokens)

    @property
    def reply_limit(self) -> int:
        """In tokens."""
        return token_limit(self.extra_body) or self.max_new_tokens


@dataclass(frozen=True, kw_only=True)
class InProcessJudge(ModelJudge):
    """A model on the run's own devices."""

    max_new_tokens: int = 256
    batch_size: int = 16  # Responses a pass.


@dataclass(frozen=True, kw_only=True)
class LocalJudge(InProcessJudge):
    model: str  # Empty for a frozen copy of the policy.


@dataclass(frozen=True, kw_only=True)
class PolicyJudge(InProcessJudge):
    gold: Source | None = None  # Labels to train on: a file, a table or rows.
    votes: int = 5


@dataclass(frozen=True, kw_only=True)
class FunctionJudge(Judge):
    function: Callable[..., Any]

    def __post_init__(self) -> None:
        super().__post_init__()
        try:
            signature_of(self.function).bind_partial("prompt", "response", "criterion")
        except TypeError:
            raise UserError("from_function takes a function of (prompt, response, criterion)") from None

    @property
    def columns(self) -> tuple[str, ...]:
        """Its further parameters that have no default."""
        further = list(signature_of(self.function).parameters.values())[3:]
        named = [x for x in further if x.kind in (x.POSITIONAL_OR_KEYWORD, x.KEYWORD_ONLY)]
        return tuple(parameter.name for parameter in named if parameter.default is parameter.empty)

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", "function")


@dataclass(frozen=True, kw_only=True)
class RuleJudge(Judge):
    """The oracle: the rule checkers give the verdicts, as an upper baseline."""


def remote(base_url: str, model: str, **options: Any) -> RemoteJudge:
    """A model behind an OpenAI-compatible server, with its key in SOFTRL_API_KEY. Options are `RemoteJudge`'s."""
    return _described(RemoteJudge, options, base_url=base_url, model=model)


def local(model: str | Path, **options: Any) -> LocalJudge:
    """A hub model or a folder, run on the same devices. A single vote is by default the likelier verdict."""
    temperature = 0.0 if options.get("votes", 1) == 1 else 1.0
    return _described(LocalJudge, {"temperature": temperature, **options}, model=str(model))


def policy(gold: Source | None = None, **options: Any) -> PolicyJudge:
    """The policy itself, trained as a verifier too: Soft-SVeRL. Without `gold`, the prompts' rules give the labels."""
    return _described(PolicyJudge, options, gold=gold)


def from_function(function: Callable[..., Any], **options: Any) -> FunctionJudge:
    """function(prompt, response, criterion) gives True or False, a probability of Yes, a judge's reply, or None.

    It may be async. Any further parameter without a default takes the data's column of that name.
    """
    return _described(FunctionJudge, options, function=function)


def second_to(first: Judge, second: Judge) -> Judge:
    """`second`, to be compared with `first`. On another server it has a key of its own, and never gets the first's."""
    if not (isinstance(first, RemoteJudge) and isinstance(second, RemoteJudge)):
        return second
    same_server = urlsplit(first.base_url)[:2] == urlsplit(second.base_url)[:2]
    if same_server or not first.key_variable == second.key_variable == KEY_VARIABLE:
        return second
    return replace(second, key_variable=SECOND_KEY_VARIABLE)


def columns_of_all(judges: Sequence[Judge]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for judge in judges for name in judge.columns))


def _described(kind: Any, options: Mapping[str, Any], **given: Any) -> Any:
    known = [name for name in signature_of(kind).parameters if name not in given]
    if unknown := [name for name in options if name not in known]:
        raise UserError(f"this verifier has no option '{unknown[0]}'; it has {', '.join(known)}")
    return kind(**given, **options)
