"""Properties of every template: nothing is dropped, calls parse back, and grammars fit parsers."""

import json
import random
from dataclasses import replace

import jsonschema
import numpy as np
import pytest
from chat_templates import END_OF_TURN, TEMPLATES, create_tokenizer

from forerun.chat.conversation import ChatOptions, ChatRenderer
from forerun.chat.reply import ReplyDecoder, TextOptions
from forerun.chat.token_decoder import TokenDecoder
from forerun.chat.tools import select_tools
from forerun.sampling.grammar import GrammarCompiler
from forerun.sampling.settings import Settings

USER = {"role": "user", "content": "Go."}
POINT = {"type": "object", "properties": {"label": {"type": "string"}, "x": {"type": "number"}}}
PROPERTIES = {
    "count": {"type": "integer", "minimum": 1, "maximum": 99},
    "flag": {"type": "boolean"},
    "mode": {"type": "string", "enum": ["1", "fast", "faster"]},
    "note": {"type": "string"},
    "path": {"type": "string", "pattern": "^[a-c]{2}$"},
    "points": {"type": "array", "items": {"$ref": "#/$defs/point"}},
    "size": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
}
PARAMETERS = {
    "type": "object",
    "properties": {key: schema | {"description": key} for key, schema in PROPERTIES.items()},
    "required": ["mode", "note"],
    "additionalProperties": False,
    "$defs": {"point": POINT | {"additionalProperties": False}},
}
TOOLS = [
    {"name": "edit", "description": "Edits.", "parameters": PARAMETERS, "strict": True},
    {"name": "edit.all", "strict": True},
]
PLAIN_PIECES = ["a", " b", "12", "true", "é😀", "{", "}", "]", ",", "<", "</tool_call>", "</think>"]
PLAIN_PIECES += ["</parameter>", "</arg_value>", "[TOOL_CALLS]", "<tool_call|>", '<|"|>', "\n"]
ESCAPED_PIECES = ['"', "'", "\\", "\\n", "\t"]
# These write a string between apostrophes or quotes without escaping it.
UNESCAPED_TEMPLATES = ("LFM2.5",)


class RandomlySplitDecoder(TokenDecoder):
    """Returns a byte tokenizer's text in pieces of random lengths, as a real vocabulary does."""

    def __init__(self, tokenizer, rng):
        super().__init__(tokenizer, [])
        self.rng = rng
        self.text = ""

    def decode_token(self, token):
        self.text += super().decode_token(token)
        length = len(self.text) if self.rng.random() < 0.3 else 0
        piece = self.text[:length]
        self.text = self.text[length:]
        return piece

    def flush_text(self):
        text = self.text + super().flush_text()
        self.text = ""
        return text


def parse_tokens(tokenizer, syntax, tokens, rng):
    """Return the message, having checked that the deltas join to it."""
    options = TextOptions(tokenizer.special_tokens, tokenizer.special_tokens)
    decoder = ReplyDecoder(RandomlySplitDecoder(tokenizer, rng), syntax, options)
    deltas = []
    for token in tokens:
        decoder.append_token(token)
        deltas.append(decoder.take_delta())
    message = decoder.finish_message()
    deltas.append(decoder.take_delta())
    assert "".join(delta.content for delta in deltas) == message["content"]
    assert "".join(delta.reasoning for delta in deltas) == message.get("reasoning_content", "")
    call_deltas = [call for delta in deltas for call in delta.tool_calls]
    for index, call in enumerate(message.get("tool_calls", [])):
        first, *rest = [delta for delta in call_deltas if delta.index == index]
        assert (first.id, first.name) == (call["id"], call["function"]["name"])
        arguments = "".join(delta.arguments for delta in [first, *rest])
        assert json.loads(arguments) == call["function"]["arguments"]
        assert len(arguments) < 100 or len(rest) > 5  # The arguments are streamed.
    return message


def create_random_call(rng, pieces):
    def create_text():
        return "".join(rng.choices(pieces, k=rng.randrange(6)))

    optional_arguments = {
        "count": rng.randrange(1, 99),
        "flag": rng.random() < 0.5,
        "path": "ab",
        "points": [{"label": create_text(), "x": -1.5} for _ in range(rng.randrange(3))],
        "size": rng.choice([None, 7]),
    }
    arguments = dict(rng.sample(sorted(optional_arguments.items()), rng.randrange(6)))
    arguments |= {"mode": rng.choice(["1", "fast"]), "note": create_text()}
    if rng.random() < 0.2:
        return {"name": "edit.all", "arguments": {}}
    return {"name": "edit", "arguments": dict(sorted(arguments.items()))}


def render_reply(tokenizer, message, options):
    """Return the tokens that the template writes for `message`, and the syntax for parsing them.

    The tokens are None if the message has to be rendered as several turns.
    """
    renderer = ChatRenderer(tokenizer)
    prompt, syntax = renderer.render_chat([USER], options)
    variables = {"add_generation_prompt": False}
    text, _ = renderer.render_chat([USER, message], replace(options, template_variables=variables))
    markers = syntax.reasoning_format
    if not text.startswith(prompt):  # The generation prompt has reasoning markers of its own.
        prompt = prompt[: prompt.rindex(markers.start if markers.start in prompt else markers.end)]
        prompt = prompt if text.startswith(prompt) else prompt.rstrip()
        assert text.startswith(prompt)
        is_open = text.startswith(markers.end, len(prompt))
        syntax = replace(syntax, reasoning="open" if is_open else "expected")
    tokens = tokenizer.encode_rendered(text[len(prompt) :], 9999)
    end_strings = (*END_OF_TURN, *([] if syntax.has_headers else ["<|end|>"]))
    for index, token in enumerate(tokens):
        if tokenizer.special_tokens.get(token) in end_strings:
            has_more_turns = tokenizer.backend.decode(tokens[index:]).strip()
            return None if has_more_turns else tokens[:index], syntax
    return tokens, syntax


@pytest.mark.parametrize("has_special_tags", [False, True])
@pytest.mark.parametrize("name", TEMPLATES)
def test_rendered_calls_parse_back(name, has_special_tags):
    tokenizer = create_tokenizer(name, has_special_tags)
    rng = random.Random(name)
    pieces = PLAIN_PIECES + ([] if name.startswith(UNESCAPED_TEMPLATES) else ESCAPED_PIECES)
    options = ChatOptions(select_tools(TOOLS, "auto", True))
    checked_count = 0
    for _ in range(12):
        functions = [create_random_call(rng, pieces) for _ in range(rng.choice([0, 1, 1, 1, 3]))]
        content = rng.choice(["", "", "I will\n< do it."]) if functions else "Not now."
        calls = [{"type": "function", "function": function} for function in functions]
        message = {"role": "assistant", "content": content, "tool_calls": calls}
        if rng.random() < 0.5:
            message["reasoning_content"] = "First <tool_call> or\nnot?"
        tokens, syntax = render_reply(tokenizer, message, options)
        if tokens is None or (syntax.has_headers and len(functions) + bool(content) > 1):
            continue
        if syntax.reasoning == "unexpected":
            syntax = replace(syntax, reasoning="expected")
        parsed = parse_tokens(tokenizer, syntax, tokens, rng)
        reply = tokenizer.backend.decode(tokens, skip_special_tokens=False)
        assert [call["function"] for call in parsed.get("tool_calls", [])] == functions, reply
        assert parsed["content"].strip() == content, reply
        if "First" in reply:
            assert parsed["reasoning_content"] == message["reasoning_content"]
        checked_count += 1
    assert checked_count >= 3


@pytest.mark.parametrize("value", ['"exact phrase"', '"a\\n"', "12", "true"])
@pytest.mark.parametrize("name", ["xml", "glm"])
def test_tagged_string_is_verbatim_without_a_grammar(name, value):
    schema = {"type": "string", "minLength": 1}
    properties = {"optional": {"anyOf": [schema, {"type": "null"}]}, "query": schema}
    tool = {"name": "search", "parameters": {"type": "object", "properties": properties}}
    function = {"name": "search", "arguments": dict.fromkeys(properties, value)}
    message = {"role": "assistant", "tool_calls": [{"function": function}]}
    tokenizer = create_tokenizer(name)
    options = ChatOptions(select_tools([tool], "auto", True))
    tokens, syntax = render_reply(tokenizer, message, options)
    parsed = parse_tokens(tokenizer, syntax, tokens, random.Random(0))
    assert parsed["tool_calls"][0]["function"] == function


@pytest.mark.parametrize("name", TEMPLATES)
def test_no_part_of_a_conversation_is_dropped(name):
    renderer = ChatRenderer(create_tokenizer(name))
    rng = random.Random(name)
    for _ in range(8):
        texts = []

        def create_text(texts=texts):
            texts.append(f"text{len(texts):03d}")
            return texts[-1]

        messages = []
        for role in [
            *rng.choices(["system", "developer", "user", "assistant", "tool"], k=5),
            "tool",
        ]:
            if role != "tool":
                messages.append({"role": role, "content": create_text()})
                continue
            calls = []
            for _ in range(rng.choice([1, 2])):
                arguments = rng.choice(['{"note": "%s"}', '{"note": "%s']) % create_text()
                function = {"name": "edit", "arguments": arguments}
                calls.append({"id": f"toolu_{len(texts)}", "function": function})
            content = create_text() if rng.random() < 0.5 else None
            messages.append({"role": "assistant", "content": content, "tool_calls": calls})
            messages += [
                {"role": "tool", "tool_call_id": call["id"], "content": create_text()}
                for call in reversed(calls)
            ]
        tools = [TOOLS[0] | {"description": "Described."}, TOOLS[1]]
        prompt, _ = renderer.render_chat(messages, ChatOptions(select_tools(tools, "auto", True)))
        assert [prompt.count(text) for text in texts] == [1] * len(texts), prompt
        assert "Described." in prompt


@pytest.mark.parametrize("name", TEMPLATES)
def test_ordinary_conversation_is_rendered_as_by_transformers(name):
    tokenizer = create_tokenizer(name)
    messages = [USER, {"role": "assistant", "content": "Done."}, {"role": "user", "content": "Ok?"}]
    expected = tokenizer.hf_tokenizer.apply_chat_template(
        messages, tokenize=False, add_generation_prompt=True
    )
    assert ChatRenderer(tokenizer).render_chat(messages, ChatOptions())[0] == expected


def sample_under_grammar(grammar, tokenizer, rng, prefix=""):
    """Return random tokens, which prefer ending whatever text or list they are in."""
    tokens = tokenizer.encode_rendered(prefix, 999) if prefix else []
    for token in tokens:
        grammar.consume_token(token)
    eos_id = tokenizer.hf_tokenizer.eos_token_id
    endings = ["\n</parameter>", "</arg_value>", "</think>", '"', "'", "]", "}"]
    endings = [tokenizer.encode_rendered(text, 99) for text in endings]
    while eos_id not in tokens:
        assert len(tokens) < 2000, tokenizer.backend.decode(tokens, skip_special_tokens=False)
        allowed = [
            token
            for token in np.flatnonzero(grammar.compute_mask()).tolist()
            if token < 127 or token > 255
        ]
        preferred = [[token] for token in allowed if token > 255]
        preferred += [ids for ids in endings if grammar.compute_mask_after(ids[:-1])[ids[-1]]]
        is_free = rng.random() < 0.6 or not preferred
        for token in [rng.choice(allowed)] if is_free else rng.choice(preferred):
            grammar.consume_token(token)
            tokens.append(token)
    return tokens


def create_compiler(tokenizer):
    return GrammarCompiler(
        tokenizer, len(tokenizer.vocabulary), [tokenizer.hf_tokenizer.eos_token_id]
    )


@pytest.mark.parametrize("name", TEMPLATES)
def test_any_reply_that_the_grammar_allows_has_valid_calls(name):
    rng = random.Random(name)
    tokenizer = create_tokenizer(name, rng.random() < 0.5)
    compiler = create_compiler(tokenizer)
    for tool_choice in ("required", "auto"):
        options = ChatOptions(select_tools(TOOLS, tool_choice, True))
        _, syntax = ChatRenderer(tokenizer).render_chat([USER], options)
        prefix = ""
        if tool_choice == "auto":
            prefix = syntax.reasoning_format.end if syntax.reasoning == "open" else ""
            prefix += syntax.call_format.start or " to="
        for _ in range(3):
            grammar = compiler.create_grammar(Settings(), syntax, tokenizer.special_tokens)
            tokens = sample_under_grammar(grammar, tokenizer, rng, prefix)
            reply = tokenizer.backend.decode(tokens, skip_special_tokens=False)
            calls = parse_tokens(tokenizer, syntax, tokens, rng).get("tool_calls")
            assert calls, reply
            for function in (call["function"] for call in calls):
                schema = PARAMETERS if function["name"] == "edit" else {"const": {}}
                jsonschema.validate(function["arguments"], schema)


@pytest.mark.parametrize("name", TEMPLATES)
def test_grammar_allows_the_calls_that_the_template_writes(name):
    tokenizer = create_tokenizer(name)
    options = ChatOptions(select_tools(TOOLS, "auto", True))
    arguments = {"count": 5, "flag": True, "mode": "fast", "note": "a < b", "size": 7}
    call = {"type": "function", "function": {"name": "edit", "arguments": arguments}}
    tokens, syntax = render_reply(tokenizer, {"role": "assistant", "tool_calls": [call]}, options)
    grammar = create_compiler(tokenizer).create_grammar(
        Settings(), syntax, tokenizer.special_tokens
    )
    reply = tokenizer.backend.decode(tokens, skip_special_tokens=False)
    if syntax.has_headers:
        tokens.pop()  # <|call|> is one of the model's EOS tokens.
    for token in [*tokens, tokenizer.hf_tokenizer.eos_token_id]:
        assert grammar.compute_mask()[token], reply
        grammar.consume_token(token)


@pytest.mark.parametrize("name", TEMPLATES)
def test_corrupted_reply_is_parsed_the_same_at_any_token_boundaries(name):
    tokenizer = create_tokenizer(name)
    rng = random.Random(name)
    options = ChatOptions(select_tools(TOOLS, "auto", True))
    call = {"function": create_random_call(random.Random(3), PLAIN_PIECES + ESCAPED_PIECES)}
    message = {"role": "assistant", "reasoning_content": "Hm.", "tool_calls": [call]}
    original_tokens, syntax = render_reply(tokenizer, message, options)
    for _ in range(10):
        tokens = original_tokens * rng.choice([1, 2])
        for _ in range(rng.randrange(4)):
            index = rng.randrange(len(tokens))
            tokens[index : index + rng.randrange(9)] = rng.choices(original_tokens, k=2)
        stop_strings = rng.choice([[], [": "]])
        text_options = TextOptions(tokenizer.special_tokens, tokenizer.special_tokens, stop_strings)
        outcomes = []
        for token_decoder in (TokenDecoder(tokenizer, []), RandomlySplitDecoder(tokenizer, rng)):
            decoder = ReplyDecoder(token_decoder, syntax, text_options)
            for token in tokens:
                decoder.append_token(token)
            parsed = decoder.finish_message()
            functions = [call["function"] for call in parsed.pop("tool_calls", [])]
            text = decoder.take_delta().text
            outcomes.append((parsed, functions))
            if not (decoder.is_stopped or "\ufffd" in text):
                assert text == tokenizer.backend.decode(tokens)
        assert outcomes[0] == outcomes[1]
