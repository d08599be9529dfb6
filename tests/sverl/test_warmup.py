"""A local verifier's warm-up, on a tiny testbed."""

import jax
import numpy as np
import pytest

from softrl_jax.models.huggingface import Pretrained
from softrl_jax.sverl import warmup
from tests.recipes.test_instruct import run
from tests.support import TINY_INSTRUCT, flags_of, series


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_a_shallow_verifier_is_trained_and_the_policy_keeps_its_layers(tmp_path, monkeypatch, lora_rank):
    verifiers, scorer = [], warmup.WarmedUpChecklist.scorer

    def watched(self, setup, verifier_for, gold):
        verifiers.append(verifier_for({}))
        return scorer(self, setup, verifier_for, gold)

    monkeypatch.setattr(warmup.WarmedUpChecklist, "scorer", watched)
    changes = {"testbed.layers": 2, "model.lora_rank": lora_rank, "cache_dir": str(tmp_path / "cache")}
    run("soft_rlvr", tmp_path / "cut", changes | {"warmup.depth": 1, "grpo.steps": 1})
    assert len(Pretrained.open(str(tmp_path / "cut/model")).architecture.layers) == 2
    assert np.isfinite(series(tmp_path / "cut", "grpo", "reward")).all()
    run("soft_rlvr", tmp_path / "whole", changes | {"grpo.steps": 0})  # The cache must not give it the cut one.
    for verifier, depth in zip(verifiers, (1, 2), strict=True):
        assert len(verifier.lm.model.config.layers) == depth
        stacked = jax.tree.leaves([collection["layers"] for collection in verifier.variables.values()])
        assert {len(leaf) for leaf in stacked} == {depth}


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("soft_rlvr", {"warmup.depth": 2}, "the verifier's model has 1 layers"),
        ("soft_rlvr", {"warmup.depth": 1, "warmup.shared": True}, "must be 0 where the policy shares"),
        ("soft_sverl", {"warmup.depth": 1}, "must be 0 where the policy shares"),
    ],
)
def test_a_depth_that_cannot_be_had_is_refused_before_anything_is_written(command, tmp_path, name, changes, message):
    assert message in command("instruct", *flags_of(name, TINY_INSTRUCT, tmp_path / "run", changes))
    assert not (tmp_path / "run").exists()
