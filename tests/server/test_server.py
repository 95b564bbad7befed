"""End-to-end tests of a server subprocess, using the official OpenAI client."""

import http.client
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import model_factories
import openai
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from prometheus_client.parser import text_string_to_metric_families
from pydantic import BaseModel, ConfigDict

from forerun.protocols.errors import ApiError
from forerun.server.access import AccessPolicy

CHAT = [{"role": "user", "content": "A secret prompt"}]
PRINTABLE_ASCII_BIAS = {str(token): -100 for token in (*range(32), *range(127, 260))}
LONG_COMPLETION_OPTIONS = {"max_tokens": 30_000, "logit_bias": PRINTABLE_ASCII_BIAS}
WEATHER_SCHEMA = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Rome"]}}}
WEATHER_SCHEMA |= {"required": ["city"], "additionalProperties": False}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": WEATHER_SCHEMA}}]


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    random_model = model_factories.create_random_model(max_position_embeddings=32768).bfloat16()
    directory = tmp_path_factory.mktemp("served")
    return model_factories.save_model(
        random_model,
        directory,
        model_factories.create_byte_tokenizer(),
        eos_token_id=model_factories.EOS,
    )


@contextmanager
def start_server(model_directory, *flags, **environment):
    command = [sys.executable, "-m", "forerun", "serve", "--model", model_directory, "--port", "0"]
    command += ["--served-name", "toy", "--device", "cpu", *flags]
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, env=os.environ | environment
    ) as process:
        try:
            startup_line = next(line for line in process.stderr if "Serving" in line)
            port = int(re.search(r":(\d+)/v1", startup_line)[1])
            yield process, port
        finally:
            process.kill()


@pytest.fixture(scope="module")
def port(model_directory):
    flags = ["--api-key", "one", "--max-queue", "24", "--allow-origin", "http://page.test"]
    flags += ["--metrics-key", "operator", "--max-tokens", "20"]
    with start_server(model_directory, *flags, FORERUN_API_KEY="two, three") as (_, port):
        yield port


def create_client(port, key="one"):
    return openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key=key, max_retries=0)


@pytest.fixture
def complete_chat(port):
    def create_completion(key="one", **options):
        options = {"model": "toy", "messages": CHAT, "max_tokens": 12} | options
        return create_client(port, key).chat.completions.create(**options)

    return create_completion


def send_request(port, path="/v1/chat/completions", body=None, **headers):
    """Return the response without reading its body."""
    connection = http.client.HTTPConnection("127.0.0.1", port)
    content = json.dumps({"messages": CHAT} | body) if isinstance(body, dict) else body
    method = "GET" if body is None else "POST"
    connection.request(method, path, content, {"Authorization": "Bearer one"} | headers)
    return connection.getresponse()


def get_metrics(port, key="operator"):
    response = send_request(port, "/metrics", Authorization=f"Bearer {key}")
    families = text_string_to_metric_families(response.read().decode())
    return {sample.name: sample.value for family in families for sample in family.samples}


def wait_for_metrics(port, **expected):
    for _ in range(3000):
        if all(get_metrics(port)[f"forerun_{name}"] == value for name, value in expected.items()):
            return
        time.sleep(0.01)
    raise AssertionError(get_metrics(port))


def test_chat_completion_matches_library_output(complete_chat, model_directory):
    options = {"temperature": 0.8, "seed": 4, "top_p": 0.9, "frequency_penalty": 0.5}
    completion = complete_chat(
        n=2, logprobs=True, top_logprobs=2, logit_bias={"65": 3}, presence_penalty=1, **options
    )
    llm = model_factories.load_llm(model_directory)
    options |= {"presence_penalty": 1, "logit_bias": {65: 3}}
    for index, choice in enumerate(completion.choices):
        request = llm.request(CHAT, choice_index=index, max_tokens=12, logprobs=2, **options)
        llm.engine.submit(request)
        result = llm.result(request)
        assert choice.index == index
        assert choice.message.content == result.text
        assert choice.finish_reason == "length"
        for actual, expected in zip(choice.logprobs.content, result.logprobs, strict=True):
            assert (actual.bytes, actual.logprob) == ([expected.token], expected.logprob)
            top_logprobs = [alternative.logprob for alternative in actual.top_logprobs]
            assert top_logprobs == list(expected.top.values())
    assert completion.usage.prompt_tokens == len(llm.encode(CHAT))
    assert completion.usage.completion_tokens == 24


def test_flag_is_the_default_for_a_setting(complete_chat):
    usage = complete_chat(max_tokens=None, extra_body={"ignore_eos": True}).usage
    assert usage.completion_tokens == 20


def test_content_parts_and_max_completion_tokens_are_accepted(complete_chat):
    parts = [{"role": "user", "content": [{"type": "text", "text": CHAT[0]["content"]}]}]
    completion = complete_chat(messages=parts, max_tokens=None, max_completion_tokens=12, user="me")
    assert completion.choices[0].message == complete_chat().choices[0].message


def test_responses_validate_against_openai_types(port):
    body = {"max_tokens": 3, "logprobs": True, "top_logprobs": 1}
    ChatCompletion.model_validate(json.load(send_request(port, body=body)), strict=True)
    text = json.dumps({"prompt": "a", "logprobs": 1})
    Completion.model_validate(json.load(send_request(port, "/v1/completions", text)), strict=True)
    body |= {"max_tokens": 1, "stream": True, "stream_options": {"include_usage": True}}
    response_text = send_request(port, body=body).read().decode()
    *events, final_event, trailing_text = response_text.split("\n\n")
    chunks = [json.loads(event.removeprefix("data: ")) for event in events]
    for chunk in chunks:
        ChatCompletionChunk.model_validate(chunk, strict=True)
    assert (final_event, trailing_text) == ("data: [DONE]", "")
    assert chunks[0]["choices"][0]["delta"]["role"] == "assistant"
    assert (chunks[-2]["choices"][0]["finish_reason"], chunks[-2]["usage"]) == ("length", None)
    assert (chunks[-1]["choices"], chunks[-1]["usage"]["completion_tokens"]) == ([], 1)


def test_streamed_deltas_match_non_streaming_response(complete_chat):
    options = {"max_tokens": 80, "n": 3, "seed": 1, "temperature": 1, "logprobs": True}
    completion = complete_chat(**options)
    deltas = [delta for chunk in complete_chat(stream=True, **options) for delta in chunk.choices]
    for choice in completion.choices:
        choice_deltas = [delta for delta in deltas if delta.index == choice.index]
        text = "".join(delta.delta.content or "" for delta in choice_deltas)
        logprobs = [
            entry for delta in choice_deltas if delta.logprobs for entry in delta.logprobs.content
        ]
        finish_reasons = [delta.finish_reason for delta in choice_deltas if delta.finish_reason]
        assert text == choice.message.content
        assert logprobs == choice.logprobs.content
        assert finish_reasons == [choice.finish_reason]


def test_stop_string_truncates_text_logprobs_and_usage(complete_chat):
    options = {"max_tokens": 60, "logit_bias": PRINTABLE_ASCII_BIAS, "logprobs": True}
    # This request also adds the whole completion to the lookup drafter's table.
    text = complete_chat(**options).choices[0].message.content
    stop = text[30:32]
    speculative = complete_chat(stop=stop, extra_body={"speculate": True}, **options)
    baseline = complete_chat(stop=stop, extra_body={"speculate": False}, **options)
    assert speculative.choices == baseline.choices
    assert speculative.choices[0].message.content == text[: text.index(stop)]
    assert (
        speculative.usage.completion_tokens
        == len(speculative.choices[0].logprobs.content)
        == text.index(stop) + 2
    )


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_text_completions(port, model_directory):
    create_completion = create_client(port).completions.create
    llm = model_factories.load_llm(model_directory)
    prompts = ["ab", "c"]
    completion = create_completion(model="toy", prompt=prompts, echo=True)
    expected_texts = [prompt + llm.generate(prompt, max_tokens=20).text for prompt in prompts]
    assert [choice.text for choice in completion.choices] == expected_texts
    stream = create_completion(
        model="toy", prompt=[65, 66], logprobs=2, logit_bias=PRINTABLE_ASCII_BIAS, stream=True
    )
    deltas = [chunk.choices[0] for chunk in stream]
    tokens = [token for delta in deltas for token in delta.logprobs.tokens]
    offsets = [offset for delta in deltas for offset in delta.logprobs.text_offset]
    assert "".join(tokens) == "".join(delta.text for delta in deltas)
    assert offsets == list(range(2, 22))


def test_seeded_completion_is_independent_of_batching_and_prefix_cache(complete_chat):
    def request_completion(index):
        messages = [{"role": "user", "content": f"{index} {'word ' * 30}"}]
        return complete_chat(
            messages=messages,
            seed=7,
            temperature=1,
            max_tokens=100,
            logit_bias=PRINTABLE_ASCII_BIAS,
        )

    isolated = request_completion(0)
    with ThreadPoolExecutor(16) as pool:
        batched = list(pool.map(request_completion, range(16)))
    cached = request_completion(0)
    assert isolated.choices == batched[0].choices == cached.choices != batched[1].choices
    assert isolated.usage.prompt_tokens_details.cached_tokens < 10
    assert cached.usage.prompt_tokens_details.cached_tokens == cached.usage.prompt_tokens - 1


def test_second_turn_prefills_only_new_tokens(complete_chat):
    first = complete_chat(logit_bias=PRINTABLE_ASCII_BIAS)
    messages = [*CHAT, first.choices[0].message, {"role": "user", "content": "More"}]
    usage = complete_chat(messages=messages).usage
    assert usage.prompt_tokens_details.cached_tokens >= first.usage.total_tokens - 1


def test_prefix_cache_is_isolated_per_api_key(complete_chat):
    messages = [{"role": "user", "content": "Mine"}]
    completions = [complete_chat(key, messages=messages) for key in ("two", "two", "three")]
    usages = [completion.usage for completion in completions]
    assert [usage.prompt_tokens_details.cached_tokens for usage in usages] == [0, 21, 0]


def test_metrics_are_isolated_per_api_key(port, complete_chat):
    initial_metrics = {key: get_metrics(port, key) for key in ("two", "three", "operator")}
    complete_chat("two")
    assert get_metrics(port, "three") == initial_metrics["three"]
    for key in ("two", "operator"):
        name = "forerun_new_tokens_total"
        assert get_metrics(port, key)[name] - initial_metrics[key][name] == 12
    assert send_request(port, body={}, Authorization="Bearer operator").status == 401
    assert AccessPolicy(["only"]).get_metrics_owner({"authorization": "Bearer only"}) is None


def test_adjacent_seeds_produce_distinct_choices(complete_chat):
    completions = [
        complete_chat(n=4, seed=seed, temperature=2, logit_bias=PRINTABLE_ASCII_BIAS)
        for seed in (0, 1)
    ]
    texts = {choice.message.content for completion in completions for choice in completion.choices}
    assert len(texts) == 8


def test_structured_output(port, complete_chat):
    class Answer(BaseModel):
        model_config = ConfigDict(extra="forbid")
        sure: bool
        scores: list[bool]

    parse = create_client(port).chat.completions.parse
    completion = parse(
        model="toy", messages=CHAT, response_format=Answer, logit_bias={"93": 20}, max_tokens=600
    )
    assert completion.choices[0].message.parsed.scores == []
    completion = complete_chat(response_format={"type": "json_object"}, logit_bias={"125": 100})
    assert completion.choices[0].message.content == "{}"
    assert completion.choices[0].finish_reason == "stop"
    completion = complete_chat(extra_body={"regex": r"\d{4}"})
    assert re.fullmatch(r"\d{4}", completion.choices[0].message.content)


@pytest.mark.parametrize(
    "tool_choice", ["required", {"type": "function", "function": {"name": "weather"}}]
)
def test_tool_calls(port, complete_chat, tool_choice):
    options = {"tools": TOOLS, "tool_choice": tool_choice, "max_tokens": 600}
    options["parallel_tool_calls"] = False  # A random model would never stop calling.
    (complete_choice,) = complete_chat(**options).choices
    with create_client(port).chat.completions.stream(
        model="toy", messages=CHAT, **options
    ) as stream:
        (streamed_choice,) = stream.get_final_completion().choices
    for choice in (complete_choice, streamed_choice):
        (call,) = choice.message.tool_calls
        assert (choice.finish_reason, call.function.name) == ("tool_calls", "weather")
        assert json.loads(call.function.arguments)["city"] in ("Oslo", "Rome")
    result = {"role": "tool", "tool_call_id": call.id, "content": "Rain"}
    completion = complete_chat(messages=[*CHAT, complete_choice.message, result], tools=TOOLS)
    assert completion.usage.completion_tokens == 12


def test_models_and_health(port):
    client = create_client(port)
    assert [model.id for model in client.models.list()] == [client.models.retrieve("toy").id]
    assert send_request(port, "/health", Authorization="").status == 200
    with pytest.raises(openai.NotFoundError, match="this server has 'toy'") as exception_info:
        client.chat.completions.create(model="other", messages=CHAT)
    assert exception_info.value.code == "model_not_found"
    with pytest.raises(openai.AuthenticationError):
        create_client(port, "wrong").models.list()


IMAGE_MESSAGES = [
    {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "cat.png"}}]}
]
HUGE_SCHEMA = {"type": "json_schema", "json_schema": {"schema": {"const": "a" * 70_000}}}
CHAINED_DEFINITIONS = {f"d{index}": {"$ref": f"#/$defs/d{index + 1}"} for index in range(1100)}
CHAINED_DEFINITIONS["d1100"] = {}
CHAINED_SCHEMA = {
    "type": "json_schema",
    "json_schema": {"schema": {"$ref": "#/$defs/d0", "$defs": CHAINED_DEFINITIONS}},
}


@pytest.mark.parametrize(
    ("body", "headers", "status", "expected_text"),
    [
        ("{", {}, 400, "valid JSON"),
        (b"\xff\xfe{", {}, 400, "valid JSON"),
        ("[]", {}, 400, "the body"),
        ("[" * 100_000, {}, 400, "recursion"),
        ("[" * 129 + "]" * 129, {}, 400, "recursion limit of 128"),
        ({"messages": []}, {}, 400, "messages"),
        ({"messages": IMAGE_MESSAGES}, {}, 400, "messages.0.content.0"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, {}, 400, "nicode"),
        ({"messages": [{"role": "user", "content": "a" * 40_000}]}, {}, 400, "context_length"),
        ({"messages": CHAT * 40_000}, {}, 400, "40000 messages can't fit"),
        ({"stop": 5}, {}, 400, "valid list; or Input should be a valid string"),
        ({"response_format": CHAINED_SCHEMA}, {}, 400, "too complex"),
        ({"n": 129}, {}, 400, "less than or equal to 128"),
        ({"temperature": float("nan")}, {}, 400, "temperature"),
        ({"max_tokens": "3"}, {}, 400, "max_tokens"),
        ({"seed": 2**70}, {}, 400, "seed"),
        ({"logit_bias": {"999": 1}}, {}, 400, "outside the vocabulary"),
        ({"functions": []}, {}, 400, "functions: this parameter isn't supported"),
        ({"tool_choice": "required"}, {}, 400, "tool_choice"),
        ({"response_format": HUGE_SCHEMA}, {}, 400, "65536"),
        ("", {"Content-Length": str(1 << 30)}, 413, "at most 4194304"),
        ({}, {"Authorization": "Bearer é"}, 401, "invalid_api_key"),
        ({}, {"Host": "other.test"}, 403, "invalid_host"),
        ({}, {"Origin": "http://other.test"}, 403, "invalid_origin"),
        (None, {}, 405, "Method Not Allowed"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_error_responses_use_openai_format(port, body, headers, status, expected_text):
    response = send_request(port, body=body, **headers)
    error = json.load(response)["error"]
    assert (response.status, set(error)) == (status, {"message", "type", "param", "code"})
    assert expected_text in f"{error['message']} {error['code']}"


def test_allowed_origin_receives_cors_header(port):
    response = send_request(port, "/v1/models", Origin="http://page.test")
    assert response.getheader("Access-Control-Allow-Origin") == "http://page.test"


def test_only_the_servers_own_origin_is_allowed_by_default(port):
    assert send_request(port, "/v1/models", Origin=f"http://127.0.0.1:{port}").status == 200
    other_origins = [f"https://127.0.0.1:{port}", f"http://localhost:{port}", "http://127.0.0.1"]
    for origin in [*other_origins, f"http://127.0.0.1:{port}.a.test", "null", ""]:
        assert send_request(port, "/v1/models", Origin=origin).status == 403
    assert send_request(port, "/", Host="a.test", Origin="http://a.test").status == 403


def test_chat_page_needs_no_key_and_has_a_strict_policy(port):
    response = send_request(port, "/", Authorization="")
    policy = response.getheader("Content-Security-Policy")
    assert response.status == 200 and b"<title>Forerun</title>" in response.read()
    assert policy.startswith("default-src 'none'; script-src 'sha256-") and "unsafe" not in policy


@pytest.mark.parametrize(
    ("access", "allowed_hosts", "rejected_hosts"),
    [
        (
            AccessPolicy(),
            ["localhost:80", "127.0.0.1", "[::1]:8"],
            ["", "[", "192.0.2.1", "localhost.a.test"],
        ),
        (AccessPolicy(is_exposed=True, hosts=["Box"]), ["192.0.2.1:8", "box:8"], ["a.test"]),
        (AccessPolicy(["key"], is_exposed=True), ["a.test"], []),
    ],
)
def test_host_header_validation(access, allowed_hosts, rejected_hosts):
    for host in allowed_hosts:
        assert access.check_source({"host": host}) is None
    for host in rejected_hosts:
        with pytest.raises(ApiError):
            access.check_source({"host": host})


@pytest.mark.parametrize("stream", [False, True])
def test_full_queue_is_a_429_and_disconnect_releases_capacity(port, stream):
    body = json.dumps({"messages": CHAT, "n": 12, "stream": stream} | LONG_COMPLETION_OPTIONS)
    connections = [http.client.HTTPConnection("127.0.0.1", port) for _ in range(2)]
    for connection in connections:
        connection.request("POST", "/v1/chat/completions", body, {"Authorization": "Bearer one"})
    wait_for_metrics(port, running=24)
    response = send_request(port, body={"max_tokens": 1})
    assert (response.status, response.getheader("Retry-After")) == (429, "10")
    for key, expected in (("one", 24), ("two", 0)):
        values = get_metrics(port, key)
        assert values["forerun_running"] + values["forerun_waiting"] == expected
    # Another key still has its third of the queue.
    headers = {"Authorization": "Bearer two"}
    assert send_request(port, body={"max_tokens": 1, "n": 8}, **headers).status == 200
    assert send_request(port, body={"max_tokens": 1, "n": 9}, **headers).status == 429
    for connection in connections:
        connection.close()
    wait_for_metrics(port, running=0, waiting=0)
    assert send_request(port, body={"max_tokens": 1}).status == 200


def test_failing_request_does_not_affect_concurrent_request(complete_chat):
    completion = complete_chat(max_tokens=400, logit_bias=PRINTABLE_ASCII_BIAS)
    expected = completion.choices[0].message.content
    stream = complete_chat(max_tokens=400, logit_bias=PRINTABLE_ASCII_BIAS, stream=True)
    # The grammar allows only the EOS at its start, and `min_tokens` masks it.
    with pytest.raises(openai.BadRequestError, match="ruled out"):
        complete_chat(extra_body={"regex": "", "min_tokens": 5})
    assert "".join(chunk.choices[0].delta.content or "" for chunk in stream) == expected


def test_sigterm_drains_requests_and_logs_no_prompt(model_directory):
    with start_server(model_directory) as (process, port):
        assert send_request(port, body={"n": 999}).status == 400
        options = LONG_COMPLETION_OPTIONS | {"max_tokens": 1500, "stream": True}
        stream = create_client(port).chat.completions.create(model="toy", messages=CHAT, **options)
        stalled_upload = http.client.HTTPConnection("127.0.0.1", port)
        stalled_upload.request("POST", "/v1/completions", "{", {"Content-Length": "9"})
        assert send_request(port, "/health").status == 200
        next(stream)
        process.send_signal(signal.SIGTERM)
        assert len("".join(chunk.choices[0].delta.content or "" for chunk in stream)) == 1500
        assert (process.wait(timeout=60), process.stderr.read()) == (0, "")


def test_public_host_without_key_and_occupied_port_are_rejected(run, monkeypatch):
    monkeypatch.delenv("FORERUN_API_KEY", raising=False)
    exit_code, _, error = run("serve", "--host", "0.0.0.0")
    assert exit_code == 1 and "--api-key" in error
    with socket.create_server(("127.0.0.1", 0)) as occupied_socket:
        assert "in use" in run("serve", "--port", occupied_socket.getsockname()[1])[2]
