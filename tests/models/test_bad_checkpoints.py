import json
import shutil

import model_factories
import pytest
import torch
from safetensors.torch import load_file, save_file

import forerun


@pytest.fixture
def model_directory(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


def assert_load_fails(source, expected_message, **options):
    with pytest.raises(forerun.ModelError, match=expected_message) as error_info:
        forerun.load(source, **options)
    assert "\n" not in str(error_info.value)


@pytest.mark.parametrize("name", ["./no/such/directory", "", "two words"])
def test_invalid_model_name_is_rejected(name):
    assert_load_fails(name, "neither a directory nor a Hub id")


def test_uncached_model_fails_offline(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert_load_fails("nobody/nothing", "nobody/nothing.*isn't in the cache")


@pytest.mark.parametrize("end_offset", [0, 4, 100, -1])
def test_truncated_weights_are_rejected(model_directory, end_offset):
    path = model_directory / "model.safetensors"
    path.write_bytes(path.read_bytes()[:end_offset])
    assert_load_fails(model_directory, "model.safetensors is missing or damaged")


def test_missing_shard_is_named_in_error(tmp_path):
    model_factories.create_random_model().save_pretrained(tmp_path, max_shard_size="200KB")
    shard = sorted(tmp_path.glob("*.safetensors"))[1]
    shard.unlink()
    assert_load_fails(tmp_path, shard.name)


def test_pickled_weights_are_rejected(model_directory):
    (model_directory / "model.safetensors").rename(model_directory / "pytorch_model.bin")
    assert_load_fails(model_directory, "pickled weights aren't read")


@pytest.mark.parametrize(
    ("norm_weight", "expected_message"),
    [(None, "lack the tensor"), (torch.ones(95), r"shape \[95\]"), (torch.ones(96).char(), "int8")],
)
def test_missing_or_malformed_tensor_is_rejected(model_directory, norm_weight, expected_message):
    tensors = load_file(model_directory / "model.safetensors") | {"model.norm.weight": norm_weight}
    tensors = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    save_file(tensors, model_directory / "model.safetensors")
    assert_load_fails(model_directory, expected_message)


@pytest.mark.parametrize(
    ("changes", "expected_message"),
    [
        ({"model_type": "t5"}, "model type 't5'"),
        ({"hidden_act": "mish"}, "'mish' is not implemented"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes"),
        ({"num_key_value_heads": 4}, "can't share"),
        ({"vocab_size": 5000}, "config needs"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_hidden_layers": 0}, "positive"),
        ({"partial_rotary_factor": 0.5}, "part of a head"),
        ({"rope_parameters": {"rope_type": "spiral", "rope_theta": 1e4}}, "'spiral'"),
    ],
)
def test_invalid_or_unimplemented_config_is_rejected(model_directory, changes, expected_message):
    path = model_directory / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    assert_load_fails(model_directory, expected_message, backend="native")


@pytest.mark.parametrize(
    ("name", "changes", "expected_message"),
    [
        ("config.json", {"hidden_act": "SILU"}, "doesn't recognize 'SILU'"),
        ("config.json", {"vocab_size": 260.0}, "field 'vocab_size'.*260.0"),
        ("tokenizer_config.json", {"model_max_length": "512"}, "model_max_length .* not '512'"),
    ],
)
def test_invalid_value_is_reported_with_its_file(model_directory, name, changes, expected_message):
    path = model_directory / name
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    assert_load_fails(model_directory, f": {name}: .*{expected_message}")


def test_empty_chat_template_is_reported(model_directory, caplog):
    (model_directory / "chat_template.jinja").write_text("")
    assert not forerun.load(model_directory).tokenizer.chat_template
    assert "has an empty chat template" in caplog.text


@pytest.mark.parametrize(
    "name", ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"]
)
def test_malformed_json_is_rejected(model_directory, name):
    (model_directory / name).write_text('{"cut off')
    assert_load_fails(model_directory, f"can't read {name}")


def test_checkpoint_code_is_never_executed(model_directory):
    (model_directory / "custom.py").write_text(f"open({str(model_directory / 'ran')!r}, 'w')")
    for name, classes in [
        ("config.json", {"AutoConfig": "custom.Config"}),
        ("tokenizer_config.json", {"AutoTokenizer": ["custom.Slow", "custom.Fast"]}),
    ]:
        path = model_directory / name
        path.write_text(json.dumps(json.loads(path.read_text()) | {"auto_map": classes}))
    assert len(forerun.load(model_directory).generate("hi", max_tokens=2).tokens) == 2
    assert not (model_directory / "ran").exists()
