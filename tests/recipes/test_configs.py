"""Config files, and the mistakes that can be made in a puzzle config."""

import pytest

from softrl_jax import cli
from softrl_jax.recipes import settings, sweep_config
from tests.puzzle_support import tiny_job, zebra
from tests.support import ROOT


@pytest.mark.parametrize("path", sorted((ROOT / "configs").glob("[a-z]*.py")), ids=lambda path: path.stem)
def test_every_config_loads_in_both_sizes(path):
    for size in ("", ":small"):
        config = cli.load_config(f"{path}{size}")[0]
        settings.check(config)
        assert config.is_locked and (config.recipe != "sweep" or len(sweep_config.members(config)) >= 6)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--config.grpo.stepz=3", "unknown config key 'grpo.stepz'; did you mean 'grpo.steps'?"),
        ("--config.grpo.steps=many", "takes int values"),
        ("--config.grpo.scale=std", "must be group or batch or none"),
        ("--config.reward.solve_weight=99", "between 0 and 1"),
        (
            "--config.reward.functions=solve,ordre",
            "order, cells, right, forced or FILE.py:NAME, not 'ordre'",
        ),
        ("--config.reward.functions=solve,solve", "two rewards named 'solve'"),
        ("--config.reward.functions=()", "one or more rewards"),
        ("--config.reward.functions=solve,absent.py:f", "cannot load absent.py:f"),
        ("--config.reward.weights=1,2,3", "must be 2 finite number(s)"),
        ("--config.reward.weights=0,0", "not all 0"),
        ("--config.reward.weights=a,b", "must be 2 finite number(s)"),
        ("--config.puzzles.task=chess", "must be zebra, sudoku or FILE.py:NAME"),
        ("--config.grpo.micro_batches=3", "grpo.prompts must be a multiple of 3"),
        ("--config.mesh.fsdp=2", "does not divide the 1 device"),
        ("--config.model.max_length=12", "too long for the model"),
        ("--config=soft_rlvr", "'instruct' command"),
        ("--config=mix_099:tiny", "not :tiny"),
    ],
)
def test_mistakes_end_in_one_line(command, tmp_path, flag, message):
    assert message in command(*zebra(tmp_path), flag)


def test_a_misspelt_key_in_a_config_file_is_refused(command, tmp_path):
    (tmp_path / "mine.py").write_text((ROOT / "configs/mix_099.py").read_text().replace("solve_weight", "solve_wieght"))
    assert "solve_wieght" in command("zebra", f"--config={tmp_path}/mine.py:small")


def test_without_weights_the_later_rewards_share_what_the_first_leaves():
    three = {"reward__functions": ("cells", "solve", "order"), "reward__solve_weight": 0.5}
    assert tiny_job(**three).mixture.weights == (0.5, 0.25, 0.25)
    assert tiny_job(**three, reward__weights=(1, 0, -2)).mixture.weights == (1, 0, -2)
    assert tiny_job(reward__functions=("order",), reward__solve_weight=0).mixture.weights == (1,)
