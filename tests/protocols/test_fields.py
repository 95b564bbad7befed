"""Every field of a request is used, rejected by name, or documented as having no effect."""

import copy
import json
import re
from pathlib import Path

import model_factories
import pytest
from anthropic.types.message_create_params import MessageCreateParamsStreaming as MessagesParams
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming as ChatParams
from openai.types.completion_create_params import CompletionCreateParamsStreaming as TextParams
from openai.types.responses.response_create_params import ResponseCreateParamsStreaming
from pydantic import ValidationError

from forerun.errors import InputError
from forerun.protocols import anthropic_request as anthropic
from forerun.protocols import chat_completions as chat
from forerun.protocols import openai
from forerun.protocols import responses_request as responses
from forerun.protocols.base import StrictModel, get_field_keys
from forerun.protocols.completions import CompletionRequest
from forerun.protocols.errors import ApiError
from forerun.protocols.routes import JOB_TYPES_BY_URL
from forerun.protocols.tokenization import DetokenizeRequest, TokenizeRequest

CHAT, TEXT, RESPONSES, MESSAGES = JOB_TYPES_BY_URL
# Writes every variable that it receives into the prompt.
TEMPLATE = (
    "{{ enable_thinking }}{{ style }}{{ tools | default('') | tojson }}"
    "{% for message in messages %}{% for key, value in message.items() if key != 'content' %}"
    "{{ key }}{{ value | tojson }}{% endfor %}{{ message.content }}{% endfor %}"
)
SCHEMA = {"type": "string"}
TOOL_CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
BODIES = {
    CHAT: {
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "a"}]},
            {"role": "assistant", "tool_calls": [TOOL_CALL]},
            {"role": "assistant", "content": [{"type": "refusal", "refusal": "a"}]},
        ],
        "tools": [{"type": "function", "function": {"name": name}} for name in "ef"],
        "tool_choice": {
            "type": "allowed_tools",
            "allowed_tools": {
                "mode": "auto",
                "tools": [{"type": "function", "function": {"name": "f"}}],
            },
        },
        "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}},
        "stream_options": {},
        "logprobs": True,
    },
    TEXT: {"prompt": "a"},
    RESPONSES: {
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "a"}]},
            {"type": "reasoning"},
            {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "1", "output": "a"},
        ],
        "tools": [{"type": "function", "name": name} for name in "ef"],
        "tool_choice": {
            "type": "allowed_tools",
            "mode": "auto",
            "tools": [{"type": "function", "name": "f"}],
        },
        "text": {"format": {"type": "json_schema", "schema": SCHEMA}},
        "reasoning": {},
    },
    MESSAGES: {
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "a"}]},
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "a"},
                    {"type": "tool_use", "id": "1", "name": "f", "input": {}},
                ],
            },
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1"}]},
        ],
        "tools": [{"name": "f", "input_schema": {}}],
        "tool_choice": {"type": "auto"},
        "thinking": {"type": "enabled"},
        "output_config": {"format": {"type": "json_schema", "schema": SCHEMA}},
        "context_management": {
            "edits": [{"type": "clear_thinking_20251015", "keep": {"type": "all"}}]
        },
    },
}
SETTING_VALUES = {
    "max_tokens": 3,
    "min_tokens": 2,
    "temperature": 0.5,
    "top_k": 2,
    "top_p": 0.5,
    "min_p": 0.1,
    "repetition_penalty": 1.5,
    "presence_penalty": 1,
    "frequency_penalty": 1,
    "seed": 1,
    "regex": "a+",
    "grammar": 'start: "a"',
    "choices": ["a"],
    "stop_token_ids": [1],
    "ignore_eos": True,
    "skip_special_tokens": False,
    "include_stop_str_in_output": True,
    "logprobs_mode": "processed",
    "speculate": False,
}
TEMPLATE_VALUES = {"enable_thinking": False, "chat_template_kwargs": {"style": "b"}}
OPENAI_VALUES = SETTING_VALUES | {"logit_bias": {"1": 2}, "stop": "x"}
OUTPUT_FLAGS = ("return_token_ids", "return_tokens_as_token_ids", "return_token_sources")
CHOICES_VALUES = OPENAI_VALUES | dict.fromkeys(OUTPUT_FLAGS, True)
CHOICES_VALUES |= {
    "n": 2,
    "response_format": {"type": "json_object"},
    "stream_options": {"include_usage": True},
}
FUNCTION_VALUES = {
    "name": "g",
    "description": "b",
    "parameters": {"type": "object"},
    "strict": True,
}
SCHEMA_VALUES = {"schema": {"type": "array"}, "description": "b"}
# For each schema class: its route, its path in the body, and a new value for each of its fields.
# A `type` field is given an unknown value, unless it has one here.
FIELD_CASES = {
    CompletionRequest: (
        TEXT,
        (),
        CHOICES_VALUES | {"prompt": "b", "logprobs": 1, "echo": True, "best_of": 2},
    ),
    chat.ChatCompletionRequest: (
        CHAT,
        (),
        CHOICES_VALUES
        | TEMPLATE_VALUES
        | {
            "messages": [{"role": "user", "content": "b"}],
            "max_completion_tokens": 3,
            "logprobs": False,
            "top_logprobs": 2,
            "tools": [],
            "tool_choice": "required",
            "parallel_tool_calls": False,
            "modalities": ["audio"],
            "reasoning_effort": "low",
            "continue_final_message": True,
            "add_generation_prompt": False,
        },
    ),
    chat.Message: (
        CHAT,
        ("messages", 1),
        {"role": "user", "tool_calls": [TOOL_CALL] * 2}
        | dict.fromkeys(("content", "refusal", "name", "tool_call_id"), "b")
        | dict.fromkeys(("reasoning", "reasoning_content"), "b"),
    ),
    chat.TextPart: (CHAT, ("messages", 0, "content", 0), {"text": "b"}),
    chat.RefusalPart: (CHAT, ("messages", 2, "content", 0), {"refusal": "b"}),
    chat.ToolCall: (
        CHAT,
        ("messages", 1, "tool_calls", 0),
        {"id": "2", "function": {"name": "g", "arguments": "{}"}},
    ),
    chat.FunctionCall: (
        CHAT,
        ("messages", 1, "tool_calls", 0, "function"),
        {"name": "g", "arguments": "{invalid"},
    ),
    chat.Tool: (CHAT, ("tools", 0), {"function": {"name": "g"}}),
    chat.AllowedToolsChoice: (CHAT, ("tool_choice",), {"allowed_tools": {}}),
    chat.AllowedTools: (CHAT, ("tool_choice", "allowed_tools"), {"mode": "required", "tools": []}),
    openai.Function: (CHAT, ("tools", 0, "function"), FUNCTION_VALUES),
    openai.ResponseFormat: (CHAT, ("response_format",), {"json_schema": SCHEMA_VALUES}),
    openai.Schema: (CHAT, ("response_format", "json_schema"), SCHEMA_VALUES),
    openai.StreamOptions: (
        CHAT,
        ("stream_options",),
        {"include_usage": True, "include_obfuscation": True},
    ),
    responses.ResponsesRequest: (
        RESPONSES,
        (),
        OPENAI_VALUES
        | TEMPLATE_VALUES
        | {
            "input": "b",
            "instructions": "b",
            "metadata": {"a": "b"},
            "max_output_tokens": 3,
            "include": ["message.output_text.logprobs"],
            "top_logprobs": 2,
            "tools": [],
            "tool_choice": {"type": "function", "name": "f"},
            "parallel_tool_calls": False,
            "reasoning": {"effort": "low"},
            "text": {"format": {"type": "json_object"}},
            "truncation": "auto",
            "store": True,
            "background": True,
        },
    ),
    responses.MessageItem: (RESPONSES, ("input", 0), {"role": "developer", "content": "b"}),
    responses.TextPart: (RESPONSES, ("input", 0, "content", 0), {"text": "b"}),
    responses.ReasoningItem: (
        RESPONSES,
        ("input", 1),
        dict.fromkeys(("content", "summary"), ({"type": "summary_text", "text": "b"},)),
    ),
    responses.FunctionCallItem: (
        RESPONSES,
        ("input", 2),
        {"call_id": "2", "name": "g", "arguments": "{invalid"},
    ),
    responses.FunctionOutputItem: (RESPONSES, ("input", 3), {"call_id": "2", "output": "b"}),
    responses.FunctionTool: (RESPONSES, ("tools", 0), FUNCTION_VALUES),
    responses.AllowedToolsChoice: (RESPONSES, ("tool_choice",), {"mode": "required", "tools": []}),
    responses.FunctionChoice: (RESPONSES, ("tool_choice", "tools", 0), {"name": "e"}),
    responses.TextConfig: (RESPONSES, ("text",), {"format": {"type": "text"}}),
    responses.SchemaFormat: (
        RESPONSES,
        ("text", "format"),
        SCHEMA_VALUES | {"name": "b", "strict": True},
    ),
    responses.ReasoningConfig: (RESPONSES, ("reasoning",), {"effort": "none", "mode": "pro"}),
    anthropic.MessagesRequest: (
        MESSAGES,
        (),
        SETTING_VALUES
        | TEMPLATE_VALUES
        | {
            "messages": [{"role": "user", "content": "b"}],
            "system": "b",
            "stop_sequences": ["x"],
            "tools": [],
            "tool_choice": {"type": "none"},
            "thinking": {"type": "disabled"},
            "output_config": {},
            "context_management": {"edits": [{"type": "compact_20260112"}]},
        },
    ),
    anthropic.Message: (MESSAGES, ("messages", 0), {"role": "system", "content": "b"}),
    anthropic.TextBlock: (MESSAGES, ("messages", 0, "content", 0), {"text": "b"}),
    anthropic.ThinkingBlock: (MESSAGES, ("messages", 1, "content", 0), {"thinking": "b"}),
    anthropic.ToolUseBlock: (
        MESSAGES,
        ("messages", 1, "content", 1),
        {"id": "2", "name": "g", "input": {"b": 1}},
    ),
    anthropic.ToolResultBlock: (
        MESSAGES,
        ("messages", 2, "content", 0),
        {"tool_use_id": "2", "content": "b", "is_error": True, "status": "failed"},
    ),
    anthropic.Tool: (
        MESSAGES,
        ("tools", 0),
        {"name": "g", "description": "b", "input_schema": {"type": "object"}}
        | {"input_examples": [{}], "strict": True},
    ),
    anthropic.ToolChoice: (
        MESSAGES,
        ("tool_choice",),
        {"type": "any", "name": "f", "disable_parallel_tool_use": True},
    ),
    anthropic.Thinking: (MESSAGES, ("thinking",), {"type": "disabled", "budget_tokens": 1024}),
    anthropic.OutputConfig: (
        MESSAGES,
        ("output_config",),
        {"effort": "low", "format": {"type": "json_schema", "schema": {}}},
    ),
    anthropic.OutputFormat: (MESSAGES, ("output_config", "format"), {"schema": {}}),
    anthropic.ContextManagement: (MESSAGES, ("context_management",), {"edits": [{"type": "b"}]}),
    anthropic.KeepThinkingEdit: (MESSAGES, ("context_management", "edits", 0), {"keep": 1}),
    anthropic.AllThinkingTurns: (MESSAGES, ("context_management", "edits", 0, "keep"), {}),
}
ROUTE_FIELDS = {"model", "stream"}  # Read by the HTTP route, and tested in tests/server.
CLIENT_KEYS = {
    name
    for parameters in (ChatParams, TextParams, ResponseCreateParamsStreaming, MessagesParams)
    for name in parameters.__annotations__
}


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    model = model_factories.create_random_model(max_position_embeddings=2048).bfloat16()
    tokenizer = model_factories.create_byte_tokenizer()
    tokenizer.chat_template = TEMPLATE
    directory = tmp_path_factory.mktemp("fields")
    return model_factories.load_llm(
        model_factories.save_model(model, directory, tokenizer, eos_token_id=model_factories.EOS)
    )


def describe_job(llm, url, body, **defaults):
    """Return everything that determines the response, or the error message."""
    job_type = JOB_TYPES_BY_URL[url]
    try:
        job = job_type(llm, "toy", job_type.request_type.model_validate(body), defaults)
    except (ApiError, ValidationError) as error:
        return ApiError.from_exception(error).message
    except InputError as error:
        return str(error)
    # Their effects on the response are tested in tests/server.
    included = dict.fromkeys(("echo", "stream_options", "metadata", *OUTPUT_FLAGS), True)
    included["text"] = {"format": {"name", "strict"}}
    output_fields = job.api_request.model_dump(include=included)
    return [(item.prompt_ids, item.request.sampler.settings, output_fields) for item in job.choices]


def describe_modified_job(llm, model, /, **changes):
    url, path, _ = FIELD_CASES[model]
    body = copy.deepcopy(BODIES[url])
    target = body
    for key in path:
        target = target[key]
    target |= changes
    return describe_job(llm, url, json.loads(json.dumps(body)))


def list_field_values(model):
    values = FIELD_CASES[model][2]
    return {"type": "unknown"} | values if "type" in model.model_fields else values


def list_leaf_classes(base):
    subclasses = base.__subclasses__()
    return {leaf for subclass in subclasses for leaf in list_leaf_classes(subclass)} or {base}


def test_every_field_has_a_test_value():
    # The tokenization routes have no job, and `PlainFormat` has only a type.
    exempt_models = {TokenizeRequest, DetokenizeRequest, responses.PlainFormat}
    assert list_leaf_classes(StrictModel) - exempt_models <= set(FIELD_CASES)
    for model in FIELD_CASES:
        assert get_field_keys(model) - ROUTE_FIELDS == set(list_field_values(model))


@pytest.mark.parametrize("model", FIELD_CASES)
def test_every_field_is_used_or_rejected_by_name(llm, model):
    baseline = describe_modified_job(llm, model)
    assert isinstance(baseline, list), baseline
    for name, value in list_field_values(model).items():
        outcome = describe_modified_job(llm, model, **{name: value})
        if isinstance(outcome, str):
            assert name in outcome, name
        else:
            assert outcome != baseline, name


@pytest.mark.parametrize("model", FIELD_CASES)
def test_other_keys_are_rejected_by_name_or_documented(llm, model):
    documentation = (Path(__file__).parents[2] / "docs/server.md").read_text()
    baseline = describe_modified_job(llm, model)
    names = (CLIENT_KEYS | model.ignored_keys | {"refusal", "no_such_key"}) - get_field_keys(model)
    for name in names:
        outcome = describe_modified_job(llm, model, **{name: "b"})
        if name in model.ignored_keys:
            assert outcome == baseline and f"`{name}`" in documentation, name
        else:
            assert re.search(f"{name}(: this parameter)? isn't supported", outcome), outcome
    assert describe_modified_job(llm, model, **dict.fromkeys(names)) == baseline


@pytest.mark.parametrize(
    ("model", "changes", "equivalent_changes"),
    [
        (anthropic.Thinking, {"type": "between_tools"}, {"type": "disabled"}),
        (anthropic.Thinking, {"block_binding": {"prefix_mismatch_behavior": "drop_block"}}, {}),
        (anthropic.ToolResultBlock, {"status": "failed"}, {"is_error": True}),
        (anthropic.ToolResultBlock, {"status": "completed"}, {}),
        (anthropic.Tool, {"allowed_callers": ["direct"]}, {}),
        (anthropic.KeepThinkingEdit, {"keep": "all"}, {"keep": {"type": "all"}}),
        (anthropic.MessagesRequest, {"diagnostics": {"previous_message_id": None}}, {}),
        (chat.Message, {"type": "text"}, {}),
        (responses.FunctionTool, {"defer_loading": False, "output_schema": SCHEMA}, {}),
        (responses.FunctionCallItem, {"caller": {"type": "direct"}}, {}),
        (responses.ReasoningConfig, {"mode": "standard"}, {}),
        (responses.ResponsesRequest, {"max_tool_calls": 1}, {}),
    ],
)
def test_equivalent_client_fields_give_the_same_job(llm, model, changes, equivalent_changes):
    outcome = describe_modified_job(llm, model, **changes)
    assert isinstance(outcome, list), outcome
    assert outcome == describe_modified_job(llm, model, **equivalent_changes)


def test_call_output_without_an_id_is_linked_by_position(llm):
    (choice,) = describe_modified_job(llm, responses.FunctionOutputItem, call_id=None)
    assert 'tool_call_id"1"' in llm.tokenizer.decode(choice[0])


def iterate_corruptions(value, replacement):
    """Yield copies of `value` in which one node, at any depth, is `replacement`."""
    yield replacement
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            for child in iterate_corruptions(value[key], replacement):
                corrupted = value.copy()
                corrupted[key] = child
                yield corrupted


@pytest.mark.parametrize("url", JOB_TYPES_BY_URL)
def test_corrupted_value_raises_only_client_errors(llm, url):
    outcomes = [
        describe_job(llm, url, body)  # Any other exception would be a 500.
        for replacement in (None, "", "\ud800", [], {}, [{}], 10**30)
        for body in iterate_corruptions(BODIES[url], replacement)
    ]
    assert sum(isinstance(outcome, str) for outcome in outcomes) > len(outcomes) / 2


def test_error_in_a_union_lists_every_accepted_type(llm):
    message = describe_job(llm, TEXT, {"prompt": [0.5]})
    assert message.startswith("prompt.0: ") and "integer" in message and "string" in message


def test_unknown_key_before_a_required_field_is_the_reported_error(llm):
    message = describe_job(llm, TEXT, {"suffix": "b"} | BODIES[TEXT])
    assert message == "suffix: this parameter isn't supported"


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ({"max_tokens": 3, "max_completion_tokens": 4}, "max_completion_tokens"),
        ({"regex": "a"}, "regex"),
        ({"response_format": {"type": "json_object", "json_schema": {}}}, "json_schema"),
        (
            {"tool_choice": {"type": "function", "function": {"name": "f", "parameters": {}}}},
            "tool_choice",
        ),
    ],
)
def test_conflicting_fields_are_rejected_by_name(llm, changes, name):
    assert name in describe_modified_job(llm, chat.ChatCompletionRequest, **changes)


@pytest.mark.parametrize(
    ("prefix", "value", "expected_text"),
    [
        ("", True, "enable_thinking: "),
        ("", False, "[user]a[assistant]"),
        ("<think>", False, "</think>"),
    ],
)
def test_enable_thinking_without_a_template_switch(llm, monkeypatch, prefix, value, expected_text):
    monkeypatch.setattr(llm.tokenizer, "chat_template", prefix + model_factories.TEMPLATE)
    body = {"messages": [{"role": "user", "content": "a"}], "enable_thinking": value}
    outcome = describe_job(llm, CHAT, body)
    text = outcome if isinstance(outcome, str) else llm.tokenizer.decode(outcome[0][0])
    assert expected_text in text


@pytest.mark.parametrize("url", JOB_TYPES_BY_URL)
def test_request_overrides_server_defaults(llm, url):
    def get_settings(**fields):
        defaults = {"max_tokens": 40, "temperature": 0.5, "seed": None, "enable_thinking": False}
        return describe_job(llm, url, BODIES[url] | fields, **defaults)[0][1]

    assert (get_settings().max_tokens, get_settings().temperature) == (40, 0.5)
    settings = get_settings(max_tokens=3, temperature=0, top_k=-1)
    assert (settings.max_tokens, settings.temperature) == (3, 0)


def test_request_overrides_a_default_that_it_excludes(llm):
    settings = describe_job(llm, CHAT, BODIES[CHAT], regex="a")[0][1]
    assert (settings.regex, settings.json_schema) == (None, SCHEMA)
    outcome = describe_job(llm, MESSAGES, BODIES[MESSAGES], enable_thinking=False)
    assert bytes(outcome[0][0]).startswith(b"True")


ITEM_COUNT = 100_000
MANY_KEYS = dict.fromkeys(map(str, range(ITEM_COUNT)), "a")
MANY_FLOATS = [0.5] * ITEM_COUNT


@pytest.mark.parametrize(
    ("url", "changes", "name"),
    [
        (TEXT, {"prompt": MANY_FLOATS}, "prompt"),
        (TEXT, {"prompt": [MANY_FLOATS]}, "prompt"),
        (TEXT, {"prompt": [[0.5]] * ITEM_COUNT}, "prompt"),
        (TEXT, {"stop": MANY_FLOATS}, "stop"),
        (TEXT, {"stop_token_ids": MANY_FLOATS}, "stop_token_ids"),
        (TEXT, {"choices": MANY_FLOATS}, "choices"),
        (TEXT, {"logit_bias": MANY_KEYS}, "logit_bias"),
        (TEXT, {"logit_bias": dict.fromkeys(MANY_KEYS, 1)}, "logit_bias"),
        (TEXT, MANY_KEYS, "0"),
        (CHAT, {"messages": [{}] * ITEM_COUNT}, "messages"),
        (CHAT, {"messages": [{"role": "user", "content": MANY_FLOATS}]}, "messages"),
        (CHAT, {"messages": [{"role": "user", "tool_calls": MANY_FLOATS}]}, "messages"),
        (CHAT, {"messages": [{"role": "user"} | MANY_KEYS]}, "messages"),
        (CHAT, {"tools": MANY_FLOATS}, "tools"),
        (CHAT, {"modalities": MANY_FLOATS}, "modalities"),
        (RESPONSES, {"input": MANY_FLOATS}, "input"),
        (RESPONSES, {"include": MANY_FLOATS}, "include"),
        (MESSAGES, {"system": MANY_FLOATS}, "system"),
        (MESSAGES, {"messages": [{"role": "user", "content": MANY_FLOATS}]}, "messages"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_items_build_a_bounded_number_of_errors(url, changes, name):
    with pytest.raises(ValidationError) as exception_info:
        JOB_TYPES_BY_URL[url].request_type.model_validate(BODIES[url] | changes)
    assert exception_info.value.error_count() < 10
    assert ApiError.from_exception(exception_info.value).param == name
