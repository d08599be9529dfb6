"""One question's way to a server: retries, changes to refused parameters, and a concurrency that adapts."""

import asyncio
import json
import logging
import random
from collections.abc import Mapping
from typing import Any, NamedTuple

from softrl_jax.errors import UserError
from softrl_jax.verifiers.server_protocol import (
    OUTAGES,
    OVERLOADS,
    RETRIED,
    Change,
    Fault,
    Kind,
    Reply,
    read_response,
    read_usage,
    remedy,
    token_limit,
)
from softrl_jax.verifiers.usage import Budget, Meter, Usage, tokens_in

KEY_VARIABLE = "SOFTRL_API_KEY"  # Not OPENAI_API_KEY, which would be sent to whatever server a config names.
_FIRST_WAIT = 0.5  # Seconds.
_LONGEST_WAIT = 8.0
_LONGEST_NAMED_WAIT = 120.0
_PROBE = "Reply with the word Yes."
_BUDGET_POLL = 0.01  # Seconds. A meter may serve several event loops, so none of them can be woken.
_UNLIMITED_REPLY = 4096  # The tokens reserved for a reply that has no limit.


class Limits(NamedTuple):
    concurrency: int
    retries: int
    timeout: float


class Account(NamedTuple):
    key: str
    key_variable: str  # Where the key came from.
    meter: Meter
    budget: Budget


class Throttle:
    """How many requests may be in flight: cut when the server is overloaded, and raised as it answers."""

    def __init__(self, most: int) -> None:
        self.limit = float(most)
        self.in_flight = 0
        self.cuts = 0
        self._most = most
        self._queue = asyncio.Lock()  # Fair, so only the first in line watches for a place.
        self._left = asyncio.Event()

    async def __aenter__(self) -> None:
        async with self._queue:
            while self.in_flight >= int(self.limit):
                self._left.clear()
                await self._left.wait()
            self.in_flight += 1

    async def __aexit__(self, *_: object) -> None:
        self.in_flight -= 1
        self._left.set()

    def grow(self) -> None:
        """Over a full round of replies, this adds one place or a tenth, whichever is more."""
        self.limit = min(self._most, self.limit + max(1 / self.limit, 0.1))

    def cut(self, factor: int, cuts_when_sent: int) -> None:
        """Requests that were in flight together tell of one overload, so only the first of them cuts."""
        if cuts_when_sent == self.cuts:
            self.limit = max(1.0, min(self.limit, self.in_flight) / factor)
            self.cuts += 1


class Attempt(NamedTuple):
    outcome: list[Reply] | Fault
    crowded: bool  # Whether our other requests may have been what overloaded the server.


class Client:
    """Lives in one event loop. `parameters` is the request without its messages and `n`."""

    def __init__(self, base_url: str, account: Account, parameters: Mapping[str, Any], limits: Limits) -> None:
        import httpx2

        self._url = f"{base_url}/chat/completions"
        self._account = account
        self._key = account.key
        self._parameters = dict(parameters)
        self._limits = limits
        self._http = httpx2.AsyncClient(
            headers={"Authorization": f"Bearer {self._key or 'none'}", "Content-Type": "application/json"},
            timeout=None,  # Its own limit is for each read, which a trickling server never reaches.
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=limits.concurrency),
            follow_redirects=True,
        )
        self._questions = asyncio.Semaphore(limits.concurrency)
        self._throttle = Throttle(limits.concurrency)
        self._jitter = random.Random()
        self._takes_n = True
        self._has_answered = False
        self._failures_in_a_row = 0
        self._lone_timeouts_in_a_row = 0
        self._outage: Fault | None = None
        self.lasting_error: str | None = None

    async def close(self) -> None:
        await self._http.aclose()

    def forget_failures(self) -> None:
        self._failures_in_a_row = 0
        self._lone_timeouts_in_a_row = 0
        self._outage = None

    def describe(self, fault: Fault) -> str:
        detail = fault.detail.replace(self._key, "***") if self._key else fault.detail  # Servers echo keys.
        return f"{fault.kind.value} ({detail[:300]})"

    async def sample(self, question: str, choices: int) -> list[Reply] | Fault:
        """`choices` replies, or what prevented them. Raises UserError for a fault that every question would meet."""
        async with self._questions:
            outcome = await self._sample(question, choices)
            if not isinstance(outcome, Fault):
                return outcome
            if outcome.kind is Kind.REFUSED and not self._has_answered:
                # Only a question that nothing could object to tells a bad parameter from a bad prompt.
                probe = await self._sample(_PROBE, choices)
                if isinstance(probe, Fault) and probe.kind is Kind.REFUSED:
                    raise self._stop(probe, "Change the judge's settings or its extra_body")
            if outcome.kind in OUTAGES:
                self._failures_in_a_row += 1
                if self._failures_in_a_row >= 2 * self._limits.concurrency:
                    self._outage = outcome  # Waiting out every question's retries would take hours.
            return outcome

    async def _sample(self, question: str, choices: int) -> list[Reply] | Fault:
        replies: list[Reply] = []
        left_out: set[str] = set()
        failures = 0
        # At temperature 0 all choices are one, and vLLM refuses n > 1. Some servers ignore n, hence the loop.
        while len(replies) < (wanted := 1 if self._parameters.get("temperature") == 0 else choices):
            request = {name: value for name, value in self._parameters.items() if name not in left_out}
            request["messages"] = [{"role": "user", "content": question}]
            if self._takes_n and wanted - len(replies) > 1:
                request["n"] = wanted - len(replies)
            outcome, crowded = await self._attempt(request)
            if not isinstance(outcome, Fault):
                replies += outcome
            elif change := remedy(outcome, request):
                if change.for_all:
                    self._apply(change, outcome)
                else:
                    left_out.add(change.parameter)
            elif outcome.kind not in RETRIED or failures >= self._limits.retries or self._outage:
                return outcome
            else:
                await asyncio.sleep(self._wait(outcome, failures))
                # An overload of our own making costs no retry. That ends, since the throttle comes down to one.
                if not (crowded and outcome.kind in OVERLOADS):
                    failures += 1
        return replies[:wanted] * (choices // wanted)

    async def _attempt(self, request: Mapping[str, Any]) -> Attempt:
        throttle = self._throttle
        async with throttle:
            if self.lasting_error:
                raise UserError(self.lasting_error)
            if self._outage:
                return Attempt(self._outage, crowded=False)
            cuts_when_sent = throttle.cuts
            crowded = throttle.in_flight > 1
            outcome = await self._post_within_budget(request)
            crowded = crowded or throttle.in_flight > 1
            if not isinstance(outcome, Fault):
                self._has_answered = True
                self.forget_failures()
                throttle.grow()
            elif advice := self._advice(outcome.kind):
                raise self._stop(outcome, advice)
            elif outcome.kind is Kind.BUSY:
                throttle.cut(2, cuts_when_sent)
            elif outcome.kind is Kind.TIMEOUT:
                throttle.cut(4, cuts_when_sent)  # Deeper, since each round of timeouts takes minutes.
                if not crowded:
                    self._lone_timeouts_in_a_row += 1
                if self._lone_timeouts_in_a_row > self._limits.retries + 1:  # More than one question accounts for.
                    self._outage = outcome
            return Attempt(outcome, crowded)

    async def _post_within_budget(self, request: Mapping[str, Any]) -> list[Reply] | Fault:
        meter = self._account.meter
        reply_tokens = request.get("n", 1) * (token_limit(request) or _UNLIMITED_REPLY)
        most = _unanswered(request)._replace(completion_tokens=reply_tokens)
        while not meter.reserve(most, self._account.budget):
            await asyncio.sleep(_BUDGET_POLL)
        used = Usage()
        try:
            outcome, used = await self._post(request)
        except asyncio.CancelledError:
            used = _unanswered(request)
            raise
        finally:
            meter.charge(most, used)
        return outcome

    async def _post(self, request: Mapping[str, Any]) -> tuple[list[Reply] | Fault, Usage]:
        import httpx2

        try:
            async with asyncio.timeout(self._limits.timeout):
                response = await self._http.post(self._url, content=json.dumps(request))
        except TimeoutError:
            return Fault(Kind.TIMEOUT, f"timed out after {self._limits.timeout:g} s"), _unanswered(request)
        except httpx2.RequestError as error:
            detail = f"{type(error).__name__}: {error}"
            if "[SSL: CERTIFICATE_VERIFY_FAILED]" in detail or "[SSL: WRONG_VERSION_NUMBER]" in detail:
                raise self._stop(Fault(Kind.ADDRESS, detail), "Check https in base_url, and SSL_CERT_FILE") from None
            # A server whose backlog is full drops the connections that it has no room for.
            dropped = isinstance(error, httpx2.ReadError | httpx2.WriteError | httpx2.RemoteProtocolError)
            return Fault(Kind.BUSY if dropped else Kind.BROKEN, detail), Usage()
        outcome = read_response(response.status_code, response.headers, response.text)
        return outcome, read_usage(response.text, request["messages"][0]["content"])

    def _wait(self, fault: Fault, failures: int) -> float:
        if fault.retry_after:
            return min(fault.retry_after, _LONGEST_NAMED_WAIT)
        return min(_FIRST_WAIT * 2**failures, _LONGEST_WAIT) * self._jitter.uniform(0.75, 1)

    def _apply(self, change: Change, fault: Fault) -> None:
        """Every request in flight reports the same refusal, so a change may already have been made."""
        if change.parameter == "n":
            self._takes_n = False
        elif change.parameter in self._parameters:
            value = self._parameters.pop(change.parameter)
            if change.new_name:
                self._parameters[change.new_name] = value
            else:
                message = "using the server's default in place of %s=%s, which was %s"
                refusal = self.describe(fault._replace(kind=Kind.REFUSED))
                logging.getLogger(__name__).warning(message, change.parameter, value, refusal)

    def _advice(self, kind: Kind) -> str | None:
        """What the user can do about a fault that lasts; None for any other."""
        variable = self._account.key_variable
        return {
            Kind.KEY: f"Check the key in {variable}" if self._key else f"Put its key in {variable}",
            Kind.QUOTA: "Check its plan and billing",
            Kind.MODEL: f"Check the model's name, '{self._parameters['model']}'",
            Kind.ADDRESS: f"Check base_url, which usually ends in /v1, and the model '{self._parameters['model']}'",
        }.get(kind)

    def _stop(self, fault: Fault, advice: str) -> UserError:
        self.lasting_error = f"{self._url}: {self.describe(fault)}. {advice}"
        return UserError(self.lasting_error)


def _unanswered(request: Mapping[str, Any]) -> Usage:
    """A server may well charge for a request that we stopped waiting for."""
    return Usage(1, estimated_tokens=tokens_in(request["messages"][0]["content"]))
