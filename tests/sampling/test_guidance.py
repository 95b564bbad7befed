"""The unconditional branch shares each pass. test_generation_config.py has transformers' tokens."""

import model_factories
import pytest
import torch
from models.cases.recurrent import CASES as RECURRENT_CASES

PROMPT = list(range(5, 25))
SCALE = 2.5
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
MODEL_FACTORIES = {
    "window": lambda: model_factories.create_random_model("mistral", sliding_window=8),
    "recurrent": lambda: RECURRENT_CASES["qwen3_5_text"].create_model("qwen3_5_text"),
    "longrope": lambda: model_factories.create_random_model(
        "phi3",
        rope_parameters=LONG_ROPE | {"rope_theta": 1e4},
        original_max_position_embeddings=32,
        pad_token_id=0,
    ),
}


def generate_reference_tokens(model, negative_ids, token_count):
    token_ids = []
    for _ in range(token_count):
        conditional, unconditional = (
            model(torch.tensor([prefix + token_ids])).logits[0, -1].log_softmax(0)
            for prefix in (PROMPT, negative_ids)
        )
        token_ids.append(int((SCALE * (conditional - unconditional) + unconditional).argmax()))
    return token_ids


@pytest.fixture
def llm(tmp_path):
    directory = model_factories.save_model(model_factories.create_random_model(), tmp_path)
    return model_factories.load_llm(directory, directory)


@pytest.mark.parametrize("backend", ["native", "torch", "transformers"])
@pytest.mark.parametrize("kind", MODEL_FACTORIES)
def test_both_branches_follow_the_accepted_path(tmp_path, kind, backend):
    """Each branch crosses LongRoPE's threshold at another token of the reply."""
    model = MODEL_FACTORIES[kind]()
    directory = model_factories.save_model(model, tmp_path)
    llm = model_factories.load_llm(directory, directory, backend=backend)
    for negative_ids in ([7] * 3, list(range(40, 67))):
        options = {"guidance_scale": SCALE, "negative_prompt": negative_ids, "max_tokens": 34}
        expected = generate_reference_tokens(model, negative_ids, 34)
        assert llm.generate(PROMPT, **options).tokens == expected


def test_a_step_runs_one_pass(llm):
    model = llm.engine.model
    compute_logits = model.compute_logits
    row_counts = []

    def record_pass(inputs):
        row_counts.append([len(sequence_input.tokens) for sequence_input in inputs])
        return compute_logits(inputs)

    model.compute_logits = record_pass
    stats = llm.generate(PROMPT, guidance_scale=SCALE, max_tokens=30).stats
    assert stats.accepted and len(row_counts) == 1 + stats.passes
    assert all(conditional == unconditional for conditional, unconditional in row_counts[1:])


def test_scoring_and_sampling_give_the_same_processed_logprobs(llm):
    options = {"guidance_scale": SCALE, "temperature": 1, "seed": 0, "max_tokens": 12}
    options |= {"logprobs": 2, "logprobs_mode": "processed"}
    expected = llm.generate(PROMPT, speculate=False, **options)
    assert llm.compute_logprobs(PROMPT, expected.tokens, **options) == expected.logprobs
    request = llm.request(PROMPT, **options)
    request.score_prompt()
    llm.engine.submit(request)
    assert llm.result(request).logprobs == expected.logprobs


@pytest.mark.parametrize("draft", ["lookup", "layers:1", "model", "eagle"])
def test_no_drafter_or_batch_changes_guided_output(tmp_path, draft):
    model = model_factories.create_random_model()
    directory = model_factories.save_model(model, tmp_path / "model")
    head_config = {"eagle_aux_hidden_state_layer_ids": [0, 1, 2]}
    head = model_factories.save_eagle_head(tmp_path / "eagle", model.config, head_config)
    llm = model_factories.load_llm(directory, {"model": directory, "eagle": head}.get(draft, draft))
    options = {"max_tokens": 24, "temperature": 0.7, "seed": 0, "logprobs": 1}
    options["logprobs_mode"] = "processed"
    settings = [{"guidance_scale": SCALE}, {}, {"guidance_scale": SCALE, "negative_prompt": [7, 8]}]
    results = llm.generate_batch([PROMPT] * 3, settings=settings, **options)
    plain_llm = model_factories.load_llm(directory)
    for result, overrides in zip(results, settings, strict=True):
        assert result.stats.drafted
        assert result.logprobs == plain_llm.generate(PROMPT, **options, **overrides).logprobs
