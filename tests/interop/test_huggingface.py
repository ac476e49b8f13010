"""Loading pretrained transformers, on tiny generated ones."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

import deeplayer as dl
from deeplayer import kernels
from deeplayer.interop.huggingface import PretrainedModelError, load

CONFIG = {"model_type": "gpt2", "n_embd": 4, "n_head": 1, "n_layer": 1, "n_positions": 8}
CONFIG |= {"vocab_size": 7, "n_inner": 6, "activation_function": "relu"}
SHAPES = {"ln_f": (4,), "h.0.ln_1": (4,), "h.0.ln_2": (4,), "h.0.attn.c_attn": (4, 12)}
SHAPES |= {"h.0.attn.c_proj": (4, 4), "h.0.mlp.c_fc": (4, 6), "h.0.mlp.c_proj": (6, 4)}
IDS = np.array([[3, 1, 4, 1, 5], [2, 6, 5, 3, 0]])


def write_gpt2(directory, **settings):
    shapes = {"wte.weight": (7, 4), "wpe.weight": (8, 4)}
    for name, shape in SHAPES.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    rng = np.random.default_rng(0)
    tensors = {name: rng.normal(size=shape).astype(np.float16) for name, shape in shapes.items()}
    save_file({f"transformer.{n}": x for n, x in tensors.items()}, directory / "model.safetensors")
    (directory / "config.json").write_text(json.dumps(CONFIG | settings))
    return {name: x.astype(np.float64) for name, x in tensors.items()}


def test_gpt2_matches_its_formula(tmp_path):
    tensors = write_gpt2(tmp_path)

    def apply(name, x):
        if "ln_" in name:
            x = (x - x.mean(2, keepdims=True)) / np.sqrt(x.var(2, keepdims=True) + 1e-5)
            return x * tensors[f"{name}.weight"] + tensors[f"{name}.bias"]
        return x @ tensors[f"{name}.weight"] + tensors[f"{name}.bias"]

    x = tensors["wte.weight"][IDS] + tensors["wpe.weight"][:5]
    q, k, v = np.split(apply("h.0.attn.c_attn", apply("h.0.ln_1", x)), 3, 2)
    weights = np.tril(np.exp(q @ k.mT / 2))
    x += apply("h.0.attn.c_proj", weights / weights.sum(2, keepdims=True) @ v)
    x += apply("h.0.mlp.c_proj", apply("h.0.mlp.c_fc", apply("h.0.ln_2", x)).clip(0))
    model = load(tmp_path)
    with kernels.reference():
        np.testing.assert_allclose(
            model(IDS), apply("ln_f", x) @ tensors["wte.weight"].T, atol=1e-4
        )
    assert model[-1].inner.weight is model[0].weight


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "t5"}, "model_type='t5'"),
        ({"activation_function": "mish"}, "activation_function='mish'"),
        ({"architectures": ["GPT2ForSequenceClassification"]}, "GPT2ForSequenceClassification"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"is_causal": False, "alibi": 1}, "unknown for gpt2: is_causal=False, alibi=1"),
        ({"rope_theta": 100.0}, "unknown for gpt2: rope_theta=100.0"),
        ({"n_layer": 2}, "no tensor 'h.1."),
        ({"vocab_size": 10**12}, r"'wte.weight' has shape \(7, 4\)"),
        ({"tie_word_embeddings": False}, "no tensor 'lm_head.weight'"),
    ],
)
def test_what_cannot_be_reproduced_is_refused_by_name(tmp_path, settings, message):
    write_gpt2(tmp_path, **settings)
    with pytest.raises(PretrainedModelError, match=message):
        load(tmp_path)


def test_settings_without_effect_are_accepted(tmp_path):
    metadata = {"_name_or_path": "a", "n_ctx": 8, "top_k": 5, "pruned_heads": {}, "unset": None}
    write_gpt2(tmp_path, **metadata, trained_by="us")
    with pytest.raises(PretrainedModelError, match=r"ignore_settings=\['trained_by'\]"):
        load(tmp_path)
    assert len(load(tmp_path, ignore_settings=["trained_by"])) == 7


@pytest.mark.parametrize("factor", [1, 2])
def test_a_stored_head_is_tied_only_if_it_equals_the_embedding(tmp_path, factor):
    tensors = write_gpt2(tmp_path)
    tensors["lm_head.weight"] = factor * tensors["wte.weight"]
    save_file(tensors, tmp_path / "model.safetensors")
    model = load(tmp_path)
    assert (model[-1].inner.weight is model[0].weight) == (factor == 1)
    np.testing.assert_array_equal(model[-1].inner.weight.value, tensors["lm_head.weight"])


def test_a_truncated_file_is_refused(tmp_path):
    write_gpt2(tmp_path)
    path = tmp_path / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(PretrainedModelError, match="cut short"):
        load(tmp_path)


LLAMA3 = {"rope_type": "llama3", "rope_theta": 50.0, "factor": 8.0, "low_freq_factor": 1.0}
LLAMA3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 32}


def test_an_unknown_rotary_setting_is_refused(tmp_path):
    config = {"model_type": "llama", "vocab_size": 7, "hidden_size": 4, "num_attention_heads": 1}
    config |= {"tie_word_embeddings": True, "rope_scaling": LLAMA3 | {"attention_factor": 2}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    save_file({"embed_tokens.weight": np.ones((7, 4))}, tmp_path / "model.safetensors")
    with pytest.raises(PretrainedModelError, match="'attention_factor': 2"):
        load(tmp_path)


@pytest.mark.peer
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("BertForMaskedLM", {"intermediate_size": 10}),
        ("GPT2LMHeadModel", {"scale_attn_by_inverse_layer_idx": True}),
        ("LlamaForCausalLM", {"intermediate_size": 10, "num_key_value_heads": 2, "head_dim": 6}),
        ("LlamaForCausalLM", {"intermediate_size": 9, "rope_parameters": LLAMA3, "mlp_bias": True}),
    ],
)
def test_each_family_matches_transformers(tmp_path, name, settings):
    import torch

    kind = getattr(pytest.importorskip("transformers"), name)
    sizes = {"hidden_size": 16, "num_attention_heads": 4, "num_hidden_layers": 2, "vocab_size": 7}
    torch.manual_seed(0)
    theirs = kind(kind.config_class(**sizes, **settings)).eval().requires_grad_(False)
    for parameter in theirs.parameters():
        parameter.copy_(torch.randn_like(parameter).bfloat16() / 2)
    expected = getattr(theirs, "bert", theirs)(torch.tensor(IDS))[0].numpy()
    theirs.bfloat16().save_pretrained(tmp_path, max_shard_size="4KB")
    theirs.config.to_json_file(tmp_path / "config.json", use_diff=False)  # With every default.
    model = load(tmp_path)
    np.testing.assert_allclose(model(IDS), expected, atol=1e-4)
    ragged = dl.Ragged.from_lists([IDS[0], [1]])
    with kernels.reference():
        np.testing.assert_allclose(model(ragged)[0], expected[0], atol=1e-4)
        pytest.importorskip("deeplayer.interop.onnx").check_export(model, ragged)
    tuned, loss = dl.add_lora(model, 2, select="*weight"), dl.CrossEntropy(IDS, axis=-1)
    for each in (tuned, model):
        before = loss(each(IDS))
        each.learn(IDS, loss, lr=0.01)
        assert loss(each(IDS)) < before
