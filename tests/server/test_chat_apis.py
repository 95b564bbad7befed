"""The three chat APIs, through the official clients, against the script in conftest.py."""

import itertools
import json
import urllib.request
from pathlib import Path
from typing import Literal

import anthropic
import openai
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import UUID4, BaseModel, TypeAdapter

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "weather", "description": "Get the weather.", "parameters": SCHEMA}
CHAT_TOOLS = [{"type": "function", "function": FUNCTION}]
RESPONSES_TOOLS = [{"type": "function", **FUNCTION}]
ANTHROPIC_TOOLS = [{"name": "weather", "description": "Get the weather.", "input_schema": SCHEMA}]
QUESTION = [{"role": "user", "content": "Weather?"}]
WEATHER = {"Oslo": "rain", "Rome": "sun"}
COUNTING = "One, two. One, two. One, two."
with_and_without_streaming = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture(scope="module")
def openai_client(base_url):
    with openai.OpenAI(base_url=f"{base_url}/v1", api_key="key", max_retries=0) as client:
        yield client


@pytest.fixture(scope="module")
def anthropic_client(base_url):
    with anthropic.Anthropic(base_url=base_url, api_key="key", max_retries=0) as client:
        yield client


@pytest.fixture
def create_response(openai_client):
    def send_request(stream=False, **options):
        if not stream:
            return openai_client.responses.create(model="toy", **options)
        with openai_client.responses.stream(model="toy", **options) as events:
            return list(events)[-1].response

    return send_request


@pytest.fixture
def create_message(anthropic_client):
    def send_request(stream=False, **options):
        options = {"model": "toy", "max_tokens": 500, "messages": QUESTION} | options
        if not stream:
            return anthropic_client.messages.create(**options)
        with anthropic_client.messages.stream(**options) as events:
            return events.get_final_message()

    return send_request


def post_json(url, body):
    request = urllib.request.Request(url, json.dumps(body).encode(), {"x-api-key": "key"})
    with urllib.request.urlopen(request) as response:
        return response.read().decode()


def read_named_events(url, body):
    events = []
    for record in post_json(url, body | {"stream": True}).removesuffix("\n\n").split("\n\n"):
        name_line, data_line = record.split("\n")
        events.append(json.loads(data_line.removeprefix("data: ")))
        assert name_line == f"event: {events[-1]['type']}"
    return events


def collapse_repeats(names):
    return [name for name, _ in itertools.groupby(names)]


@with_and_without_streaming
def test_chat_completions_tool_loop(openai_client, stream):
    def complete_chat(messages):
        options = {"model": "toy", "messages": messages, "tools": CHAT_TOOLS}
        if not stream:
            return openai_client.chat.completions.create(**options)
        options["stream_options"] = {"include_usage": True}
        with openai_client.chat.completions.stream(**options) as events:
            return events.get_final_completion()

    first = complete_chat(QUESTION)
    message = first.choices[0].message
    assert (message.reasoning_content, message.content) == ("Look up.", "Checking.")
    assert first.choices[0].finish_reason == "tool_calls"
    assert first.usage.completion_tokens_details.reasoning_tokens >= len("Look up.")
    results = [
        {
            "role": "tool",
            "tool_call_id": call.id,
            "content": WEATHER[json.loads(call.function.arguments)["city"]],
        }
        for call in message.tool_calls
    ]
    second = complete_chat([*QUESTION, message, *results])
    assert second.choices[0].message.content == "Rain, then sun."
    assert second.choices[0].finish_reason == "stop"
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.total_tokens - 1


@with_and_without_streaming
def test_responses_tool_loop(create_response, stream):
    first = create_response(stream, input=QUESTION, tools=RESPONSES_TOOLS)
    reasoning, _, *calls = first.output
    assert (reasoning.content[0].text, first.output_text) == ("Look up.", "Checking.")
    assert first.usage.output_tokens_details.reasoning_tokens >= len("Look up.")
    results = [
        {
            "type": "function_call_output",
            "call_id": call.call_id,
            "output": WEATHER[json.loads(call.arguments)["city"]],
        }
        for call in calls
    ]
    items = [*QUESTION, *first.output, *results]
    second = create_response(stream, input=items, tools=RESPONSES_TOOLS)
    assert (second.output_text, second.status) == ("Rain, then sun.", "completed")
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.total_tokens - 1


@with_and_without_streaming
def test_messages_tool_loop(anthropic_client, create_message, stream):
    first = create_message(stream, tools=ANTHROPIC_TOOLS)
    thinking, text, *calls = first.content
    assert (thinking.thinking, text.text) == ("Look up.", "Checking.")
    assert thinking.signature and first.stop_reason == "tool_use"
    results = [
        {"type": "tool_result", "tool_use_id": call.id, "content": WEATHER[call.input["city"]]}
        for call in calls
    ]
    messages = [*QUESTION, {"role": "assistant", "content": first.content}]
    messages.append({"role": "user", "content": results})
    second = create_message(stream, messages=messages, tools=ANTHROPIC_TOOLS)
    assert (second.content[0].text, second.stop_reason) == ("Rain, then sun.", "end_turn")
    count = anthropic_client.messages.count_tokens(
        model="toy", messages=messages, tools=ANTHROPIC_TOOLS
    )
    assert second.usage.cache_read_input_tokens > first.usage.output_tokens
    assert count.input_tokens == second.usage.input_tokens + second.usage.cache_read_input_tokens


def test_chat_arguments_stream_incrementally_with_token_ids(base_url, scripted_llm):
    url = f"{base_url}/v1/chat/completions"
    body = {"messages": QUESTION, "tools": CHAT_TOOLS, "logprobs": True}
    body |= {"return_token_ids": True, "return_token_sources": True}
    completion = ChatCompletion.model_validate_json(post_json(url, body), strict=True)
    records = post_json(url, body | {"stream": True}).split("\n\n")[:-2]
    events = [
        ChatCompletionChunk.model_validate_json(record[6:], strict=True) for record in records
    ]
    choices = [event.choices[0] for event in events]
    (expected,) = completion.choices
    fragments = [call for choice in choices for call in choice.delta.tool_calls or []]
    for index, call in enumerate(expected.message.tool_calls):
        arguments = [part.function.arguments for part in fragments if part.index == index]
        assert len(arguments) > 2 and "".join(arguments) == call.function.arguments
    assert [choice.token_ids for choice in choices[1:-1]] == [[t] for t in expected.token_ids]
    assert {choice.token_sources[0] for choice in choices[1:-1]} == {"target", "lookup"}
    prompt_ids = scripted_llm.encode(QUESTION, tools=CHAT_TOOLS)
    assert completion.prompt_token_ids == events[0].prompt_token_ids == prompt_ids
    assert len(expected.logprobs.content) == completion.usage.completion_tokens
    assert expected.logprobs.content[-1].token == "</s>"


def test_responses_events_match_the_client_types_and_order(base_url):
    url = f"{base_url}/v1/responses"
    body = {"input": "Weather?", "tools": RESPONSES_TOOLS, "top_logprobs": 1}
    Response.model_validate_json(post_json(url, body), strict=True)
    events = read_named_events(url, body)
    TypeAdapter(list[ResponseStreamEvent]).validate_python(events, strict=True)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))

    def list_item_events(text_type):
        names = [f"{text_type}.delta", f"{text_type}.done"]
        if text_type != "function_call_arguments":
            names = ["content_part.added", *names, "content_part.done"]
        return ["output_item.added", *names, "output_item.done"]

    assert collapse_repeats(event["type"].removeprefix("response.") for event in events) == [
        "created",
        "in_progress",
        *list_item_events("reasoning_text"),
        *list_item_events("output_text"),
        *list_item_events("function_call_arguments") * 2,
        "completed",
    ]
    for index, item in enumerate(events[-1]["response"]["output"]):
        deltas = [event for event in events if "delta" in event and event["output_index"] == index]
        assert {event["item_id"] for event in deltas} == {item["id"]}
        expected = item.get("arguments") or item["content"][0]["text"]
        assert "".join(event["delta"] for event in deltas) == expected
    logprobs = events[-1]["response"]["output"][1]["content"][0]["logprobs"]
    assert "".join(entry["token"] for entry in logprobs).endswith("Checking.")


@pytest.mark.parametrize(
    "text_format",
    [
        {"type": "text"},
        {"type": "json_object"},
        {"type": "json_schema", "name": "location", "schema": SCHEMA, "strict": True},
    ],
)
def test_response_repeats_its_text_format_and_metadata(base_url, text_format):
    """LangChain parses structured output only if the response names its format."""
    url = f"{base_url}/v1/responses"
    body = {"input": "Weather?", "max_output_tokens": 2}
    body |= {"text": {"format": text_format}, "metadata": {"run": "1"}}
    first_event, *_, last_event = read_named_events(url, body)
    for item in (json.loads(post_json(url, body)), first_event["response"], last_event["response"]):
        response = Response.model_validate(item, strict=True)
        assert response.text.format.to_dict(exclude_none=True) == text_format
        assert response.metadata == {"run": "1"}


def test_models_match_both_clients_types(base_url):
    request = urllib.request.Request(f"{base_url}/v1/models/toy", headers={"x-api-key": "key"})
    with urllib.request.urlopen(request) as response:
        document = response.read()
    for model_type in (openai.types.Model, anthropic.types.ModelInfo):
        assert model_type.model_validate_json(document, strict=True).id == "toy"


def test_messages_events_match_the_client_types_and_order(base_url):
    url = f"{base_url}/v1/messages?beta=true"
    body = {"messages": QUESTION, "tools": ANTHROPIC_TOOLS}
    Message.model_validate_json(post_json(url, body), strict=True)
    events = read_named_events(url, body)
    TypeAdapter(list[RawMessageStreamEvent]).validate_python(events, strict=True)
    names = (event.get("delta", {}).get("type", event["type"]) for event in events)
    assert collapse_repeats(names) == [
        "message_start",
        *["content_block_start", "thinking_delta", "signature_delta", "content_block_stop"],
        *["content_block_start", "text_delta", "content_block_stop"],
        *["content_block_start", "input_json_delta", "content_block_stop"] * 2,
        "message_delta",
        "message_stop",
    ]


@with_and_without_streaming
def test_messages_prefill_and_stop_sequence(create_message, stream):
    messages = [*QUESTION, {"role": "assistant", "content": "One,"}]
    message = create_message(stream, messages=messages, stop_sequences=["x", ". One"])
    assert [block.text for block in message.content] == [" two"]
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", ". One")


@with_and_without_streaming
def test_truncated_call_is_reported(create_response, create_message, stream):
    token_count = len(
        '<think>Look up.</think>Checking.<tool_call>{"name": "weather", "arguments": {"c'
    )
    response = create_response(
        stream, input="Weather?", tools=RESPONSES_TOOLS, max_output_tokens=token_count
    )
    assert response.incomplete_details.reason == "max_output_tokens"
    assert [item.status for item in response.output] == ["completed", "completed", "incomplete"]
    message = create_message(stream, tools=ANTHROPIC_TOOLS, max_tokens=token_count)
    assert (message.stop_reason, message.usage.output_tokens) == ("max_tokens", token_count)
    assert message.content[-1].input == ({} if stream else {"INVALID_JSON": '{"c'})


def test_tool_choice_limits_calls(openai_client, create_response, create_message):
    choice = {"type": "tool", "name": "weather", "disable_parallel_tool_use": True}
    message = create_message(tools=ANTHROPIC_TOOLS, tool_choice=choice)
    assert [block.type for block in message.content].count("tool_use") == 1
    response = create_response(input="Weather?", tools=RESPONSES_TOOLS, tool_choice="none")
    assert "function_call" not in [item.type for item in response.output]


def test_structured_output_follows_reasoning(openai_client, anthropic_client):
    class Answer(BaseModel):
        sure: bool

    bias = {"logit_bias": dict.fromkeys(map(str, b" \t\r\n"), -100)}
    response = openai_client.responses.parse(
        model="toy", input="Sure?", text_format=Answer, extra_body=bias
    )
    assert isinstance(response.output_parsed, Answer)
    message = anthropic_client.messages.parse(
        model="toy", messages=QUESTION, max_tokens=500, output_format=Answer
    )
    assert isinstance(message.parsed_output, Answer)


def test_coding_agents_requests_are_accepted(create_response, create_message):
    cache_control = {"cache_control": {"type": "ephemeral"}}

    def send_message(request_hash):
        header = f"x-anthropic-billing-header: cc_version=2; cch={request_hash};"
        system = [{"type": "text", "text": text} | cache_control for text in (header, "Be brief.")]
        edits = [{"type": "clear_thinking_20251015", "keep": "all"}]
        return create_message(
            system=system,
            metadata={"user_id": "a"},
            thinking={"type": "disabled"},
            extra_body={"context_management": {"edits": edits}, "temperature": 1, "top_k": 5},
        )

    assert [block.text for block in send_message("aaaaa").content] == [COUNTING]
    assert send_message("bbbbb").usage.input_tokens == 1
    response = create_response(
        instructions="Be brief.",
        input=[{"role": "developer", "content": [{"type": "input_text", "text": "Go"}]}, *QUESTION],
        store=False,
        include=["reasoning.encrypted_content"],
        reasoning={"effort": "none", "summary": "auto"},
        text={"verbosity": "low"},
        prompt_cache_key="a",
    )
    assert ([item.type for item in response.output], response.output_text) == (
        ["message"],
        COUNTING,
    )


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"store": True}, "store"),
        ({"background": True}, "background"),
        ({"prompt": {"id": "pmpt_1"}}, "prompt"),
        ({"input": [{"id": "msg_1"}]}, "item_reference"),
        ({"truncation": "auto"}, "truncation"),
        ({"tools": [{"type": "web_search"}]}, "web_search"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input_image"),
    ],
)
def test_unbuilt_responses_features_are_rejected_by_name(create_response, options, name):
    with pytest.raises(openai.BadRequestError, match=name):
        create_response(**{"input": "a"} | options)


def test_stored_response_routes_are_rejected_by_name(openai_client):
    with pytest.raises(openai.BadRequestError, match=r"GET /v1/responses/resp_1 .* stores no"):
        openai_client.responses.retrieve("resp_1")


@pytest.mark.parametrize(
    ("options", "error_type", "expected_text"),
    [
        (
            {"extra_headers": {"Authorization": "Bearer wrong", "X-Api-Key": "wrong"}},
            "authentication_error",
            "API key",
        ),
        ({"model": "other"}, "not_found_error", "this server has 'toy'"),
        ({"system": "a" * 9000}, "invalid_request_error", "prompt is too long"),
        ({"system": [{"type": "image"}]}, "invalid_request_error", "'image'"),
        ({"container": "a"}, "invalid_request_error", "container: this parameter isn't"),
    ],
)
def test_messages_errors_use_anthropic_format(create_message, options, error_type, expected_text):
    with pytest.raises(anthropic.APIStatusError) as exception_info:
        create_message(**options)
    body = exception_info.value.body
    assert (body["type"], body["error"]["type"]) == ("error", error_type)
    assert expected_text in body["error"]["message"]


def test_failure_during_a_stream_is_reported_in_each_format(create_response, create_message):
    # The grammar allows only the EOS at its start, and `min_tokens` masks it.
    fields = {"regex": "", "min_tokens": 5, "enable_thinking": False}
    response = create_response(stream=True, input="a", extra_body=fields)
    assert response.status == "failed" and "ruled out" in response.error.message
    with pytest.raises(anthropic.APIStatusError, match="ruled out"):
        create_message(stream=True, extra_body=fields)


def test_anthropic_client_lists_the_model(anthropic_client):
    assert [model.display_name for model in anthropic_client.models.list()] == ["toy"]


def test_tokenize_and_detokenize(base_url):
    def send_request(path, **body):
        return json.loads(post_json(base_url + path, body))

    expected = {"tokens": [256, 195, 169], "count": 3, "max_model_len": 8192}
    assert send_request("/tokenize", prompt="é") == expected
    assert send_request("/tokenize", prompt="", add_special_tokens=False)["tokens"] == []
    assert send_request("/tokenize", prompt="a", return_token_strs=True)["token_strs"][1] == "a"
    assert send_request("/detokenize", tokens=expected["tokens"]) == {"prompt": "<s>é"}
    tokens = send_request("/tokenize", messages=QUESTION, enable_thinking=False)["tokens"]
    prompt = send_request("/detokenize", tokens=tokens, skip_special_tokens=True)["prompt"]
    assert prompt == "[user]Weather?[assistant]<think></think>"


@pytest.mark.parametrize(
    ("path", "body", "expected_text"),
    [
        ("/tokenize", {}, "either prompt or messages"),
        ("/tokenize", {"prompt": "\ud800"}, "unicode"),
        ("/tokenize", {"prompt": "a", "tools": CHAT_TOOLS}, "tools needs messages"),
        ("/detokenize", {"tokens": [-1]}, "outside the vocabulary"),
        ("/detokenize", {"tokens": [1 << 70]}, "outside the vocabulary"),
    ],
)
def test_invalid_tokenization_request_is_a_400(base_url, path, body, expected_text):
    with pytest.raises(urllib.error.HTTPError) as exception_info:
        post_json(base_url + path, body)
    with exception_info.value as response:
        assert response.status == 400 and expected_text in response.read().decode()


def test_wrong_method_reports_the_allowed_one(base_url):
    with pytest.raises(urllib.error.HTTPError) as exception_info:
        post_json(f"{base_url}/v1/models", {})
    with exception_info.value as response:
        assert response.status == 405 and "GET" in response.headers["Allow"]


def test_pydantic_schema_with_uncommon_keywords_is_accepted(openai_client):
    class Record(BaseModel):
        tags: set[str]
        path: Path
        identifier: UUID4

    class Arguments(Record):
        counts: dict[Literal["a", "b"], int]  # Its schema has `propertyNames`.

    function = {"name": "store", "parameters": Arguments.model_json_schema()}
    tools = [{"type": "function", "function": function}]
    schema = Record.model_json_schema()
    response_format = {"type": "json_schema", "json_schema": {"name": "record", "schema": schema}}
    for options in (
        {"tools": tools, "tool_choice": "required"},
        {"response_format": response_format},
    ):
        completion = openai_client.chat.completions.create(
            model="toy", messages=QUESTION, max_tokens=2, verbosity="low", **options
        )
        assert completion.usage.completion_tokens == 2
