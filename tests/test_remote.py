"""The remote verifier and the checklist writer, against servers on loopback."""

import json
import os
import socket
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from softrl_jax.errors import UserError
from softrl_jax.objectives.checklist import FAILED, INVALID, NO, YES
from softrl_jax.verification.checklists import read_checklists
from softrl_jax.verification.interface import Case, Item
from softrl_jax.verification.remote import RemoteVerifier
from softrl_jax.verification.server import Server
from softrl_jax.verification.templates import TEMPLATES
from tests.support import TINY_INSTRUCT, flags_of, rows_of, series, write_rows


class Handler(BaseHTTPRequestHandler):
    """Replies with what `server.reply` gives for the question: a status, "slow", or the content."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append((request, self.headers["Authorization"]))
        reply = self.server.reply(request["messages"][0]["content"])
        if reply == "slow":
            return time.sleep(1.5)
        choice = {"message": {"role": "assistant", "content": reply}, "finish_reason": "stop" if reply else "length"}
        body = {"choices": [choice] * min(request.get("n", 1), self.server.most_choices)}
        if isinstance(reply, int):
            body = {"error": {"message": f"refused {self.headers['Authorization']}"}}
        self.send_response(reply if isinstance(reply, int) else 200)
        self.send_header("Content-Type", "application/json")
        self.send_header("retry-after-ms", "1")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())
        return None

    def log_message(self, *arguments):
        pass


@pytest.fixture
def mock(tmp_path, monkeypatch):
    monkeypatch.setenv("SOFTRL_CACHE", str(tmp_path / "cache"))
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.requests, server.most_choices, server.reply = [], 99, lambda question: "Yes"
    server.url = f"http://127.0.0.1:{server.server_port}/v1"
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def judge(url, tmp_path, criteria, model="judge", max_tokens=64, temperature=1.0, **options):
    server = Server(
        url, model, tmp_path / "replies", max_tokens, temperature, **{"retries": 2, "timeout": 1.0, **options}
    )
    return (
        RemoteVerifier(server, TEMPLATES["direct"], direct=True)([Case("p", "r", tuple(map(Item, criteria)))], 0)
        .votes[0]
        .tolist()
    )


@pytest.mark.parametrize("fault", [429, 500, "slow"])
def test_passing_faults_are_retried(mock, tmp_path, fault):
    mock.reply = lambda question: fault if len(mock.requests) == 1 else "No"
    assert judge(mock.url, tmp_path, ["a"]) == [[NO]] and len(mock.requests) == 2


def test_null_content_is_invalid_and_a_lasting_fault_is_missing_and_not_cached(mock, tmp_path):
    mock.reply = lambda question: 500 if "broken" in question else None if "null" in question else "Yes"
    assert judge(mock.url, tmp_path, ["null", "broken", *"abc"]) == [[INVALID], [FAILED], [YES], [YES], [YES]]
    assert len(mock.requests) == 4 + 3
    mock.reply = lambda question: "No"
    assert judge(mock.url, tmp_path, ["broken", "a"]) == [[NO], [YES]]


def test_the_cache_is_keyed_on_all_that_affects_a_verdict(mock, tmp_path):
    for options in ({}, {}, {"model": "other"}, {"max_tokens": 9}, {"temperature": 0.5}, {"choices": 2}):
        judge(mock.url, tmp_path, ["a", "a"], **options)
    judge(mock.url + "/elsewhere", tmp_path, ["a"])
    assert len(mock.requests) == 6


def test_votes_come_whole_from_servers_that_refuse_or_ignore_n(mock, tmp_path):
    assert (
        judge(mock.url, tmp_path, ["a"], choices=3, temperature=0.0) == [[YES] * 3] and "n" not in mock.requests[0][0]
    )
    mock.most_choices = 1
    assert judge(mock.url, tmp_path, ["a"], choices=3) == [[YES] * 3] and len(mock.requests) == 4


def test_requests_are_concurrent(mock, tmp_path):
    barrier = threading.Barrier(4, timeout=20)
    mock.reply = lambda question: barrier.wait() * "" + "Yes"
    assert judge(mock.url, tmp_path, "abcd", timeout=30) == [[YES]] * 4


def test_an_outage_is_given_up_on_early_and_no_other_key_is_sent(mock, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "for-another-service")
    mock.reply = lambda question: 503
    with pytest.raises(UserError, match="200 of 200 requests"):
        judge(mock.url, tmp_path, map(str, range(200)), concurrency=2)
    assert len(mock.requests) < 30 and {key for _, key in mock.requests} == {"Bearer none"}


def test_an_outage_saves_stops_and_resumes_and_the_key_is_written_nowhere(
    mock, command, tiny_model, tmp_path, monkeypatch, caplog
):
    monkeypatch.setenv("SOFTRL_API_KEY", "very-secret")
    (tmp_path / "sheet.csv").write_text(
        "Mine\nPrompt;Criterion\n" + "".join(f"{w};a\n{w};b\n" for w in ("ant", "bat", "cat"))
    )
    changes = {
        "model.name": tiny_model,
        "data.source": tmp_path / "sheet.csv",
        "checkpoint_every": 0,
        "warmup.steps": 0,
    }
    changes |= {
        "verifier.kind": "remote",
        "verifier.model": "judge",
        "verifier.server.base_url": mock.url,
        "grpo.micro_batches": 2,
    }
    flags, metrics = flags_of("soft_rlvr", TINY_INSTRUCT, tmp_path / "run", changes), tmp_path / "run/metrics.jsonl"
    mock.reply = lambda question: 500 if metrics.exists() and '"step": 2' in metrics.read_text() else "Yes"
    error = command("instruct", *flags)
    assert "requests to" in error and "refused Bearer ***" in error and (tmp_path / "run/checkpoints/grpo/2").exists()
    mock.reply = lambda question: "Yes"
    assert command("instruct", *flags) is None
    assert series(tmp_path / "run", "grpo", "yes_rate") == [1] * 4 and mock.requests[0][1] == "Bearer very-secret"
    assert "very-secret" not in caplog.text
    assert not any(b"very-secret" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


def test_the_checklist_writer_resumes_and_keeps_edits(mock, command, tmp_path):
    data, out = (
        write_rows(tmp_path / "d.jsonl", [{"prompt": word} for word in ("ant", "bat", "cat")]),
        tmp_path / "c.jsonl",
    )
    flags = "checklists", f"--data={data}", f"--out={out}", "--model=writer", f"--base_url={mock.url}", "--batch_size=1"
    mock.reply = lambda question: 500 if "bat" in question else "Here:\n1. Short?\n2. Kind?"
    assert "failed" in command(*flags) and len(rows_of(out)) == 1
    out.write_text(out.read_text().replace("Kind?", "Mine?") + '{"prompt": "bat", "checklist": [{"te')
    mock.reply = lambda question: "Nothing" if "cat" in question else "1. New?"
    assert "listed nothing for 1 prompts" in command(*flags)
    out.write_text(out.read_text().rstrip())
    mock.reply = lambda question: "1. Late?"
    assert command(*flags, "--temperature=1") is None
    assert {key: [item.text for item in items] for key, items in read_checklists(out).items()} == {
        "ant": ["Short?", "Mine?"],
        "bat": ["New?"],
        "cat": ["Late?"],
    }


@pytest.mark.skipif(
    not os.environ.get("SOFTRL_TEST_SERVER"), reason="set SOFTRL_TEST_SERVER=1; it needs transformers[serving]"
)
def test_against_a_real_server(command, tmp_path):
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    process = subprocess.Popen(
        [Path(sys.executable).with_name("transformers"), "serve", "--host=127.0.0.1", f"--port={port}"]
    )
    try:
        for _ in range(120):
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            time.sleep(1)
        url, options = f"http://127.0.0.1:{port}/v1", {"timeout": 120, "concurrency": 1, "choices": 2}
        votes = judge(url, tmp_path, ["Is it short?", "Is it in French?"], model, max_tokens=8, **options)
        assert len(votes) == 2 and all(len(row) == 2 and FAILED not in row for row in votes)
        prompts = [
            {"prompt": text} for text in ("Write a haiku about rain.", "List three fruits.", "Explain tides briefly.")
        ]
        flags = (
            f"--data={write_rows(tmp_path / 'd.jsonl', prompts)}",
            f"--out={tmp_path}/c.jsonl",
            "--max_new_tokens=64",
        )
        error = command("checklists", *flags, f"--model={model}", f"--base_url={url}")
        assert (error is None or "listed nothing" in error) and read_checklists(tmp_path / "c.jsonl")
    finally:
        process.terminate()
        process.wait()
