"""Prompt logprobs, `max_tokens: 0`, token ids and processed logprobs, against transformers."""

import model_factories
import openai
import pytest
import torch

from forerun.server.access import AccessPolicy
from forerun.server.app import create_app

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
CHAT = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def reference_model():
    return model_factories.create_random_model()


@pytest.fixture(scope="module")
def client(reference_model, tmp_path_factory, serve_app):
    tokenizer = model_factories.create_byte_tokenizer()
    directory = model_factories.save_model(reference_model, tmp_path_factory.mktemp("m"), tokenizer)
    app = create_app(model_factories.load_llm(directory), "toy", AccessPolicy())
    with serve_app(app) as url, openai.OpenAI(base_url=f"{url}/v1", api_key="none") as client:
        yield client


def compute_logprobs(model, token_ids, temperature=1.0):
    """Return the logprob of each token but the first, and the maximum at each of those."""
    logprobs = (model(torch.tensor([token_ids[:-1]])).logits[0] / temperature).log_softmax(-1)
    chosen = logprobs[range(len(logprobs)), token_ids[1:]]
    return chosen.tolist(), logprobs.max(-1).values.tolist()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("max_tokens", [0, 2])
def test_echo_returns_the_prompts_logprobs(client, reference_model, max_tokens, stream):
    prompts = ["café au lait", "b"]
    response = client.completions.create(
        model="toy",
        prompt=prompts,
        n=2,
        echo=True,
        logprobs=1,
        max_tokens=max_tokens,
        stream=stream,
        extra_body={"return_token_ids": True},
    )
    parts = [chunk.choices[0] for chunk in response] if stream else response.choices
    for index in range(4):
        prompt = prompts[index // 2]
        deltas = [part for part in parts if part.index == index]
        columns = {
            name: [value for delta in deltas for value in getattr(delta.logprobs, name)]
            for name in ("tokens", "token_logprobs", "top_logprobs", "text_offset")
        }
        new_ids = [token for delta in deltas for token in delta.token_ids]
        assert deltas[0].prompt_token_ids == [model_factories.BOS, *prompt.encode()]
        assert deltas[0].text.startswith(prompt) and deltas[-1].finish_reason == "length"
        assert len(new_ids) == max_tokens
        expected, maxima = compute_logprobs(reference_model, deltas[0].prompt_token_ids + new_ids)
        assert columns["token_logprobs"] == pytest.approx([None, *expected], abs=5e-3)
        actual_maxima = [top and max(top.values()) for top in columns["top_logprobs"]]
        assert actual_maxima == pytest.approx([None, *maxima], abs=5e-3)
        for position in range(1, len(deltas[0].prompt_token_ids)):
            token = columns["tokens"][position]
            offset = columns["text_offset"][position]
            assert token.startswith("\\x") or prompt[offset] == token


def test_many_prompts_and_choices_are_accepted(client):
    completion = client.completions.create(
        model="toy", prompt=[[token] for token in range(20)], max_tokens=0, echo=True, logprobs=0
    )
    assert [choice.logprobs.token_logprobs for choice in completion.choices] == [[None]] * 20
    completion = client.chat.completions.create(model="toy", messages=CHAT, n=32, max_tokens=1)
    assert len(completion.choices) == completion.usage.completion_tokens == 32


def test_zero_max_tokens_only_fills_the_prefix_cache(client):
    messages = [{"role": "user", "content": "Prefill this. " * 10}]
    completion = client.chat.completions.create(model="toy", messages=messages, max_tokens=0)
    assert (completion.choices[0].message.content, completion.usage.completion_tokens) == ("", 0)
    usage = client.responses.create(model="toy", input=messages, max_output_tokens=0).usage
    assert usage.input_tokens_details.cached_tokens == usage.input_tokens - 1


def test_rollout_has_token_ids_and_processed_logprobs(client, reference_model):
    fields = {"return_token_ids": True, "return_tokens_as_token_ids": True, "ignore_eos": True}
    completion = client.chat.completions.create(
        model="toy",
        messages=CHAT,
        max_tokens=8,
        temperature=0.5,
        seed=1,
        logprobs=True,
        extra_body=fields | {"logprobs_mode": "processed", "top_k": -1},
    )
    (choice,) = completion.choices
    token_ids = completion.prompt_token_ids + choice.token_ids
    expected, _ = compute_logprobs(reference_model, token_ids, temperature=0.5)
    entries = choice.logprobs.content
    assert [entry.logprob for entry in entries] == pytest.approx(expected[-8:], abs=1e-2)
    assert [entry.token for entry in entries] == [f"token_id:{token}" for token in token_ids[-8:]]
