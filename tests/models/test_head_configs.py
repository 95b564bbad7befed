"""A mistyped value in a draft head's config is an error that names it."""

import json
import math

import head_factories
import model_factories
import pytest

from forerun.errors import ModelError


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    model = model_factories.create_random_model(num_hidden_layers=3)
    return model_factories.save_model(model, tmp_path_factory.mktemp("target")), model.config


def assert_head_is_refused(target_directory, head_directory, expected_message):
    with pytest.raises(ModelError, match=expected_message):
        model_factories.load_llm(target_directory, head_directory, backend="torch")


@pytest.mark.parametrize(
    ("key", "value", "expected_message"),
    [
        ("rope_theta", math.nan, "rope_theta must be"),
        ("rope_theta", math.inf, "rope_theta must be"),
        ("rope_theta", "1e4", "rope_theta must be"),
        ("rms_norm_eps", math.nan, "epsilon must be"),
        ("use_sliding_window", "false", "use_sliding_window='false'"),
        ("sliding_window", 8.0, "sliding_window=8.0"),
        ("draft_vocab_size", "260", "draft_vocab_size='260'"),
    ],
)
def test_mistyped_eagle_value_is_named(target, key, value, expected_message, tmp_path):
    directory, config = target
    model_factories.save_eagle_head(tmp_path, config, {key: value})
    assert_head_is_refused(directory, tmp_path, expected_message)


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"sample_from_anchor": "false"}, "sample_from_anchor='false'"),
        ({"dflash_config": {"causal": "false"}}, "causal='false'"),
        ({"speculators_model_type": None}, "has a DFlash head's tensors"),
    ],
)
def test_mistyped_dflash_value_is_named(target, overrides, expected_message, tmp_path):
    reference = head_factories.create_dflash_reference()
    head_factories.save_dflash(tmp_path / "head", reference, "speculators", **overrides)
    assert_head_is_refused(target[0], tmp_path / "head", expected_message)


def test_boolean_is_not_an_exit_threshold(target, tmp_path):
    config = {"base_model": str(target[0]), "confidence_threshold": True}
    (tmp_path / "early_exit_config.json").write_text(json.dumps(config))
    assert_head_is_refused(target[0], tmp_path, "confidence_threshold must be a number")
