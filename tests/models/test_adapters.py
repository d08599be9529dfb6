"""Adapters go to PEFT and come from it."""

import contextlib
import json
import shutil
import types
import warnings
from datetime import datetime

import jax
import numpy as np
import pytest
import transformers
from safetensors.numpy import load_file, save_file

import softrl_jax
from softrl_jax import UserError
from softrl_jax.jobs.base_model import BaseModel, ModelSettings, StoredModel
from softrl_jax.models.adapter_targets import Modules
from softrl_jax.models.huggingface import Pretrained, read_config
from softrl_jax.runtime.mesh import make_mesh
from softrl_jax.training.settings import Compute
from tests.models.support import config_for, model_class, our_logits, saved_model, shaken, their_logits
from tests.support import byte_tokenizer, series

torch = pytest.importorskip("torch")
peft = pytest.importorskip("peft")
slow = pytest.mark.slow
QUERY = "base_model.model.model.layers.0.self_attn.q_proj"


def base_model(name, **settings):
    return BaseModel(ModelSettings(StoredModel(str(name)), **settings), Compute("float32"), 0, datetime(2020, 1, 1))


def exported(base, folder, size=0.1):
    """Moves each `b` as training could, and exports. Returns all the variables."""
    policy, rng = base.policy(None), np.random.default_rng(0)
    trained = jax.tree.map(np.array, policy.trainable)
    for pair in trained["lora"]["layers"].values():
        pair["b"] += rng.normal(0, size, pair["b"].shape)
    folder.mkdir()
    base.export(trained, types.SimpleNamespace(write_model=lambda write: write(folder)))
    return policy.frozen | trained


@contextlib.contextmanager
def no_missing_weights():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*missing adapter keys")
        yield


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("smollm3", {"lora_alpha": 6, "lora_targets": ["q_proj", "layers.3.mlp.down_proj"]}),
        ("phi3", {"lora_alpha": 1}),
        pytest.param("gpt2", {}, marks=slow),
        ("qwen3_moe", {"lora_alpha": 4}),
        pytest.param("gpt2", {"lora_targets": ["c_attn"]}, marks=slow),
        pytest.param("gemma3", {"lora_targets": ["q_proj", "v_proj"]}, marks=slow),
        pytest.param("mistral3", {"lora_targets": ["all-linear"]}, marks=slow),
        pytest.param("mixtral", {"lora_targets": ["gate", "w1", "w2", "w3"]}, marks=slow),
        pytest.param("olmoe", {"lora_targets": ["o_proj", "down_proj"]}, marks=slow),
    ],
)
def test_peft_loads_our_adapter_and_so_do_we(family, settings, tmp_path):
    theirs = saved_model(family, tmp_path / "base")
    base, untrained = base_model(tmp_path / "base", lora_rank=2, **settings), their_logits(theirs)
    ours = our_logits(base.pretrained, exported(base, tmp_path / "model"))
    assert np.abs(ours - untrained).max() > 0.01
    with no_missing_weights():
        adapted = peft.PeftModel.from_pretrained(theirs, tmp_path / "model/adapter")
    np.testing.assert_allclose(ours, their_logits(adapted), atol=1e-3)
    np.testing.assert_allclose(ours, their_logits(model_class(family).from_pretrained(tmp_path / "model")), atol=1e-3)
    again = Pretrained.open(str(tmp_path / "model/adapter"))
    np.testing.assert_allclose(ours, our_logits(again, again.load(make_mesh())), atol=1e-4)


def peft_adapter(family, folder, **options):
    saved_model(family, folder / "base")
    base = model_class(family).from_pretrained(folder / "base")
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", r=2, lora_alpha=5, **options))
    return shaken(model, r"^(?!.*vision).*lora_")  # As training on text would.


@pytest.mark.parametrize(
    ("family", "options"),
    [
        (
            "smollm3",
            {
                "target_modules": ["q_proj", "up_proj"],
                "layers_to_transform": [1, 2, 4],
                "rank_pattern": {"layers.2.mlp.up_proj": 4},
                "alpha_pattern": {"q_proj": 3},
                "use_rslora": True,
                "lora_dropout": 0.1,
            },
        ),
        pytest.param("gpt2", {"fan_in_fan_out": True}, marks=slow),
        pytest.param("phi3", {"target_modules": "all-linear", "exclude_modules": ["o_proj"]}, marks=slow),
        pytest.param("gemma3", {"target_modules": ["q_proj"]}, marks=slow),
        pytest.param("qwen3_moe", {"target_modules": ["q_proj", "v_proj"]}, marks=slow),
    ],
)
def test_pefts_adapter_loads_and_goes_back_as_it_came(family, options, tmp_path):
    theirs = peft_adapter(family, tmp_path, **options)
    theirs.save_pretrained(tmp_path / "adapter")
    base = base_model(tmp_path / "adapter")
    ours = our_logits(base.pretrained, exported(base, tmp_path / "model", size=0))
    np.testing.assert_allclose(ours, their_logits(theirs), atol=1e-3)
    with no_missing_weights():
        again = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "model/adapter")
    np.testing.assert_allclose(ours, their_logits(again), atol=1e-3)
    before, after = (load_file(tmp_path / x / "adapter_model.safetensors") for x in ("adapter", "model/adapter"))
    jax.tree.map(np.testing.assert_array_equal, {k: x for k, x in before.items() if "vision" not in k}, after)


@slow
def test_what_a_layer_does_not_use_gets_no_gradient(tmp_path):
    saved_model("qwen2", tmp_path)
    base = base_model(tmp_path, lora_rank=2, lora_targets=["layers.1.self_attn.v_proj"])
    policy = base.policy(None)
    gradients = jax.jit(jax.grad(lambda own: our_logits(base.pretrained, policy.frozen | own).sum()))(policy.trainable)
    value = jax.tree.map(np.asarray, gradients["lora"]["layers"]["value"])
    assert value["b"][1].any() and not value["b"][0].any() and not value["a"][0].any()


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_the_default_adapter_has_the_arrays_that_stored_runs_hold(family):
    modules = Modules.of(config_for(family))
    params = {"layers": {name: {"weight": np.zeros(shape)} for name, shape in modules.shapes.items()}}
    adapter = modules.new_adapter(2, 0, ())
    shapes = jax.eval_shape(lambda: adapter.initial(params, jax.random.key(0)))
    assert {name: set(pair) for name, pair in shapes["layers"].items()} == dict.fromkeys(modules.shapes, {"a", "b"})
    assert adapter.scales() == {}


@pytest.mark.parametrize(
    ("family", "targets", "named"),
    [
        ("phi3", ["q_proj", "o_proj"], "'q_proj'.*gate_up_proj, o_proj, qkv_proj"),
        ("llama", ["lm_head"], "'lm_head'"),
        ("llama", ["proj"], "'proj'"),
        ("qwen3_moe", ["up_proj"], "both or neither"),
        ("qwen3_moe", ["experts.1.down_proj"], "experts alike"),
    ],
)
def test_targets_that_cannot_be_honoured_are_refused(family, targets, named):
    with pytest.raises(UserError, match=named):
        Modules.of(config_for(family)).new_adapter(2, 0, targets)


@pytest.fixture(scope="module")
def _stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("peft")
    peft_adapter("llama", folder, target_modules=["q_proj", "v_proj"]).save_pretrained(folder / "adapter")
    return folder / "adapter"


@pytest.fixture
def stored(_stored, tmp_path):
    return shutil.copytree(_stored, tmp_path / "adapter")


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"bias": "all"}, "bias = 'all'"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"peft_type": "IA3"}, "IA3"),
        ({"task_type": "SEQ_CLS"}, "SEQ_CLS"),
        ({"target_parameters": ["mlp.experts.down_proj"]}, "target_parameters"),
        ({"use_next_years_variant": True}, "use_next_years_variant"),
        ({"revision": "v2"}, "revision"),
        ({"r": 3}, "does not fit"),
        ({"rank_pattern": {"(": 2}}, "ranks and alphas"),
        ({"base_model_name_or_path": None}, "no base_model_name_or_path"),
        ({"base_model_name_or_path": "/no/such/folder"}, "base model.*cannot be opened"),
    ],
)
def test_a_field_that_cannot_be_honoured_is_refused_by_name(stored, changes, named):
    path = stored / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(UserError, match=named):
        Pretrained.open(str(stored))


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"base_model.model.lm_head.lora_A.weight": np.ones((2, 32), "float32")}, "holds.*lm_head"),
        ({f"{QUERY}.lora_B.weight": None}, "lacks.*q_proj.lora_B"),
    ],
)
def test_weights_that_cannot_be_honoured_are_refused_by_name(stored, changes, named):
    path = stored / "adapter_model.safetensors"
    save_file({name: x for name, x in (load_file(path) | changes).items() if x is not None}, path)
    with pytest.raises(UserError, match=named):
        Pretrained.open(str(stored))


def test_settings_may_only_repeat_a_stored_adapters_own(stored):
    base = Pretrained.open(str(stored)).name
    same = base_model(base, adapter=str(stored), lora_rank=2, lora_alpha=5, lora_targets=["v_proj", "q_proj"])
    assert same.adapter == base_model(stored).adapter and same.inputs != base_model(base).inputs
    for key, value in {"lora_rank": 4, "lora_alpha": 2, "lora_targets": ["q_proj"]}.items():
        with pytest.raises(UserError, match=key):
            base_model(stored, **{key: value})
    with pytest.raises(UserError, match="an adapter already"):
        base_model(stored, adapter=str(stored))


def test_an_adapter_brings_its_own_tokenizer_and_its_bases_config(stored):
    byte_tokenizer("{{ messages[0].content }}!").save_pretrained(stored)
    assert Pretrained.open(str(stored)).tokenizer.chat_template.endswith("!")
    assert read_config(str(stored)).model_type == "llama"


@slow
def test_training_goes_on_from_an_adapter_which_is_also_the_reference(stored, tmp_path):
    def length(completions, **others):
        return [sum(map(ord, text)) for text in completions]

    options = {"prompts": 2, "group_size": 4, "max_new_tokens": 4, "dtype": "float32", "learning_rate": 0.01}
    result = softrl_jax.train(stored, ["one", "two"], length, tmp_path / "run", steps=2, beta=0.1, **options)
    first, second = series(tmp_path / "run", "grpo", "kl")
    assert first == pytest.approx(0, abs=1e-7) and second > 1e-6
    before, after = (load_file(f"{x}/adapter_model.safetensors") for x in (stored, f"{result.model}/adapter"))
    assert before.keys() == after.keys() and 0 < max(np.abs(before[x] - after[x]).max() for x in before) < 0.03
    assert base_model(Pretrained.open(str(stored)).name, adapter=str(tmp_path / "run")).adapter.rank == 2


@slow
def test_a_real_models_adapter_gives_the_same_greedy_text_under_peft(tmp_path):
    name, text = "HuggingFaceTB/SmolLM2-135M-Instruct", "Describe the sea."
    exported(base_model(name, lora_rank=4, lora_alpha=8), tmp_path / "model", size=0.02)
    folder = tmp_path / "model/adapter"
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    theirs = peft.AutoPeftModelForCausalLM.from_pretrained(folder, dtype="float32")
    ids = tokenizer.apply_chat_template([{"role": "user", "content": text}], add_generation_prompt=True)["input_ids"]

    def their_text():
        written = theirs.generate(input_ids=torch.tensor([ids]), max_new_tokens=24, do_sample=False)
        return tokenizer.decode(written[0, len(ids) :], skip_special_tokens=True)

    ours = softrl_jax.generate(folder, [text], max_new_tokens=24, dtype="float32")
    assert ours == [their_text()]
    with theirs.disable_adapter():
        assert ours != [their_text()]
