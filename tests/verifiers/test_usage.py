"""What a server's judge is charged, what it is expected to cost, and its budget."""

import json
import math
import threading
from contextlib import closing

import pytest

from softrl_jax import UserError, verifiers
from softrl_jax.data.examples import Item
from softrl_jax.verifiers import remote_verifier, usage
from softrl_jax.verifiers.forecast import Forecast, Workload, forecast
from softrl_jax.verifiers.interface import Case
from softrl_jax.verifiers.remote_verifier import RemoteVerifier
from softrl_jax.verifiers.server_protocol import read_usage
from softrl_jax.verifiers.templates import questions
from softrl_jax.verifiers.usage import Budget, BudgetSpent, Meter, Usage

CASES = [Case(f"p{number}", "r", (Item("a"), Item("b"))) for number in range(20)]
CHOICES = [{"message": {"role": "assistant", "content": "Yes", "reasoning": "x" * 40}}]


def opened(mock, cache=None, **options):
    return closing(RemoteVerifier(verifiers.remote(mock.url, "judge", **options), cache))


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ({"usage": {"prompt_tokens": 19, "completion_tokens": 10, "total_tokens": 29}}, Usage(1, 19, 10)),
        ({"usage": {"prompt_tokens": 32, "completion_tokens": 9, "total_tokens": 135}}, Usage(1, 32, 103)),
        ({"choices": CHOICES}, Usage(1, estimated_tokens=2 + 1 + 10)),
        ({"choices": CHOICES, "usage": None}, Usage(1, estimated_tokens=13)),
        ({"choices": CHOICES, "usage": {"prompt_tokens": 0, "total_tokens": 0}}, Usage(1, estimated_tokens=13)),
        ({"choices": CHOICES, "usage": {"prompt_tokens": "a", "total_tokens": -1}}, Usage(1, estimated_tokens=13)),
        ({"error": {"message": "busy"}}, Usage()),
        ("Bad gateway", Usage()),
    ],
)
def test_usage_is_read_as_reported_and_otherwise_estimated(body, expected):
    assert read_usage(json.dumps(body), "12345678") == expected


def test_unreported_tokens_are_logged_as_unknown():
    assert Usage(2, 5, 7).metrics() == {"judge_requests": 2, "judge_prompt_tokens": 5, "judge_completion_tokens": 7}
    metrics = Usage(2, estimated_tokens=9).metrics()
    assert math.isnan(metrics["judge_prompt_tokens"]) and metrics["judge_estimated_tokens"] == 9


def test_repeats_refusals_and_cached_replies_cost_nothing(mock, tmp_path):
    mock.usage = {"prompt_tokens": 7, "completion_tokens": 3}
    mock.reply = lambda question: 429 if len(mock.requests) == 1 else "Yes"
    with opened(mock, tmp_path, concurrency=1) as verifier:
        verifier(CASES[:2] * 3, 0)
        assert verifier.meter.spent == Usage(4, 28, 12) and len(mock.requests) == 5
    with opened(mock, tmp_path, budget_requests=0) as verifier:
        assert verifier(CASES[:2], 0).votes.all() and verifier.meter.spent == Usage()


@pytest.mark.parametrize("budget", [{"budget_requests": 13}, {"budget_tokens": 1250}])
def test_concurrent_requests_stop_at_the_budget_and_all_are_kept(mock, tmp_path, budget):
    mock.usage = {"prompt_tokens": 60, "completion_tokens": 40}
    stop = pytest.raises(BudgetSpent, match="used 13 requests and 1,300 tokens: budget_")
    with opened(mock, tmp_path, max_new_tokens=200, **budget) as verifier, stop:
        verifier(CASES, 0)
    assert len(mock.requests) == 13
    with opened(mock, tmp_path, max_new_tokens=200) as verifier:
        assert verifier(CASES, 0).votes.all() and len(mock.requests) == 40


def test_a_token_budget_holds_where_the_server_reports_no_usage(mock):
    with opened(mock, budget_tokens=200) as verifier, pytest.raises(BudgetSpent, match="estimated"):
        verifier(CASES, 0)
    assert len(mock.requests) == 5  # Each is estimated at a little under 50 tokens.


def test_a_request_that_is_abandoned_is_charged(mock):
    arrived, released = threading.Event(), threading.Event()
    mock.reply = lambda question: arrived.set() or released.wait(10) and "Yes"
    with opened(mock, concurrency=1) as verifier:
        verifier.begin(CASES, whole=True)
        assert arrived.wait(10)
    released.set()
    assert verifier.meter.spent.requests == 1 and verifier.meter.spent.estimated_tokens


def test_hosts_share_what_is_left_of_a_budget(monkeypatch):
    monkeypatch.setattr(usage, "host_count", lambda: 2)
    monkeypatch.setattr(usage, "from_each_host", lambda mine: [mine, Usage(1)])
    meter = Meter(Usage(4))
    for _ in range(3):
        assert meter.reserve(Usage(1), Budget(requests=10))
        meter.charge(Usage(1), Usage(1))
    with pytest.raises(BudgetSpent):
        meter.reserve(Usage(1), Budget(requests=10))
    meter.settle()
    assert meter.spent == Usage(8) and meter.take_unlogged() == Usage(4) and meter.take_unlogged() == Usage()


@pytest.mark.parametrize("budget", [-1, "5", True, math.nan])
def test_a_budget_must_be_a_number(budget):
    with pytest.raises(UserError, match="0 or more"):
        verifiers.remote("http://localhost:8000/v1", "judge", budget_tokens=budget)


def test_the_forecast_scales_a_sample_up():
    judge = verifiers.remote("http://localhost:8000/v1", "judge", template="{response}{criterion}", votes=3)
    sample = [Case("p", "", (Item("x" * 40),)), Case("q", "", (Item("x" * 8),) * 2)]
    assert forecast(judge, Workload(sample, 100, 16)) == Forecast(150, 700, 700 + 150 * 16, 150 * 3 * 2048)


def test_each_question_is_written_once(mock, monkeypatch):
    written = []
    monkeypatch.setattr(remote_verifier, "questions", lambda *given: written.extend(given[1]) or questions(*given))
    with opened(mock) as verifier:
        verifier.begin(CASES[:2], whole=False)
        verifier.begin(CASES[:4], whole=True)
        verifier(CASES[:4], 0)
        assert written == CASES[:4] and len(mock.requests) == 8 and not verifier._begun
