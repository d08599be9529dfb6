"""The scripts in examples/, at toy size. tests/jobs/test_own_puzzles.py runs the one on puzzles."""

import subprocess
import sys

import pytest

from tests.support import ROOT


def output_of(script, model, mock, folder):
    flags = f"--model={model}", f"--base_url={mock.url}", "--judge=judge", f"--workdir={folder}", "--toy"
    done = subprocess.run([sys.executable, f"examples/{script}", *flags], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


@pytest.mark.slow
def test_a_rubric_judge_with_a_penalty_and_a_sweep(tiny_model, mock, tmp_path):
    rows = [line.split() for line in output_of("rubric_sweep.py", tiny_model, mock, tmp_path).splitlines()[-4:]]
    assert [row[0] for row in rows] == ["start", *(f"learning_rate={rate}" for rate in (1e-6, 3e-6, 1e-5))]
    assert all(0.1 < float(row[2]) < 0.2 for row in rows)  # All Yes gives (3 + 2 - 4) / 5, less the penalty.


def test_the_checklist_reward_in_trls_trainer(tiny_model, mock, tmp_path):
    mock.reply = lambda question: "Yes" if "Is it about" in question else "No"
    reward = float(output_of("checklist_in_trl.py", tiny_model, mock, tmp_path).rpartition("[")[2].strip("]\n"))
    assert 0.25 <= reward <= 0.5 and len(mock.requests) >= 8  # Half of each checklist, and 0 for a blank response.
