"""What transformers 4 needs to find in an export. That version 5 computes the same is in test_families.py."""

import json
import logging

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import transformers
from safetensors.numpy import load_file

from softrl_jax.errors import UserError
from softrl_jax.models import export, export_weights, stored
from softrl_jax.models.architectures import translate
from softrl_jax.models.decoder import Decoder
from softrl_jax.models.huggingface import Pretrained
from softrl_jax.runtime.mesh import make_mesh
from tests.models.support import LINEAR, LLAMA3, LONGROPE, YARN
from tests.support import byte_tokenizer

SIZES = {"vocab_size": 264, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 4, "eos_token_id": 256}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "bos_token_id": None, "pad_token_id": None}
OLDER_SETTINGS = {
    "llama": {"rope_theta": 5e5, "rope_scaling": LLAMA3},
    "qwen2": {"rope_theta": 1e6, "use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1},
    "qwen3": {"rope_theta": 1e6, "rope_scaling": LINEAR},
    "cohere2": {"rope_theta": 5e4, "sliding_window": 4, "sliding_window_pattern": 2},
    "gemma3_text": {
        "rope_theta": 2e6,
        "rope_local_base_freq": 50.0,
        "rope_scaling": LINEAR,
        "sliding_window_pattern": 3,
    },
    "mistral": {"rope_theta": 1e6, "rope_scaling": None, "sliding_window": None},
    "smollm3": {"rope_theta": 5e6, "rope_scaling": YARN, "no_rope_layers": [1, 0, 1, 1]},
    "olmo3": {"rope_theta": 5e5, "rope_scaling": YARN},
    "phi3": {
        "rope_theta": 2e4,
        "rope_scaling": LONGROPE,
        "head_dim": 8,
        "hidden_size": 16,
        "partial_rotary_factor": 0.75,
        "original_max_position_embeddings": 64,
    },
    "qwen3_moe": {"rope_theta": 1e6, "num_experts": 16},
}


def exported(folder, tokenizer=None, generation=None, writes=True):
    config = transformers.LlamaConfig(**SIZES, dtype="bfloat16")
    model = Pretrained("", config, tokenizer or byte_tokenizer(), generation or {})
    shapes = jax.eval_shape(Decoder(model.architecture).random_variables, jax.random.key(0))
    model.export(jax.tree.map(lambda leaf: np.ones(leaf.shape, leaf.dtype), shapes), folder, writes)
    return {path.name: json.loads(path.read_text()) for path in folder.glob("*.json")}


@pytest.mark.parametrize("family", OLDER_SETTINGS)
def test_a_config_says_the_same_in_both_versions_words(family, tmp_path):
    older = OLDER_SETTINGS[family]
    config = transformers.AutoConfig.for_model(family, **SIZES | json.loads(json.dumps(older)))
    export.write_config(config, config.tie_word_embeddings, tmp_path)
    written = json.loads((tmp_path / "config.json").read_text())
    assert {key: written[key] for key in older} == older
    assert translate(transformers.AutoConfig.from_pretrained(tmp_path)) == translate(config)
    del written["rope_parameters"]
    written.pop("layer_types", None)
    assert translate(transformers.AutoConfig.for_model(**written)) == translate(config)


def test_a_model_without_files_is_float32_and_stops_at_the_end_of_a_turn(tmp_path):
    tokenizer = byte_tokenizer("{% for m in messages %}{{ m.content }}<end>{% endfor %}", ["<end>"])
    files = exported(tmp_path, tokenizer, {"_from_model_config": True, "top_k": 7})
    assert files["generation_config.json"] == {"eos_token_id": [256, 257], "top_k": 7}
    assert files["config.json"]["torch_dtype"] == files["config.json"]["dtype"] == "float32"
    assert files["config.json"]["architectures"] == ["LlamaForCausalLM"]


def test_a_tokenizer_is_written_as_both_versions_read_it(tmp_path):
    templates = {"default": "{{ image_token }}", "tool_use": "{{ tools }}"}
    tokenizer = byte_tokenizer(templates, extra_special_tokens=["<a>"], image_token="<image>", padding_side="left")
    settings = exported(tmp_path, tokenizer)["tokenizer_config.json"]
    assert settings["tokenizer_class"] == "PreTrainedTokenizerFast"
    assert settings["additional_special_tokens"] == ["<a>"]
    assert settings["extra_special_tokens"] == {"image_token": "<image>"}
    assert "token_type_ids" not in settings["model_input_names"]
    reloaded = transformers.AutoTokenizer.from_pretrained(tmp_path)
    for name in ("chat_template", "special_tokens_map", "all_special_ids", "padding_side"):
        assert getattr(reloaded, name) == getattr(tokenizer, name)
    assert reloaded.encode("an <a> <image>") == tokenizer.encode("an <a> <image>")


def test_shards_are_indexed(tmp_path, monkeypatch):
    monkeypatch.setattr(export_weights, "_SHARD_BYTES", 9000)
    index = exported(tmp_path)["model.safetensors.index.json"]
    assert set(index["weight_map"].values()) == {path.name for path in tmp_path.glob("*.safetensors")}
    weights = [tensor for path in tmp_path.glob("*.safetensors") for tensor in load_file(path).values()]
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in weights) > 18000


def test_an_export_touches_only_its_own_files(tmp_path):
    exported(tmp_path / "other host", writes=False)
    (tmp_path / "model").mkdir()
    (tmp_path / "model/notes.txt").write_text("mine")
    exported(tmp_path / "model")
    assert [path.name for path in tmp_path.iterdir()] == ["model"]
    assert (tmp_path / "model/notes.txt").read_text() == "mine"


def test_the_weights_are_as_readable_as_the_other_files(tmp_path):
    exported(tmp_path)
    assert len({path.stat().st_mode for path in tmp_path.iterdir()}) == 1


def checkpoint(folder, dtype, family="llama"):
    """A model with random weights, stored in `dtype`."""
    sizes = {key: value for key, value in SIZES.items() if family == "llama" or "intermediate" not in key}
    model = Pretrained("", transformers.AutoConfig.for_model(family, **sizes), byte_tokenizer(), {})
    shapes = jax.eval_shape(Decoder(model.architecture).random_variables, jax.random.key(0))
    rng = np.random.default_rng(0)
    model.export(jax.tree.map(lambda x: rng.normal(0, 0.1, x.shape).astype("float32"), shapes), folder, dtype=dtype)
    return Pretrained.open(str(folder))


def tensors_of(folder):
    return {name: x for path in folder.glob("*.safetensors") for name, x in load_file(path).items()}


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_untrained_weights_come_back_as_they_were_stored(dtype, tmp_path, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        patch.setattr(export_weights, "_SHARD_BYTES", 5000)
        model = checkpoint(tmp_path / "base", dtype)
    with caplog.at_level(logging.INFO, "softrl_jax"):
        model.export(model.load(make_mesh()), tmp_path / "export")
    before, after = tensors_of(tmp_path / "base"), tensors_of(tmp_path / "export")
    assert {name: x.tobytes() for name, x in before.items()} == {name: x.tobytes() for name, x in after.items()}
    assert json.loads((tmp_path / "export/config.json").read_text())["dtype"] == dtype
    assert (tmp_path / "export/model.safetensors.index.json").exists() and "export_dtype" not in caplog.text


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_rounding_keeps_a_tiny_change_on_average(dtype):
    base = np.random.default_rng(0).normal(0, 0.1, 2**21 + 5).astype(jnp.dtype(dtype)).astype("float32")
    trained = base + np.float32(1e-6)
    rounded = export_weights.round_stochastically(trained, dtype, 0).astype("float32")
    assert (rounded - base).mean() == pytest.approx(1e-6, rel=0.05)
    assert (trained.astype(jnp.dtype(dtype)).astype("float32") - base).mean() < 1e-7
    np.testing.assert_allclose(rounded, trained, rtol=float(jnp.finfo(dtype).eps), atol=1e-7)
    np.testing.assert_array_equal(export_weights.round_stochastically(trained, dtype, 0).astype("float32"), rounded)


def test_a_change_that_mostly_rounds_away_is_reported_and_float32_keeps_it(tmp_path, caplog):
    model = checkpoint(tmp_path / "base", "bfloat16")
    trained = jax.tree.map(lambda x: np.asarray(x) + np.float32(1e-6), model.load(make_mesh()))
    with caplog.at_level(logging.INFO, "softrl_jax"):
        model.export(trained, tmp_path / "narrow")
        model.export(trained, tmp_path / "exact", dtype="float32")
    assert caplog.text.count("model.export_dtype") == 1
    jax.tree.map(np.testing.assert_array_equal, Pretrained.open(str(tmp_path / "exact")).load(make_mesh()), trained)
    with pytest.raises(UserError, match="too large for float16"):
        model.export(jax.tree.map(lambda x: x * 1e7, trained), tmp_path / "overflowed", dtype="float16")


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_an_adapter_alone_is_merged_into_the_stored_weights(family, tmp_path, monkeypatch):
    monkeypatch.setattr(stored, "_BLOCK_VALUES", 50)
    model, rng = checkpoint(tmp_path / "base", "bfloat16", family), np.random.default_rng(1)
    params = model.load(make_mesh())["params"]
    shapes = jax.eval_shape(lambda: model.modules.new_adapter(2).initial(params, jax.random.key(0)))
    adapter = jax.tree.map(lambda x: rng.normal(size=x.shape).astype("float32"), shapes)
    model.export({"lora": adapter}, tmp_path / "export", dtype="float32")
    expected = jax.tree.map(np.asarray, params)
    for name, pair in adapter["layers"].items():
        expected["layers"][name]["weight"] = expected["layers"][name]["weight"] + pair["b"] @ pair["a"]
    merged = Pretrained.open(str(tmp_path / "export")).load(make_mesh())["params"]
    jax.tree.map(np.testing.assert_array_equal, merged, expected)


def test_a_slice_of_a_stored_tensor_is_read_in_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(stored, "_BLOCK_VALUES", 50)
    checkpoint(tmp_path, "bfloat16")
    tensor = max(stored.tensors_in(tmp_path / "model.safetensors"), key=lambda tensor: tensor.shape)
    index = slice(66, 132), slice(4, None)
    np.testing.assert_array_equal(tensor.read(index), tensors_of(tmp_path)[tensor.name][index].astype("float32"))
