"""An OpenAI-compatible server, asked many questions at once from a background thread."""

import asyncio
import hashlib
import json
import logging
import os
import re
import threading
import weakref
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent import futures
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from softrl_jax.errors import UserError
from softrl_jax.verifiers.server_cache import ReplyCache
from softrl_jax.verifiers.server_client import KEY_VARIABLE, Account, Client, Limits
from softrl_jax.verifiers.server_protocol import OUTAGES, TOKEN_LIMITS, Fault, Kind, Reply
from softrl_jax.verifiers.usage import Budget, Meter

Outcome = list[Reply] | Fault
# Refused questions stop a run only when they are too many to be a few bad prompts.
_NEARLY_ALL = 0.9
_FAIR_NUMBER = 32
_BATCHES_IN_A_ROW = 5


def check_address(base_url: str) -> None:
    """Call before the address is stored anywhere."""
    try:
        parts = urlsplit(base_url)
        if "@" in parts.netloc or parts.query:
            raise UserError(f"the server's address must hold no credentials or query; put the key in {KEY_VARIABLE}")
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and base_url.isprintable()
    except ValueError:
        valid = False
    if not valid:
        raise UserError("give the server's address as base_url, such as http://localhost:8000/v1; there is no default")


def has_content(reply: Reply) -> bool:
    content, _ = reply
    return bool(content and content.strip())


def _parameters(model: str, max_tokens: int, temperature: float, extra_body: Mapping[str, Any]) -> dict[str, Any]:
    """What every request holds. As in OpenAI's client, `extra_body` has the last word; None leaves a field out."""
    try:
        extra = json.loads(json.dumps(dict(extra_body), default=dict))
    except TypeError, ValueError:
        raise UserError("extra_body must be a mapping that JSON can hold") from None
    if reserved := sorted(extra.keys() & {"model", "messages", "n", "stream"}):
        raise UserError(f"extra_body cannot set {', '.join(reserved)}")
    limit = {} if extra.keys() & TOKEN_LIMITS else {"max_tokens": max_tokens}
    parameters = {"model": model, **limit, "temperature": temperature, **extra}
    return {name: value for name, value in parameters.items() if value is not None}


class _Session:
    """A client and its event loop, on a daemon thread: requests can be cancelled, and never hold up an exit."""

    def __init__(self, client: Client) -> None:
        self.client = client
        self.loop = asyncio.new_event_loop()
        self.pending: dict[str, futures.Future[Outcome]] = {}
        self._tasks: weakref.WeakSet[asyncio.Task[Any]] = weakref.WeakSet()
        self._closing = asyncio.Event()
        self._thread = threading.Thread(target=self._run, name="softrl-server", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self.loop) as runner:
            runner.run(self._serve())

    async def _serve(self) -> None:
        await self._closing.wait()
        # A cancellation that lands while a connection opens can be swallowed there, so it is repeated.
        while tasks := asyncio.all_tasks() - {asyncio.current_task()}:
            for task in list(self._tasks):  # These end the HTTP library's own tasks in good order.
                task.cancel()
            await asyncio.wait(tasks, timeout=0.05)
        await self.client.close()

    def submit(self, question: str, answer: Callable[[Client, str], Awaitable[Outcome]]) -> None:
        async def tracked() -> Outcome:
            if task := asyncio.current_task():
                self._tasks.add(task)
            return await answer(self.client, question)

        if question not in self.pending:
            self.pending[question] = asyncio.run_coroutine_threadsafe(tracked(), self.loop)

    def result(self, question: str) -> Outcome:
        # Short waits, so that an interrupt, or a lasting fault of another question, is seen at once.
        while not futures.wait([self.pending[question]], timeout=0.05).done:
            if self.client.lasting_error:
                raise UserError(self.client.lasting_error)
        return self.pending[question].result()

    def close(self, patience: float | None) -> None:
        self.loop.call_soon_threadsafe(self._closing.set)
        self._thread.join(patience)


class Server:
    """`cache` is a folder that belongs to one run, or None. Only replies that are all `usable` are stored there."""

    def __init__(
        self,
        base_url: str,
        model: str,
        cache: Path | None,
        max_tokens: int,
        temperature: float,
        choices: int = 1,
        concurrency: int = 16,
        retries: int = 4,
        timeout: float = 120.0,
        max_failed_share: float = 0.2,
        extra_body: Mapping[str, Any] | None = None,
        usable: Callable[[Reply], bool] = has_content,
        key_variable: str = KEY_VARIABLE,
        meter: Meter | None = None,
        budget: Budget | None = None,
    ) -> None:
        check_address(base_url)
        if not model:
            raise UserError("give the name of the model that the server runs")
        if choices < 1 or concurrency < 1 or retries < 0 or timeout <= 0:
            raise UserError("a server's votes, concurrency and timeout must be above 0, and its retries at least 0")
        key = os.environ.get(key_variable, "").strip()
        if not re.fullmatch(r"[!-~]*(?: [!-~]+)*", key):
            raise UserError(f"{key_variable} holds a line break or another character that a header cannot")
        self._account = Account(key, key_variable, meter or Meter(), budget or Budget())
        self.choices = choices
        self._base_url = base_url.rstrip("/")
        self._parameters = _parameters(model, max_tokens, temperature, extra_body or {})
        self._limits = Limits(concurrency, retries, timeout)
        self._max_failed_share = max_failed_share
        self._usable = usable
        self._cache = None if cache is None else ReplyCache(Path(cache))
        self._session: _Session | None = None
        self._answered = 0 if self._cache is None else len(self._cache)  # Over the whole run, resumed or not.
        self._refused_in_a_row: list[int] = []  # For each of the latest batches, if it was nearly all refused.

    def start(self, questions: Sequence[str]) -> None:
        """Sends the questions without waiting. Repeats are sent once."""
        self._send(questions)

    def ask(self, questions: Sequence[str], prompts: Sequence[str] | None = None) -> list[list[Reply] | None]:
        """`choices` replies to each question, or None where there are none.

        Raises UserError for an outage or a fault that lasts, at the budget, and when nearly every question is refused.
        Faults that all concern one of the questions' `prompts` are taken for that prompt's, and not the server's.
        """
        try:
            session = self._send(questions)
            outcomes = [session.result(question) for question in questions]
            for question in set(questions):
                del session.pending[question]
            session.loop.call_soon_threadsafe(session.client.forget_failures)
            faulty = {
                x for x, outcome in zip(prompts or questions, outcomes, strict=True) if isinstance(outcome, Fault)
            }
            self._account_for(outcomes, session.client, one_prompt=bool(prompts) and len(faulty) == 1)
        except BaseException:
            self._close(patience=0.5)
            raise
        return [None if isinstance(outcome, Fault) else outcome for outcome in outcomes]

    def close(self) -> None:
        """Abandons all requests, and ends the thread and its connections. A later question opens new ones."""
        self._close(patience=None)

    def _close(self, patience: float | None) -> None:
        session = self._session
        self._session = None
        if session:
            session.close(patience)

    def _send(self, questions: Sequence[str]) -> _Session:
        if self._session is None:
            self._session = _Session(Client(self._base_url, self._account, self._parameters, self._limits))
        for question in questions:
            self._session.submit(question, self._answer)
        return self._session

    async def _answer(self, client: Client, question: str) -> Outcome:
        if self._cache is None:
            return await client.sample(question, self.choices)
        identity = json.dumps([self._base_url, self.choices, self._parameters, question], sort_keys=True)
        key = hashlib.sha256(identity.encode()).hexdigest()[:32].encode()
        stored = self._cache.get(key)
        if stored and all(map(self._usable, stored)):
            return stored
        outcome = await client.sample(question, self.choices)
        if not isinstance(outcome, Fault) and all(has_content(reply) and self._usable(reply) for reply in outcome):
            self._cache.put(key, outcome)
        return outcome

    def _account_for(self, outcomes: Sequence[Outcome], client: Client, one_prompt: bool) -> None:
        """Warns of the missing answers, or stops the run if they are too many."""
        faults = [outcome for outcome in outcomes if isinstance(outcome, Fault)]
        failed = [fault for fault in faults if fault.kind in OUTAGES]
        refused = [fault for fault in faults if fault.kind not in OUTAGES]
        self._answered += len(outcomes) - len(faults)
        if refused and len(refused) >= _NEARLY_ALL * len(outcomes):
            self._refused_in_a_row.append(len(refused))
        elif outcomes:
            self._refused_in_a_row.clear()
        log = logging.getLogger(__name__)
        if failed:
            cause = client.describe(_commonest(failed))
            message = f"{len(failed)} of {len(outcomes)} requests to {self._base_url} failed: {cause}"
            others_answered = len(faults) < len(outcomes)
            if len(failed) > self._max_failed_share * len(outcomes) and not (one_prompt and others_answered):
                advice = "Run the same command again when the server is back"
                if others_answered:
                    advice += "; if only these questions keep failing, raise max_failed_share"
                raise UserError(f"{message}. {advice}")
            log.warning("%s; they count as missing", message)
        if refused:
            fault = _commonest(refused)
            cause = client.describe(fault)
            if self._refuses_nearly_all() and not one_prompt:
                advice = "Serve it with a longer context" if fault.kind is Kind.TOO_LONG else "Use another judge"
                raise UserError(f"{self._base_url} answers almost no question: {cause}. {advice}, or change the data")
            log.warning("%d of %d questions count as missing: %s", len(refused), len(outcomes), cause)

    def _refuses_nearly_all(self) -> bool:
        """One bad prompt can fill a batch, so a server that has been answering gets several batches' grace."""
        refused = sum(self._refused_in_a_row)
        from_the_start = refused >= _NEARLY_ALL * (refused + self._answered)
        return refused >= _FAIR_NUMBER and (from_the_start or len(self._refused_in_a_row) >= _BATCHES_IN_A_ROW)


def _commonest(faults: Sequence[Fault]) -> Fault:
    [(kind, _)] = Counter(fault.kind for fault in faults).most_common(1)
    return next(fault for fault in faults if fault.kind is kind)
