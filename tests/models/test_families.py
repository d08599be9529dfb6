"""Each family computes what transformers does."""

import base64
import json

import jax
import numpy as np
import pytest
import tokenizers
import transformers
from safetensors.numpy import load_file

from softrl_jax import UserError
from softrl_jax.models import sizes, tokenizer_files
from softrl_jax.models.architectures import translate
from softrl_jax.models.decoder import Decoder
from softrl_jax.models.huggingface import Pretrained, read_config
from softrl_jax.models.rope import rope_of
from softrl_jax.policy.distribution import Sampling
from softrl_jax.policy.sampler import Prompts, sample
from softrl_jax.runtime.mesh import make_mesh
from tests.models.support import (
    FAMILIES,
    IDS,
    LONGROPE,
    YARN,
    config_for,
    model_class,
    our_logits,
    saved_model,
    their_logits,
)

torch = pytest.importorskip("torch")
# What these add to the others is a line or two of translation.
SLOW = ("qwen2", "gemma3_text", "ministral", "mistral3", "olmo2", "mixtral", "olmoe")


@pytest.mark.parametrize("family", [pytest.param(x, marks=[pytest.mark.slow] if x in SLOW else []) for x in FAMILIES])
def test_each_family_matches_transformers_and_exports_back(family, tmp_path):
    theirs = saved_model(family, tmp_path / "model", max_shard_size="100KB")
    pretrained = Pretrained.open(str(tmp_path / "model"))
    variables, model = pretrained.load(make_mesh()), Decoder(pretrained.architecture, "float32")
    np.testing.assert_allclose(our_logits(pretrained, variables), their_logits(theirs), atol=1e-3)

    request = Prompts.repeated(IDS, 1), 8, Sampling(greedy=True), jax.random.key(0)
    written = jax.jit(lambda variables: sample(model, variables, *request))(variables).ids[:, 0]
    assert (their_logits(theirs, np.hstack([IDS, written])[:, :-1], 13).argmax(-1) == written).all()

    trained = jax.tree.map(lambda x: np.asarray(x) * np.float32(1.1), variables)
    pretrained.export(trained, tmp_path / "export")
    reloaded, report = model_class(family).from_pretrained(tmp_path / "export", output_loading_info=True)
    assert type(reloaded) is type(theirs) and not any(report.values())
    np.testing.assert_allclose(our_logits(pretrained, trained), their_logits(reloaded), atol=1e-3)
    assert Pretrained.open(str(tmp_path / "export")).architecture == pretrained.architecture


@pytest.mark.parametrize("family", ["gemma3", "mixtral", "qwen3_moe"])
def test_the_names_of_transformers_5_load_as_the_released_ones_do(family, tmp_path):
    saved_model(family, tmp_path / "released")
    saved_model(family, tmp_path / "new", save_original_format=False)
    assert (
        load_file(tmp_path / "released/model.safetensors").keys()
        != load_file(tmp_path / "new/model.safetensors").keys()
    )
    released, new = (Pretrained.open(str(tmp_path / name)).load(make_mesh()) for name in ("released", "new"))
    jax.tree.map(np.testing.assert_array_equal, released, new)


@pytest.mark.parametrize("released_names", [True, False])
def test_a_multimodal_model_goes_back_whole(released_names, tmp_path):
    theirs = saved_model("gemma3", tmp_path / "model", save_original_format=released_names)
    (tmp_path / "model/preprocessor_config.json").write_text('{"size": 8}')
    (tmp_path / "model/chat_template.json").write_text('{"chat_template": "{{ messages[0].content }}"}')
    pretrained = Pretrained.open(str(tmp_path / "model"))
    assert pretrained.stop_ids == (9, 256)
    pretrained.export(pretrained.load(make_mesh()), tmp_path / "export")
    torch.testing.assert_close(
        model_class("gemma3").from_pretrained(tmp_path / "export").state_dict(), theirs.state_dict()
    )
    assert "language_model.model.embed_tokens.weight" in load_file(tmp_path / "export/model.safetensors")
    assert (tmp_path / "export/preprocessor_config.json").read_text() == '{"size": 8}'
    assert (tmp_path / "export/chat_template.jinja").read_text() == "{{ messages[0].content }}"


@pytest.mark.parametrize(
    "rope",
    [
        {**YARN, "factor": 8.0, "original_max_position_embeddings": 8192, "beta_fast": 32, "beta_slow": 1},
        {**YARN, "original_max_position_embeddings": 4096, "beta_fast": 16, "beta_slow": 2, "truncate": False},
        {**YARN, "mscale": 1.0, "mscale_all_dim": 0.7},
        {"rope_type": "dynamic", "factor": 2.0},
    ],
)
def test_scaled_frequencies_are_those_of_transformers_at_a_real_size(rope):
    config = transformers.LlamaConfig(max_position_embeddings=65536, rope_parameters={**rope, "rope_theta": 5e5})
    frequencies, scale = transformers.modeling_rope_utils.ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
    ours = rope_of(config.rope_parameters, 128, 65536)
    np.testing.assert_allclose(ours.frequencies, frequencies, rtol=1e-5)
    assert ours.scale == pytest.approx(scale)


def test_a_model_ends_where_its_frequencies_would_change(tmp_path):
    theirs = saved_model("phi3", tmp_path)
    pretrained, ids = Pretrained.open(str(tmp_path)), np.random.default_rng(0).integers(3, 250, (1, 65))
    assert pretrained.architecture.max_length == translate(config_for("mistral3")).max_length == 64
    ours = our_logits(pretrained, pretrained.load(make_mesh()), ids[:, :64])
    np.testing.assert_allclose(ours, their_logits(theirs, ids[:, :64]), atol=1e-3)
    assert np.abs(ours - their_logits(theirs, ids)[:, :-1]).max() > 0.01
    assert translate(config_for("phi3", rope_scaling=None)).max_length == 256
    assert len(pretrained.architecture.layers[0].rope) == len(LONGROPE["short_factor"])


def test_olmo_3_keeps_its_yarn_in_the_flat_spelling(tmp_path):
    config = config_for("olmo3")
    flat = config.to_dict() | {"rope_parameters": config.rope_parameters["full_attention"], "rope_scaling": None}
    (tmp_path / "config.json").write_text(json.dumps(flat))
    assert translate(read_config(str(tmp_path))) == translate(config)
    assert [layer.rope_scale for layer in translate(config).layers] == [1, 1, 1, 1.2, 1]


@pytest.mark.parametrize(
    ("family", "setting"),
    [
        ("qwen3_moe", {"mlp_only_layers": [0]}),
        ("qwen3_moe", {"decoder_sparse_step": 2}),
        ("qwen3_moe", {"num_experts_per_tok": 9}),
        ("olmoe", {"clip_qkv": 8.0}),
        ("mistral", {"partial_rotary_factor": 0.5}),
        ("mistral3", {"quantization_config": {"quant_method": "fp8"}}),
    ],
)
def test_what_a_family_cannot_do_is_refused_before_its_weights_are_needed(family, setting, tmp_path):
    config_for(family, **setting).save_pretrained(tmp_path)
    with pytest.raises(UserError, match=next(iter(setting))):
        Pretrained.open(str(tmp_path))


def test_parameters_are_counted_as_the_model_cards_do():
    config = transformers.Qwen3MoeConfig(num_hidden_layers=48, head_dim=128)  # Qwen3-30B-A3B
    assert sizes.parameters(translate(config)) == pytest.approx(30.5e9, rel=0.005)
    assert sizes.active_parameters(translate(config)) == pytest.approx(3.3e9, rel=0.02)


def test_a_tekken_file_alone_is_a_tokenizer_with_bos(tmp_path):
    vocabulary = [{"rank": byte, "token_bytes": base64.b64encode(bytes([byte])).decode()} for byte in range(256)]
    special = [{"rank": rank, "token_str": x} for rank, x in enumerate(["<unk>", "<s>", "</s>", "<pad>"])]
    settings = {"pattern": r"\S+|\s+", "default_vocab_size": 260, "default_num_special_tokens": 4}
    (tmp_path / "tekken.json").write_text(
        json.dumps({"config": settings, "vocab": vocabulary, "special_tokens": special})
    )
    with pytest.raises(UserError, match="tekken.json.*no chat template"):
        tokenizer_files.read(tmp_path, config_for("mistral"), "name")
    (tmp_path / "chat_template.jinja").write_text("{{ bos_token }}")
    tokenizer = tokenizer_files.read(tmp_path, config_for("mistral"), "name")
    assert (tokenizer.encode("a"), tokenizer.eos_token_id) == ([1, 4 + ord("a")], 2)


@pytest.mark.slow
def test_a_tokenizer_that_was_converted_from_tekken_splits_as_tekken_does(tmp_path):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({str(number): number for number in range(131072)}, []))
    steps = tokenizers.pre_tokenizers
    backend.pre_tokenizer = steps.Sequence(
        [steps.Split(tokenizers.Regex(r"'t|\w+"), "isolated"), steps.ByteLevel(False, use_regex=False)]
    )
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "mistral", "transformers_version": "4.43.0"}')
    tokenizer = tokenizer_files.read(tmp_path, config_for("mistral", vocab_size=131072), "name")
    assert [text for text, _ in tokenizer.backend_tokenizer.pre_tokenizer.pre_tokenize_str("'the'")] == ["'the", "'"]
