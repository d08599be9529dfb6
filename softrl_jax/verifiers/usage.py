"""What a server's judge has used, and the budget that stops it."""

import math
import threading
from collections.abc import Callable
from typing import NamedTuple

from softrl_jax.errors import UserError
from softrl_jax.runtime.hosts import from_each_host, host_count

_BYTES_PER_TOKEN = 4


class Usage(NamedTuple):
    requests: int = 0
    prompt_tokens: int = 0  # As the server reported them.
    completion_tokens: int = 0
    estimated_tokens: int = 0  # Of the requests for which it reported none.

    @property
    def tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens + self.estimated_tokens

    def plus(self, other: Usage, times: int = 1) -> Usage:
        return Usage(*(mine + times * theirs for mine, theirs in zip(self, other, strict=True)))

    def minus(self, other: Usage) -> Usage:
        return self.plus(other, -1)

    def metrics(self) -> dict[str, float]:
        """Tokens that the server did not report are unknown, and not 0."""
        found = {f"judge_{name}": float(value) for name, value in self._asdict().items()}
        if not self.estimated_tokens:
            del found["judge_estimated_tokens"]
        elif self.estimated_tokens == self.tokens:
            found |= {"judge_prompt_tokens": math.nan, "judge_completion_tokens": math.nan}
        return found

    def describe(self) -> str:
        estimated = f" ({self.estimated_tokens:,} estimated, as the server did not report them)"
        return f"{self.requests:,} requests and {self.tokens:,} tokens{estimated if self.estimated_tokens else ''}"


def tokens_in(text: str) -> int:
    """A guess, as a server's tokenizer is unknown."""
    return math.ceil(len(text.encode(errors="replace")) / _BYTES_PER_TOKEN)


class BudgetSpent(UserError):
    """A question needs a request that the budget does not allow."""


class Budget(NamedTuple):
    requests: float | None = None
    tokens: float | None = None

    def reached_by(self, usage: Usage) -> str | None:
        """The limit that `usage` has reached, if any."""
        if self.requests is not None and usage.requests >= self.requests:
            return f"budget_requests is {self.requests:,.0f}"
        if self.tokens is not None and usage.tokens >= self.tokens:
            return f"budget_tokens is {self.tokens:,.0f}"
        return None


class MeterState(NamedTuple):
    """The state of a `Meter`, as a run keeps it."""

    usage: Usage
    stopped: bool  # By the budget.
    settled: bool  # No earlier state need be kept.


class Meter:
    """Servers' threads reserve and charge requests, and the main thread settles them with the other hosts.

    `record` is called at each change, and never twice at once.
    """

    def __init__(self, spent: Usage | None = None, record: Callable[[MeterState], None] = lambda state: None) -> None:
        self._record = record
        self._hosts = host_count()
        self._lock = threading.Lock()
        self._settled = spent or Usage()  # By all hosts.
        self._own = Usage()  # By this host, since then.
        self._reserved = Usage()  # The most that its requests in flight can use.
        self._logged = self._settled
        self._stopped = False

    @property
    def spent(self) -> Usage:
        with self._lock:
            return self._settled.plus(self._own)

    def reserve(self, most: Usage, budget: Budget) -> bool:
        """Whether a request may be sent now. If not, that depends on those in flight, and the caller asks again.

        So a budget is passed by at most one request a host, and no reply that is being paid for is abandoned.
        """
        with self._lock:
            # The other hosts are taken to spend as this one does, which gives each an equal part of what is left.
            limit = budget.reached_by(self._settled.plus(self._own.plus(self._reserved), self._hosts))
            if not limit:
                self._reserved = self._reserved.plus(most)
                return True
            if self._reserved.requests:
                return False
        raise BudgetSpent(limit)

    def charge(self, most: Usage, used: Usage) -> None:
        """Ends the reservation of `most`."""
        with self._lock:
            self._reserved = self._reserved.minus(most)
            self._own = self._own.plus(used)
            if used.requests:
                self._record(MeterState(self._settled.plus(self._own), self._stopped, settled=False))

    def settle(self, stopped: bool = False) -> None:
        """Every host calls this."""
        mine = self._own
        shares = from_each_host(mine) if self._hosts > 1 else [mine]
        with self._lock:
            self._own = self._own.minus(mine)
            for share in shares:
                self._settled = self._settled.plus(share)
            self._stopped = stopped
            self._record(MeterState(self._settled.plus(self._own), stopped, settled=True))

    def take_unlogged(self) -> Usage:
        """What has been settled since the last call."""
        unlogged = self._settled.minus(self._logged)
        self._logged = self._settled
        return unlogged
