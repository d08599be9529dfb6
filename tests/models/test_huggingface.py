import json
import shutil

import numpy as np
import pytest
import transformers
from safetensors.numpy import load_file, save_file

from softrl_jax import UserError, generate
from softrl_jax.models.huggingface import Pretrained
from softrl_jax.policy.chat import Chat
from softrl_jax.runtime.mesh import make_mesh
from tests.models.support import our_logits, their_logits

torch = pytest.importorskip("torch")
HEAD, EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_real_models_match_transformers(name):
    pretrained, text = Pretrained.open(name), "The capital of France is"
    tokenizer, theirs = pretrained.tokenizer, transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    if tokenizer.chat_template:
        ids = tokenizer.apply_chat_template([{"role": "user", "content": text}], add_generation_prompt=True)[
            "input_ids"
        ]
    else:
        ids = tokenizer(text)["input_ids"]
    chat = Chat(tokenizer, pretrained.stop_ids)
    assert chat.encode([text]) == chat.encode_plain([text]) == [ids]
    ours = our_logits(pretrained, pretrained.load(make_mesh()), np.array([ids]), 2)
    np.testing.assert_allclose(ours, their_logits(theirs, [ids], 2), atol=1e-3)
    expected = theirs.generate(torch.tensor([ids]), max_new_tokens=12, do_sample=False)[0, len(ids) :]
    assert generate(name, [text], max_new_tokens=12, dtype="float32") == [
        tokenizer.decode(expected, skip_special_tokens=True)
    ]


def edited(tiny_model, tmp_path, file, **changes):
    folder = shutil.copytree(tiny_model, tmp_path / "edited")
    (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | changes))
    return str(folder)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "gpt_oss"}, "'gpt_oss' is not supported"),
        ({"rope_parameters": {"rope_type": "proportional", "rope_theta": 1e4}}, "rope_type = 'proportional'"),
        ({"hidden_act": "relu"}, "hidden_act = 'relu'"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"num_hidden_layers": 2}, "lacks weights: model.layers.1"),
        ({"intermediate_size": 8}, "has shape"),
        ({"vocab_size": 99}, "has shape"),
        ({"attention_bias": True}, "lacks weights.*attention_bias"),
        ({"hidden_size": "wide"}, "refuses the config.json"),
    ],
)
def test_unsupported_models_are_refused_by_name(tiny_model, tmp_path, changes, named):
    with pytest.raises(UserError, match=named):
        Pretrained.open(edited(tiny_model, tmp_path, "config.json", **changes)).load(make_mesh())


def with_tensors(tiny_model, tmp_path, change, **config):
    """A copy of the model, with the tensors that `change` gives for the stored ones. None removes one."""
    folder = edited(tiny_model, tmp_path, "config.json", **config)
    stored = load_file(f"{folder}/model.safetensors")
    tensors = {name: tensor for name, tensor in (stored | change(stored)).items() if tensor is not None}
    save_file(tensors, f"{folder}/model.safetensors", metadata={"format": "pt"})
    return folder


@pytest.mark.parametrize(
    ("tensors", "named"),
    [
        ({"model.extra.weight": np.zeros(2)}, "unknown weights: model.extra.weight"),
        ({"model.layers.0.self_attn.q_proj.bias": np.ones(16)}, "unknown weights.*attention_bias"),
        ({HEAD: None}, "lacks weights: lm_head.weight.*tie_word_embeddings"),
        ({"model.norm.weight": np.ones(16, np.int8)}, "stored as I8"),
    ],
)
def test_tensors_that_disagree_with_the_config_are_refused(tiny_model, tmp_path, tensors, named):
    with pytest.raises(UserError, match=named):
        Pretrained.open(with_tensors(tiny_model, tmp_path, lambda stored: tensors)).load(make_mesh())


@pytest.mark.parametrize(
    ("change", "tied"),
    [
        (lambda stored: {}, False),
        (lambda stored: {HEAD: stored[EMBEDDING].copy()}, True),
        (lambda stored: {HEAD: None}, True),
        (lambda stored: {EMBEDDING: None}, True),
    ],
)
def test_a_head_is_tied_as_transformers_ties_it(tiny_model, tmp_path, change, tied):
    folder = with_tensors(tiny_model, tmp_path, change, tie_word_embeddings=True)
    pretrained, ids = Pretrained.open(folder), np.arange(3, 9)[None]
    variables = pretrained.load(make_mesh())
    theirs = their_logits(transformers.AutoModelForCausalLM.from_pretrained(folder), ids, 2)
    np.testing.assert_allclose(our_logits(pretrained, variables, ids, 2), theirs, atol=1e-4)
    pretrained.export(variables, tmp_path / "export")
    assert json.loads((tmp_path / "export/config.json").read_text())["tie_word_embeddings"] is tied


@pytest.mark.parametrize(
    ("file", "text", "named"),
    [
        ("config.json", "{", "cannot read.*config.json"),
        ("generation_config.json", "[]", "JSON object"),
        ("tokenizer.json", "{", "cannot read the tokenizer"),
        ("model.safetensors", "cut", "whole safetensors"),
        ("adapter_config.json", "{}", "PEFT adapter"),
    ],
)
def test_a_damaged_folder_is_refused_in_one_line(tiny_model, tmp_path, file, text, named):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    (folder / file).write_text(text)
    with pytest.raises(UserError, match=named) as refusal:
        Pretrained.open(str(folder)).load(make_mesh())
    assert "\n" not in str(refusal.value)


def test_files_are_those_that_decide_the_models_behaviour(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text("{{ tools }}")
    index = {"weight_map": dict.fromkeys(load_file(folder / "model.safetensors"), "part.safetensors")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    unsharded = {path for path in folder.rglob("*.*") if "index" not in path.name}
    assert set(Pretrained.open(str(folder)).files()) == unsharded
    (folder / "model.safetensors").rename(folder / "part.safetensors")
    sharded = set(folder.rglob("*.*"))
    (folder / "results.json").write_text("{}")
    assert set(Pretrained.open(str(folder)).files()) == sharded
    (folder / "part.safetensors").unlink()
    with pytest.raises(UserError, match="lacks part.safetensors"):
        Pretrained.open(str(folder)).files()


def test_missing_and_gated_models_say_so(tmp_path, monkeypatch):
    import huggingface_hub

    with pytest.raises(UserError, match="no model folder"):
        Pretrained.open(str(tmp_path / "absent"))

    def refuse(*arguments, **options):
        raise huggingface_hub.errors.GatedRepoError.__new__(huggingface_hub.errors.GatedRepoError)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", refuse)
    with pytest.raises(UserError, match="gated.*HF_TOKEN"):
        Pretrained.open("some/model")


def test_every_eos_id_of_the_generation_config_is_a_stop_id(tiny_model, tmp_path):
    assert Pretrained.open(edited(tiny_model, tmp_path, "generation_config.json", eos_token_id=[3, 2])).stop_ids == (
        0,
        2,
        3,
    )
