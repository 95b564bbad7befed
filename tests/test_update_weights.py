"""`LLM.update_weights`."""

import shutil

import model_factories
import pytest
import torch


def save_random_model(directory, seed, family="llama", **overrides):
    model = model_factories.create_random_model(family, seed, **overrides).bfloat16()
    model_factories.save_model(model, directory, model_factories.create_byte_tokenizer())
    return model


@pytest.mark.parametrize(
    ("draft", "options"),
    [
        ("layers:1", {}),
        ("eagle", {"weights": "int4"}),
        ("model", {"backend": "torch"}),
        ("lookup", {"backend": "transformers"}),
    ],
)
def test_updated_model_equals_one_loaded_with_those_weights(tiny, tmp_path, draft, options):
    model = save_random_model(tmp_path / "new", seed=1)
    if draft == "eagle":
        draft = model_factories.save_eagle_head(
            tmp_path / "eagle", model.config, {"eagle_aux_hidden_state_layer_ids": [0, 1, 1]}
        )
    llm = model_factories.load_llm(tiny, tiny if draft == "model" else draft, **options)
    expected = model_factories.load_llm(tmp_path / "new", **options)
    prompt = "a prompt whose prefix is cached " * 3
    llm.generate(prompt, max_tokens=4)
    llm.update_weights(model.float().state_dict())
    for parameter in model.parameters():
        parameter.zero_()
    result = llm.generate(prompt, max_tokens=8)
    assert result.stats.cached_tokens == 0
    assert result.tokens == expected.generate(prompt, max_tokens=8).tokens
    assert torch.equal(llm.logits(prompt), expected.logits(prompt))


def test_partial_updates_accumulate_and_keep_tied_weights_tied(tmp_path):
    model = save_random_model(tmp_path / "old", 0, tie_word_embeddings=True)
    new_weights = save_random_model(tmp_path / "new", 1, tie_word_embeddings=True).state_dict()
    llm = model_factories.load_llm(tmp_path / "old")
    names = ["model.embed_tokens.weight", "model.layers.1.mlp.up_proj.weight", "model.norm.weight"]
    llm.update_weights({name: model.state_dict()[name] for name in (names[0], "lm_head.weight")})
    for name in names:
        llm.update_weights({name: new_weights[name]})
        model.load_state_dict({name: new_weights[name]}, strict=False)
    model_factories.save_model(model, tmp_path / "expected")
    assert torch.equal(
        llm.logits([1, 2]), model_factories.load_llm(tmp_path / "expected").logits([1, 2])
    )
    shutil.rmtree(tmp_path / "old")
    with pytest.raises(ValueError, match="give every tensor"):
        llm.update_weights({names[2]: new_weights[names[2]]})
    llm.update_weights(new_weights)
    assert torch.equal(
        llm.logits([1, 2]), model_factories.load_llm(tmp_path / "new").logits([1, 2])
    )


def test_live_names_that_differ_from_the_checkpoints_are_accepted(tmp_path):
    sizes = {"num_local_experts": 4, "intermediate_size": 64}
    save_random_model(tmp_path / "old", 0, "mixtral", **sizes)
    model = save_random_model(tmp_path / "new", 1, "mixtral", **sizes)
    llm = model_factories.load_llm(tmp_path / "old")
    llm.update_weights(model.state_dict())
    assert torch.equal(
        llm.logits([1, 2]), model_factories.load_llm(tmp_path / "new").logits([1, 2])
    )


@pytest.mark.parametrize("backend", ["native", "transformers"])
def test_invalid_update_changes_nothing(tiny, backend):
    llm = model_factories.load_llm(tiny, backend=backend)
    expected = llm.logits("abc")
    weights = model_factories.create_random_model(seed=1).state_dict()
    for name, value in [
        ("model.norm.weight", torch.ones(3)),
        ("typo", torch.ones(3)),
        ("lm_head.weight", 1),
    ]:
        for state_dict in ({name: value}, weights | {name: value}):
            with pytest.raises((TypeError, ValueError), match=name):
                llm.update_weights(state_dict)
    stream = llm.stream("abc")
    next(stream)
    with pytest.raises(RuntimeError, match="in progress"):
        llm.update_weights(weights)
    stream.close()
    assert torch.equal(llm.logits("abc"), expected)
