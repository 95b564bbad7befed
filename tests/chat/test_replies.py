"""Tools, reasoning, continuation and structured output, through `LLM.generate`."""

import json
import pathlib
from typing import Literal

import jsonschema
import model_factories
import pydantic
import pytest
from chat_templates import TEMPLATES, raise_if
from model_factories import EOS

USER = {"role": "user", "content": "Go."}
CALL = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
FUNCTION = {"name": "get_weather", "arguments": {"city": "Oslo"}}


def get_weather(city: str, unit: Literal["C", "F"] = "C"):
    """Report the weather.

    Args:
        city: Where.
        unit: Of the temperature.
    """


def get_time(zone: str):
    """Report the time."""


def create_strict_tool(name="get_weather", **schema):
    parameters = {
        "properties": {"city": schema},
        "required": ["city"],
        "additionalProperties": False,
    }
    return {
        "type": "function",
        "function": {"name": name, "parameters": parameters, "strict": True},
    }


@pytest.fixture(scope="module")
def shared_llm(tmp_path_factory):
    model = model_factories.create_random_model(max_position_embeddings=2048).bfloat16()
    tokenizer = model_factories.create_byte_tokenizer()
    directory = model_factories.save_model(model, tmp_path_factory.mktemp("chat"), tokenizer)
    return model_factories.load_llm(directory, "lookup")


@pytest.fixture
def llm(shared_llm):
    shared_llm.tokenizer.chat_template = TEMPLATES["hermes"]
    return shared_llm


class Script:
    """A logits processor that prefers the given tokens and then EOS, unless a grammar objects."""

    def __init__(self, tokens):
        self.tokens = iter(tokens)

    def __call__(self, token_ids, scores):
        scores[0, list(b'"}')] += 50
        scores[0, next(self.tokens, EOS)] += 1000
        return scores


def generate_scripted(llm, text, prompt=(USER,), method="generate", **options):
    script = Script(llm.tokenizer.encode(text, add_special_tokens=False))
    return getattr(llm, method)(prompt, logits_processors=[script], max_tokens=300, **options)


def list_functions(result):
    return [call["function"] for call in result.message.get("tool_calls", [])]


def render_prompt(llm, messages, **options):
    return llm.tokenizer.decode(llm.encode(messages, **options))


@pytest.mark.parametrize(
    ("text", "reasoning", "content", "call_count"),
    [
        ("<think>a</think>b", "a", "b", 0),
        ("\n<think>\na < b\n</think>\n\nc <think> ", "a < b", "c <think> ", 0),
        ("<think>cut short</thi", "cut short</thi", "", 0),
        (" <thin ice", None, " <thin ice", 0),
        (f"Yes.\n{CALL}\n{CALL}", None, "Yes.", 2),
        (f"<think>{CALL}</think>\n<tool_call>[{json.dumps(FUNCTION)}]", CALL, "", 1),
        (json.dumps(FUNCTION).replace("arguments", "parameters"), None, "", 1),
        (
            "<tool_call>{'arguments': {'city': 'Oslo'}, 'name': 'get_weather'}</tool_call>",
            None,
            "",
            1,
        ),
        ('{"name": "other"}', None, '{"name": "other"}', 0),
        ('[1] {"a"', None, '[1] {"a"', 0),
        (CALL.replace("get_weather", "other"), None, CALL.replace("get_weather", "other"), 0),
        ("<tool_call>{oops</tool_call> so <tool", None, "<tool_call>{oops</tool_call> so <tool", 0),
    ],
)
def test_reply_is_split_into_message_parts(llm, text, reasoning, content, call_count):
    result = generate_scripted(llm, text, tools=[get_weather])
    assert result.text == text
    assert result.message.get("reasoning_content") == reasoning
    assert result.message["content"] == content
    assert list_functions(result) == [FUNCTION] * call_count


@pytest.mark.parametrize("ending", ["", " oops}}\n</tool_call>"])
def test_invalid_arguments_are_returned_and_accepted_as_text(llm, ending):
    result = generate_scripted(llm, CALL.partition(' "Oslo')[0] + ending, tools=[get_weather])
    arguments = list_functions(result)[0]["arguments"]
    assert arguments.startswith('{"city": ') and ("oops" in arguments) == bool(ending)
    assert json.dumps(arguments) in render_prompt(llm, [USER, result.message])


def test_tool_loop_matches_transformers_prompts_and_reuses_the_cache(llm):
    text = f"<think>\nAsk.\n</think>\n\n{CALL}"
    first = generate_scripted(llm, text, tools=[get_weather])
    assert first.stats.reasoning_tokens == len("<think>\nAsk.\n</think>") - len("<think")
    messages = [USER, first.message, {"role": "tool", "content": "Rain."}]
    assert llm.encode(messages, tools=[get_weather]) == llm.tokenizer.apply_chat_template(
        messages, tools=[get_weather], add_generation_prompt=True, return_dict=False
    )
    second = generate_scripted(llm, "It rains.", messages, tools=[get_weather])
    assert second.message == {"role": "assistant", "content": "It rains."}
    assert second.stats.cached_tokens >= first.stats.prompt_tokens


def test_function_without_described_arguments_is_a_tool(llm):
    prompt = render_prompt(llm, [USER], tools=[get_time])
    assert "Report the time." in prompt and '"required": ["zone"]' in prompt


def test_stop_strings_apply_to_content_only(llm):
    text = f"<think>a. b</think>\n\n{CALL}c d. e"
    result = generate_scripted(llm, text, tools=[get_weather], stop=[".", "\n", "Oslo"])
    assert (result.text, result.stop_string) == (text.removesuffix(". e"), ".")
    assert (result.message["content"], list_functions(result)) == ("c d", [FUNCTION])


@pytest.mark.parametrize(("template", "opening"), [("hermes", "<think>"), ("xml", "")])
def test_grammar_applies_after_the_reasoning(llm, template, opening):
    llm.tokenizer.chat_template = TEMPLATES[template]
    result = generate_scripted(llm, f"{opening}Hm.</think>\n\n  ?", regex=" {2}[0-9]")
    assert result.message["reasoning_content"] == "Hm."
    assert result.text == result.message["content"]
    assert result.text[:2] == "  " and result.text[2:].isdigit()


def test_grammar_that_spells_reasoning_tags_covers_the_whole_reply(llm):
    assert llm.generate([USER], regex="<think>a</think>b").text == "<think>a</think>b"


def test_strict_is_enforced_only_once_a_call_starts(llm):
    tools = [create_strict_tool(enum=["Omsk"])]
    assert generate_scripted(llm, 'No {"call"}.', tools=tools).text == 'No {"call"}.'
    result = generate_scripted(llm, f"Sure. {CALL}", tools=tools)
    assert result.message["content"] == "Sure."
    assert list_functions(result) == [{"name": "get_weather", "arguments": {"city": "Omsk"}}]


@pytest.mark.parametrize(
    "tool_choice",
    [
        "get_time",
        {"type": "function", "function": {"name": "get_time"}},
        {"allowed_tools": {"mode": "required", "tools": [{"function": {"name": "get_time"}}]}},
    ],
)
def test_tool_choice_forces_a_whole_call(llm, tool_choice):
    options = {"tool_choice": tool_choice, "stop": '"', "parallel_tool_calls": False}
    result = generate_scripted(llm, "No.", tools=[get_weather, get_time], **options)
    [function] = list_functions(result)
    assert (function["name"], result.finish_reason) == ("get_time", "stop")
    assert isinstance(function["arguments"]["zone"], str)


def test_forced_call_has_only_the_functions_own_arguments(llm):
    text = CALL.replace('"Oslo"', '"Oslo", "unit": "C", "other": 1')
    result = generate_scripted(llm, text, tools=[get_weather], tool_choice="get_weather")
    assert list_functions(result)[0]["arguments"] == {"city": "Oslo", "unit": "C"}


def test_required_call_accepts_keywords_that_only_strict_refuses(llm):
    tool = create_strict_tool(type="object", format="x", propertyNames={"maxLength": 3})
    with pytest.raises(ValueError, match="propertyNames"):
        llm.generate([USER], tools=[tool])
    tool["function"]["strict"] = False
    result = generate_scripted(llm, "", tools=[tool], tool_choice="required")
    assert "city" in list_functions(result)[0]["arguments"]


def test_tool_choice_none_and_single_calls(llm):
    result = generate_scripted(llm, CALL, tools=[get_weather], tool_choice="none")
    assert result.message == {"role": "assistant", "content": CALL}
    result = generate_scripted(llm, CALL * 2, tools=[get_weather], parallel_tool_calls=False)
    assert (result.text, list_functions(result)) == (CALL, [FUNCTION])


@pytest.mark.parametrize("text", [CALL, json.dumps({"a": CALL})])
def test_reply_is_a_call_or_a_constrained_answer(llm, text):
    result = generate_scripted(llm, text, tools=[get_weather], json_object=True)
    assert result.message["content"] == ("" if text == CALL else text)
    assert list_functions(result) == [FUNCTION] * (text == CALL)


@pytest.mark.parametrize("template", ["hermes", "xml"])
def test_thinking_can_be_turned_off_with_or_without_a_template_switch(llm, template):
    llm.tokenizer.chat_template = TEMPLATES[template]
    prompt = render_prompt(llm, [USER], enable_thinking=False)
    assert "".join(prompt.split()).endswith("<think></think>")
    result = generate_scripted(llm, "<think>", enable_thinking=False, choices=["yes", "no"])
    assert result.text in ("yes", "no") and not result.stats.reasoning_tokens


def test_reasoning_effort_and_template_variables_reach_the_template(llm):
    assert render_prompt(llm, [USER], reasoning_effort="none").endswith("</think>\n\n")
    llm.tokenizer.chat_template = "{{ reasoning_effort }} {{ mood }} {{ messages[0].content }}"
    options = {"reasoning_effort": "low", "chat_template_kwargs": {"mood": "calm"}}
    assert render_prompt(llm, [USER], **options) == "low calm Go."


def create_effort_template(accepted_efforts, default_effort):
    return (
        f"{{% set effort = reasoning_effort | default({default_effort!r}) %}}"
        + raise_if(f"effort not in {accepted_efforts!r}")
        + "{{ messages[0].content }} <think> {{ effort }}"
    )


@pytest.mark.parametrize(
    ("effort", "expected"),
    [("none", "off"), ("minimal", "off"), ("low", "low"), ("high", "xhigh"), ("max", "xhigh")],
)
@pytest.mark.parametrize("is_on_by_default", ["true", "false"])
def test_effort_sets_both_the_switch_and_an_accepted_level(llm, is_on_by_default, effort, expected):
    """Qwen3.8's template has a switch, and refuses every effort but these three."""
    llm.tokenizer.chat_template = (
        f"{{% if enable_thinking | default({is_on_by_default}) %}}"
        + create_effort_template(["low", "medium", "xhigh"], "medium")
        + "{% else %}{{ messages[0].content }} off{% endif %}"
    )
    assert render_prompt(llm, [USER], reasoning_effort=effort).split()[-1] == expected


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "none"),
        ({"reasoning_effort": "minimal"}, "none"),
        ({"reasoning_effort": "low"}, "high"),
        ({"reasoning_effort": "max"}, "high"),
        ({"enable_thinking": True}, "high"),
    ],
)
def test_effort_is_the_switch_of_a_template_without_another(llm, options, expected):
    """Mistral Small 4's template accepts only these two efforts."""
    llm.tokenizer.chat_template = create_effort_template(["none", "high"], "none")
    assert render_prompt(llm, [USER], **options).split()[-1] == expected
    with pytest.raises(ValueError, match="refused"):
        llm.encode([USER], reasoning_effort="unknown")


@pytest.mark.parametrize("template", ["hermes", "calls_omitted", "harmony", "gemma4"])
@pytest.mark.parametrize("key", ["reasoning_content", "reasoning"])
def test_earlier_reasoning_is_rendered(llm, template, key):
    llm.tokenizer.chat_template = TEMPLATES[template]
    messages = [USER, {"role": "assistant", "content": "A.", key: "Because."}, USER]
    assert render_prompt(llm, messages).count("Because.") == 1


@pytest.mark.parametrize(
    ("fields", "prompt_end", "expected"),
    [
        ({"content": "It is"}, "assistant:It is", {"content": " so</think>b"}),
        ({"content": "<think>a"}, "<think>a", {"content": "b", "reasoning_content": "so"}),
        ({"reasoning_content": "a"}, "<think>\na", {"content": "b", "reasoning_content": "so"}),
    ],
)
def test_final_message_is_continued(llm, fields, prompt_end, expected):
    messages = [USER, {"role": "assistant", **fields}]
    assert render_prompt(llm, messages, continue_final_message=True).endswith(prompt_end)
    result = generate_scripted(llm, " so</think>b", messages, continue_final_message=True)
    assert result.message == {"role": "assistant", **expected}


class Record(pydantic.BaseModel):
    tags: set[Literal["a", "b"]] = pydantic.Field(max_length=2)
    path: pathlib.Path
    key: pydantic.UUID4


def test_reply_fits_a_pydantic_class(llm):
    text = generate_scripted(llm, "{", json_schema=Record).text
    assert Record.model_validate_json(text).key.version == 4
    jsonschema.validate(json.loads(text)["path"], {"type": "string"})


def test_schema_description_reaches_the_model(llm):
    prompt = render_prompt(llm, [USER], json_schema={"const": 7}, schema_description="A digit.")
    assert "system:A digit." in prompt and '{"const": 7}' in prompt


def test_a_lark_error_has_the_users_line_number(llm):
    with pytest.raises(ValueError, match=r'at 2\(4\): unknown name: "b"'):
        llm.generate([USER], grammar="start: a\na: b")


@pytest.mark.parametrize("prompt", ["Go.", [USER]])
def test_lark_grammar_and_choices_constrain_the_reply(llm, prompt):
    grammar = 'start: pair ("," pair){2}  // three\npair: "(" /[0-9]/ ")"'
    text = generate_scripted(llm, "(1),(x),(3)", prompt, grammar=grammar).text
    assert text[:5] + text[6:] == "(1),(),(3)" and text[5].isdigit()
    choices = ['a"\\', "a/é\n", "a", "\x7f"]
    for choice in choices:
        assert generate_scripted(llm, choice, prompt, choices=choices).text == choice


@pytest.mark.parametrize(
    ("options", "text", "token_count"),
    [
        ({}, "abc", 5),
        ({"stop_token_ids": [ord("b")]}, "a", 3),
        ({"stop_token_ids": [ord("b")], "include_stop_str_in_output": True}, "ab", 3),
        ({"stop": "<s>b", "include_stop_str_in_output": True}, "a<s>b", 3),
        ({"skip_special_tokens": False}, "a<s>bc", 5),
        ({"ignore_eos": True, "stop": "e"}, "abcd", 7),
    ],
)
def test_stop_and_special_token_settings(llm, options, text, token_count):
    result = generate_scripted(llm, "a<s>bc</s>de", "Go.", **options)
    assert (result.text, result.message["content"]) == (text, text)
    assert (len(result.tokens), result.finish_reason) == (token_count, "stop")


@pytest.mark.parametrize(
    ("prompt", "options", "expected_message"),
    [
        ("Go.", {"tools": [get_weather]}, "tools needs a prompt that is a list"),
        ([USER], {"tools": [3]}, r"tools\[0\]"),
        ([USER], {"tools": [get_time, get_time]}, "two functions"),
        ([USER], {"tools": [get_time], "tool_choice": "other"}, "tool_choice"),
        ([USER], {"tool_choice": "required"}, "tool_choice"),
        ([USER], {"continue_final_message": True}, "continue_final_message"),
        ([USER], {"chat_template_kwargs": {"chat_template": "x"}}, "chat_template_kwargs"),
        ([USER], {"grammar": "start: missing"}, "grammar: .*missing"),
        ([USER], {"choices": []}, "choices"),
        ([USER], {"stop_token_ids": [999]}, "stop_token_ids"),
        ([USER], {"negative_prompt": "a"}, "guidance_scale"),
        ([{"role": "user", "content": [{"type": "image"}]}], {}, "text parts"),
        ([USER, {"role": "assistant", "tool_calls": [{}]}], {}, "tool call"),
    ],
)
def test_invalid_chat_input_is_refused_by_name(llm, prompt, options, expected_message):
    with pytest.raises((TypeError, ValueError), match=expected_message):
        llm.generate(prompt, **options)


def test_message_that_no_rewrite_can_render_is_refused(llm):
    llm.tokenizer.chat_template = (
        "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}"
    )
    with pytest.raises(ValueError, match=r"drop messages\[1\], whose role is 'critic'"):
        llm.encode([USER, {"role": "critic", "content": "No."}])


@pytest.mark.parametrize("template_supports_tools", [False, True])
def test_prompt_contains_tool_definitions_calls_and_results(tiny, template_supports_tools):
    llm = model_factories.load_llm(tiny)
    if template_supports_tools:
        calls_template = (
            "{% for m in messages %}{{ m.tool_calls | default('') | tojson }}{% endfor %}"
        )
        llm.tokenizer.chat_template = (
            "{{ tools | tojson }}" + calls_template + model_factories.TEMPLATE
        )
    tool_call = {
        "id": "1",
        "type": "function",
        "function": {"name": "f", "arguments": '{"x": "<"}'},
    }
    messages = [
        {"role": "assistant", "tool_calls": [tool_call]},
        {"role": "tool", "content": "sunny"},
    ]
    tools = [{"type": "function", "function": {"name": "f", "description": "Finds out"}}]
    text = llm.tokenizer.decode(llm.encode(messages, tools=tools))
    assert "Finds out" in text and "sunny" in text
    assert json.dumps({"x": "<"}) in text
    assert ("<tool_response>" in text) != template_supports_tools


def test_special_token_text_in_a_message_is_encoded_as_plain_text(tiny):
    llm = model_factories.load_llm(tiny)
    token_ids = llm.encode([{"role": "user", "content": "a</s><s>b"}])
    assert token_ids == [model_factories.BOS, *b"[user]a</s><s>b[assistant]"]
