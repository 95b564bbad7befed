"""In-process tests of server errors, timeouts and logprob formatting."""

import asyncio
import json
import math

import model_factories
import numpy as np
import pytest
import transformers
from tokenizers import Tokenizer, decoders, models

from forerun.server import bodies
from forerun.server.access import AccessPolicy
from forerun.server.app import create_app


@pytest.fixture
def llm(tiny):
    return model_factories.load_llm(tiny)


def post_completion(app, body, is_complete=True):
    """Call the ASGI app. Return the status, the headers and the JSON of its response."""
    messages = []

    async def call_app():
        receive_queue = asyncio.Queue()
        content = json.dumps(body).encode()
        receive_queue.put_nowait(
            {"type": "http.request", "body": content, "more_body": not is_complete}
        )

        async def send_message(message):
            messages.append(message)

        scope = {"type": "http", "method": "POST", "path": "/v1/completions", "query_string": b""}
        scope["headers"] = [(b"host", b"localhost")]
        async with app.router.lifespan_context(app), asyncio.timeout(60):
            await app(scope, receive_queue.get, send_message)

    asyncio.run(call_app())
    start, content = messages
    return start["status"], dict(start["headers"]), json.loads(content["body"])


@pytest.mark.parametrize("error_type", [TypeError, ValueError, RecursionError])
@pytest.mark.parametrize("method", ["create_requests", "launch_batch"])
def test_internal_error_is_a_logged_500(llm, monkeypatch, caplog, error_type, method):
    def raise_error(*_, **__):
        raise error_type("private " + "text")

    app = create_app(llm, "toy", AccessPolicy())
    monkeypatch.setattr(
        llm if method == "create_requests" else llm.engine.runner, method, raise_error
    )
    status, _, content = post_completion(app, {"prompt": "a"})
    assert (status, content["error"]["type"]) == (500, "server_error")
    assert error_type.__name__ in caplog.text and "raise_error" in caplog.text
    assert "private text" not in caplog.text + str(content)


def test_bug_inside_a_validating_module_is_a_500(llm, caplog):
    app = create_app(llm, "toy", AccessPolicy())
    llm._factory._context_length = None
    assert post_completion(app, {"prompt": "a"})[0] == 500
    assert "TypeError" in caplog.text


def test_nan_logits_are_a_500_that_names_the_cause(llm):
    app = create_app(llm, "toy", AccessPolicy())
    llm.engine.model.compute_logits = lambda sequence_inputs: [
        np.full((1, llm.vocabulary), np.nan, np.float32)
    ]
    status, _, content = post_completion(app, {"prompt": "a"})
    assert status == 500 and "NaN" in content["error"]["message"]


def test_out_of_memory_is_a_503_that_names_the_flag(llm):
    app = create_app(llm, "toy", AccessPolicy())
    llm.engine.scheduler.max_bytes = 1
    status, _, content = post_completion(app, {"prompt": "a"})
    assert (status, content["error"]["code"]) == (503, "out_of_memory")
    assert "--cache-gb" in content["error"]["message"]


def test_stalled_body_times_out(llm, monkeypatch):
    monkeypatch.setattr(bodies, "BODY_TIMEOUT_SECONDS", 0.01)
    status, headers, _ = post_completion(
        create_app(llm, "toy", AccessPolicy()), {}, is_complete=False
    )
    assert (status, headers[b"connection"]) == (408, b"close")


def test_choice_count_above_max_queue_is_a_400(llm):
    app = create_app(llm, "toy", AccessPolicy(), max_queue=2)
    status, _, content = post_completion(app, {"prompt": "a", "n": 3})
    assert (status, content["error"]["param"]) == (400, "n")


@pytest.mark.parametrize(
    ("sampled_token", "expected"),
    [
        (2, {"A": 0.5, "token_id:3": 0.3, "B": 0.15}),
        (3, {"token_id:2": 0.5, "A": 0.3, "B": 0.15}),
        (4, {"A": 0.5, "token_id:3": 0.3, "B": 0.15}),
    ],
)
def test_logprobs_keep_alternatives_with_the_same_text(tmp_path, sampled_token, expected):
    vocabulary = {"<unk>": 0, "</s>": 1, "A": 2, "<0x41>": 3, "B": 4}
    backend_tokenizer = Tokenizer(models.BPE(vocabulary, [], unk_token="<unk>", byte_fallback=True))
    decoder_steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend_tokenizer.decoder = decoders.Sequence(decoder_steps)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend_tokenizer, eos_token="</s>"
    )
    table = np.log([[0.025, 0.025, 0.5, 0.3, 0.15]] * 5)
    model = model_factories.create_scripted_model(table)
    model_directory = model_factories.save_model(model, tmp_path, tokenizer, eos_token_id=1)
    llm = model_factories.load_llm(model_directory)
    body = {"prompt": [4], "max_tokens": 1, "logprobs": 3, "logit_bias": {sampled_token: 9}}
    _, _, content = post_completion(create_app(llm, "toy", AccessPolicy()), body)
    (top_logprobs,) = content["choices"][0]["logprobs"]["top_logprobs"]
    probabilities = {text: math.exp(logprob) for text, logprob in top_logprobs.items()}
    assert probabilities == pytest.approx(expected, abs=1e-4)
