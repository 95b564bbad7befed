import pytest
from model_factories import (
    create_random_model,
    create_scripted_model,
    create_successor_table,
    load_llm,
    save_model,
)

import forerun
from forerun.speculation.drafters import defaults


def save_cycle_model(directory, vocabulary_size, **config):
    """Save a model that predicts `(token + 1) % vocabulary_size`."""
    successors = {token: (token + 1) % vocabulary_size for token in range(vocabulary_size)}
    table = create_successor_table(vocabulary_size, successors)
    return save_model(create_scripted_model(table, **config), directory)


@pytest.mark.parametrize(("target_size", "draft_size"), [(12, 16), (16, 12)])
def test_padded_vocabulary_sizes_may_differ(target_size, draft_size, tmp_path):
    """Each model's cycle includes ids that may be outside the other's vocabulary."""
    target_directory = save_cycle_model(tmp_path / "target", target_size)
    draft_directory = save_cycle_model(tmp_path / "draft", draft_size)
    result = load_llm(target_directory, draft_directory).generate([target_size - 1], max_tokens=40)
    assert result.tokens == [index % target_size for index in range(40)]
    assert result.stats.accepted > 15


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("context_length", [4, 16])
def test_short_draft_context_preserves_output(tiny, family, context_length, tmp_path):
    config_key = "n_positions" if family == "gpt2" else "max_position_embeddings"
    draft_model = create_random_model(family, **{config_key: context_length})
    llm = load_llm(tiny, ["lookup", save_model(draft_model, tmp_path)])
    for prompt in ([1, 2] * 7, [3], list(range(99))):
        expected = llm.generate(prompt, max_tokens=40, speculate=False)
        assert llm.generate(prompt, max_tokens=40).tokens == expected.tokens


@pytest.mark.parametrize(("target_width", "expected_format"), [(328, "int4"), (8192, "int8")])
def test_draft_model_has_8_bits_only_beside_a_large_target(target_width, expected_format, tmp_path):
    target = save_model(create_random_model(intermediate_size=target_width), tmp_path / "target")
    draft = save_model(create_random_model(num_hidden_layers=1), tmp_path / "draft")
    (drafter,) = load_llm(target, draft).engine.speculator.drafters
    assert drafter.model.weights.head.format == expected_format


def test_drafting_continues_beyond_draft_context_length(tmp_path):
    target_directory = save_cycle_model(tmp_path / "target", 50)
    draft_directory = save_cycle_model(tmp_path / "draft", 50, max_position_embeddings=16)
    result = load_llm(target_directory, draft_directory).generate(list(range(14)), max_tokens=200)
    assert result.tokens == [index % 50 for index in range(14, 214)]
    assert result.stats.tokens_per_pass > 4


def test_auto_loads_the_first_usable_drafter_or_falls_back_to_lookup(tiny, monkeypatch, caplog):
    def load_drafter_names(published_names, draft="auto"):
        table = {str(name): [str(tiny).upper()] for name in published_names}
        monkeypatch.setattr(defaults, "_TARGETS_BY_DRAFTER", table)
        llm = forerun.load(tiny, draft=draft)
        return [drafter.name for drafter in llm.engine.speculator.drafters]

    assert load_drafter_names([]) == ["lookup"]
    assert load_drafter_names([tiny, "./not/there"]) == ["lookup", "model"]
    assert load_drafter_names([tiny], ["auto", tiny]) == ["lookup", "model"]
    assert not caplog.text
    assert load_drafter_names(["./not/there", tiny]) == ["lookup", "model"]
    assert "lookup alone" not in caplog.text
    assert load_drafter_names(["./not/there"]) == ["lookup"]
    assert "lookup alone" in caplog.text
