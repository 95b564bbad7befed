"""Structured output, checked by jsonschema and by `re`."""

import json
import random
import re

import jsonschema
import model_factories
import pydantic
import pytest
import transformers
from model_factories import EOS, create_successor_table

from forerun.chat.tokenizer import Tokenizer
from forerun.sampling.grammar import GrammarCompiler
from forerun.sampling.settings import Settings

QUOTE_BIAS = {ord('"'): 5.0}  # so that a random model's strings end


def create_random_schema(rng, depth=0):
    minimum = rng.randrange(-50, 50)
    leaves = [
        {"type": "boolean"},
        {"type": "null"},
        {"type": "integer", "minimum": minimum, "maximum": minimum + rng.randrange(200)},
        {"type": "number", "minimum": 0, "maximum": 9},
        {"type": "string", "maxLength": rng.randrange(1, 9)},
        {"type": "string", "pattern": "^[a-f]{2}-[0-9]+$", "maxLength": 6},
        {"enum": ["red", "grün", 7, None]},
        {"const": {"a": [1, "é"]}},
    ]
    kind = rng.randrange(depth == 0, 4) if depth < 2 else 0
    subschemas = [
        create_random_schema(rng, depth + 1) for _ in range(rng.randrange(1, 4) if kind else 0)
    ]
    if kind == 1:
        fields = dict(zip(("name", "two words", "ключ"), subschemas, strict=False))
        constraints = {"required": list(fields)[rng.randrange(2) :], "additionalProperties": False}
        return {"type": "object", "properties": fields} | constraints
    if kind == 2:
        return {"type": "array", "items": subschemas[0], "minItems": 1, "maxItems": 3}
    return {"anyOf": subschemas} if kind else rng.choice(leaves)


def test_random_schema_completions_validate_or_reach_max_tokens(tmp_path):
    model_directory = model_factories.save_model(
        model_factories.create_random_model(),
        tmp_path,
        model_factories.create_byte_tokenizer(),
        eos_token_id=EOS,
    )
    llm = model_factories.load_llm(model_directory, "lookup")
    rng = random.Random(0)
    finished_count = 0
    for seed in range(200):
        schema = create_random_schema(rng)
        options = {"json_schema": schema, "temperature": 1, "seed": seed, "max_tokens": 80}
        result = llm.generate("x", **options)
        if result.finish_reason == "stop":
            jsonschema.validate(json.loads(result.text), schema)
            finished_count += 1
        else:
            assert len(result.tokens) == 80
        if seed % 10 == 0:
            assert llm.generate("x", speculate=False, **options).tokens == result.tokens
    assert finished_count > 150


def test_regex_and_json_object_constrain_output(tiny):
    llm = model_factories.load_llm(tiny, "lookup")
    pattern = r"(\d{3}-){2}[A-Z]é"
    for seed in range(5):
        assert re.fullmatch(
            pattern, llm.generate("x", regex=pattern, temperature=1, seed=seed).text
        )
    biases = QUOTE_BIAS | {ord("}"): 7.0}
    text = llm.generate("x", json_object=True, logit_bias=biases, max_tokens=300).text
    assert isinstance(json.loads(text), dict)


def test_json_whitespace_is_allowed_but_bounded(tiny):
    def generate_text(byte):
        llm = model_factories.load_llm(tiny)
        return llm.generate("x", json_schema={"const": [1]}, logit_bias={byte: 99}).text

    assert generate_text(ord(" ")) == "[ 1 ]"
    assert generate_text(ord("\n")).count("\n") == 2


def test_grammar_is_not_advanced_past_its_end(scripted):
    table = create_successor_table(
        260, {ord("A"): ord("{"), ord("{"): ord("}"), ord("}"): EOS, EOS: ord("X")}
    )
    llm = scripted(table, model_factories.create_byte_tokenizer(), eos_token_id=EOS)
    result = llm.generate("{}A", json_schema={"const": {}})
    assert (result.text, result.tokens, result.finish_reason) == ("{}", [*b"{}", EOS], "stop")


def test_forced_tokens_take_one_pass(scripted):
    llm = scripted(
        create_successor_table(260, {0: 0}),
        model_factories.create_byte_tokenizer(),
        eos_token_id=EOS,
    )
    chunks = list(llm.stream("A", regex="The answer is (yes|no)"))
    assert "".join(chunk.text for chunk in chunks) == "The answer is no"
    assert {chunk.source for chunk in chunks[1:13]} == {"grammar"}
    assert chunks[-1].stats.passes <= 2


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"regex": "(a"}, "regex: "),
        ({"regex": "a\\"}, "regex: .*unescaped backslash"),
        ({"grammar": 'start: "a"\n} | %lark {\nstart: "b"'}, r"grammar: 2\(1\): expecting rule"),
        ({"json_schema": {"type": "lamp"}}, "^json_schema: failed .*: lamp$"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        (
            {"json_schema": {"title": "T", "properties": {"a": {"uniqueItems": True}}}},
            "uniqueItems",
        ),
        ({"json_schema": {"$ref": "other.json"}}, "json_schema: "),
        ({"json_schema": {"const": "a" * 70_000}}, "exceeds 65536 characters"),
        ({"json_schema": "{}"}, "as a dict"),
        ({"json_object": True, "regex": "a"}, "only one"),
    ],
)
def test_invalid_grammar_is_rejected(tiny, options, pattern):
    with pytest.raises((TypeError, ValueError), match=pattern):
        model_factories.load_llm(tiny).stream("x", **options)


def test_draft_tokens_are_constrained_by_the_grammar(scripted, drafter):
    """Without the grammar, the target and the drafter would both predict "!" after each letter."""
    table = create_successor_table(260, {ord("a"): ord("b"), ord("b"): ord("a")}, 9)
    table[:, ord("!")] = 20
    llm = scripted(table, model_factories.create_byte_tokenizer(), eos_token_id=EOS)
    result = llm.generate("ababab", regex="([ab]{2}, ){5}")
    assert result.text == "ab, " * 5
    assert result.tokens == llm.generate("ababab", regex="([ab]{2}, ){5}", speculate=False).tokens
    assert result.stats.passes <= {"perfect": 2, "eagle": 2, "merged": 2}.get(drafter, 10)


@pytest.fixture(scope="module")
def byte_grammar_compiler():
    return GrammarCompiler(Tokenizer("bytes", model_factories.create_byte_tokenizer()), 260, [EOS])


def is_accepted(compiler, schema, text):
    grammar = compiler.create_grammar(Settings(json_schema=schema))
    return bool(grammar.compute_mask_after(list(text.encode()))[EOS])


@pytest.mark.parametrize(
    "number",
    [2**53, 2**53 + 1, -1234567890123456789, 10**18, 10**30, 0.1 + 0.2, 1 - 1e-16, 1e-30, 2.5],
)
def test_schema_number_is_reproduced_exactly_or_rejected(tiny, number):
    llm = model_factories.load_llm(tiny)
    for schema, expected in [
        ({"enum": [number]}, number),
        ({"$ref": "#/$defs/enum", "$defs": {"enum": {"const": [number]}}}, [number]),
        ({"type": "number", "minimum": number, "maximum": number}, number),
    ][: 3 if isinstance(number, int) else 2]:
        try:
            text = llm.generate("x", json_schema=schema, max_tokens=200).text
        except ValueError as error:
            assert repr(number) in str(error) and number != 2.5
        else:
            assert json.loads(text) == expected


@pytest.mark.parametrize("keyword", ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"])
@pytest.mark.parametrize("bound", [2**53 - 1, 2**53, 2**53 + 3, 10**17, 2**63 - 1, 2**64 - 1])
def test_large_bound_is_enforced_exactly_or_rejected(byte_grammar_compiler, keyword, bound):
    schema = {"type": "integer", keyword: bound}
    try:
        byte_grammar_compiler.create_grammar(Settings(json_schema=schema))
    except ValueError as error:
        assert f"{keyword}={bound}" in str(error) and bound >= 2**53
        return
    for value in (bound - 1, bound, bound + 1):
        expected = jsonschema.Draft202012Validator(schema).is_valid(value)
        assert is_accepted(byte_grammar_compiler, schema, str(value)) == expected


def test_schema_cannot_override_grammar_options(byte_grammar_compiler):
    options = {"lenient": True, "whitespace_pattern": " +", "item_separator": ";"}
    schema = {"type": "array", "x-guidance": options}
    assert is_accepted(byte_grammar_compiler, schema, "[1, 2]")
    assert not is_accepted(byte_grammar_compiler, schema, "[1,     2]")
    with pytest.raises(ValueError, match="uniqueItems"):
        is_accepted(byte_grammar_compiler, schema | {"uniqueItems": True}, "[]")


def test_pydantic_set_warns_unless_duplicates_could_fail_validation(byte_grammar_compiler):
    class Tags(pydantic.BaseModel):
        ids: set[int] = pydantic.Field(min_length=1)

    class Pair(pydantic.BaseModel):
        ids: set[int] = pydantic.Field(min_length=2)

    text = '{"ids":[1,1]}'
    with pytest.warns(UserWarning, match="uniqueItems is not enforced"):
        assert is_accepted(byte_grammar_compiler, Tags, text)
    assert Tags.model_validate_json(text).ids == {1}
    with pytest.raises(ValueError, match="uniqueItems"):
        is_accepted(byte_grammar_compiler, Pair, text)


def test_regex_can_end_with_an_escaped_backslash(tiny):
    assert model_factories.load_llm(tiny).generate("x", regex=r"a\\").text == "a\\"


@pytest.mark.parametrize("pattern", [r"^\d$", r"\d", r"^\d+$", r"^[\d.]{1,2}$", r"^\w$"])
def test_schema_pattern_character_classes_are_ascii(byte_grammar_compiler, pattern):
    schema = {"type": "string", "pattern": pattern}
    assert is_accepted(byte_grammar_compiler, schema, '"3"')
    assert not is_accepted(byte_grammar_compiler, schema, '"٣"')


OPEN_OBJECT = {"type": "object", "properties": {"é": {"type": "string"}}}


@pytest.mark.parametrize(
    "schema",
    [
        OPEN_OBJECT,
        OPEN_OBJECT | {"additionalProperties": False},
        OPEN_OBJECT | {"required": ["é", "b"]},
        OPEN_OBJECT | {"required": ["é"], "maxProperties": 1},
        {"allOf": [OPEN_OBJECT, {"properties": {"b": {"type": "integer"}}}]},
        {"allOf": [OPEN_OBJECT, {"additionalProperties": {"type": "string"}}]},
        {"allOf": [OPEN_OBJECT, {"properties": {"é": {}}, "additionalProperties": False}]},
        {"$ref": "#/$defs/base", "$defs": {"base": OPEN_OBJECT}, "required": ["é"]},
        {"oneOf": [OPEN_OBJECT, {"type": "null"}]},
    ],
)
def test_strings_can_contain_unicode_escapes(byte_grammar_compiler, schema):
    texts = ["{}", '{"é":1}', r'{"\u00e9":1}', r'{"é":"\u00e9"}', r'{"é":"\ud83d\ude00","b":1}']
    for text in [*texts, '{"é":"","b":""}']:
        expected = jsonschema.Draft202012Validator(schema).is_valid(json.loads(text))
        assert is_accepted(byte_grammar_compiler, schema, text) == expected, text


def create_reference_chain(length):
    definitions = {f"{index}": {"$ref": f"#/$defs/{index + 1}"} for index in range(length)}
    return {"$ref": "#/$defs/0", "$defs": definitions | {f"{length}": {"type": "null"}}}


def create_nested_schema(depth):
    schema = {}
    for _ in range(depth):
        schema = {"items": schema}
    return schema


@pytest.mark.parametrize(
    "options",
    [
        {"json_schema": create_reference_chain(1100)},
        {"json_schema": create_nested_schema(5000)},
        {"json_schema": {"type": "string", "pattern": "^" + "a?" * 30_000 + "$"}},
        {"regex": "a?" * 30_000},
        {"regex": "\ud800"},
        {"json_schema": {"const": float("nan")}},
    ],
)
def test_grammar_exceeding_compile_limits_is_rejected(byte_grammar_compiler, options):
    with pytest.raises(ValueError, match=f"^{next(iter(options))}: "):
        byte_grammar_compiler.create_grammar(Settings(**options))
    assert is_accepted(byte_grammar_compiler, create_reference_chain(50), "null")


def test_grammar_failure_does_not_affect_other_requests():
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_factories.SMALL_MODEL_ID)
    compiler = GrammarCompiler(
        Tokenizer("small", tokenizer), len(tokenizer), [tokenizer.eos_token_id]
    )
    settings = Settings(regex=r"(\w+[ ,.]*){1,200}")
    concurrent_grammar = compiler.create_grammar(settings)
    failing_grammar = compiler.create_grammar(settings)
    expected_mask = concurrent_grammar.compute_mask()
    with pytest.raises(ValueError, match="grammar matching failed"):
        for token in tokenizer.encode("The quick brown fox jumps over the lazy dog. " * 30):
            failing_grammar.compute_mask()
            failing_grammar.consume_token(token)
    for grammar in (concurrent_grammar, compiler.create_grammar(settings)):
        assert (grammar.compute_mask() == expected_mask).all()
        grammar.consume_token(tokenizer.encode("Hi")[0])
        assert grammar.compute_mask()[tokenizer.eos_token_id]


@pytest.mark.parametrize(
    ("options", "expected_tokens"),
    [({}, [*b"yes", EOS]), ({"min_tokens": 9}, [*b"yes", EOS]), ({"max_tokens": 3}, [*b"yes"])],
)
def test_completed_grammar_ends_with_eos_unless_at_max_tokens(tiny, options, expected_tokens):
    result = model_factories.load_llm(tiny).generate("x", regex="yes", logprobs=0, **options)
    assert (result.text, result.tokens, result.finish_reason) == ("yes", expected_tokens, "stop")
    assert [entry.token for entry in result.logprobs] == expected_tokens


def test_grammar_completes_on_a_model_without_eos(tmp_path):
    tokenizer = model_factories.create_byte_tokenizer()
    tokenizer.eos_token = None
    llm = model_factories.load_llm(
        model_factories.save_model(model_factories.create_random_model(), tmp_path, tokenizer),
        "lookup",
    )
    result = llm.generate("x", regex="yes")
    assert (result.tokens, result.finish_reason) == ([*b"yes"], "stop")


def test_grammar_matches_added_tokens_and_encodes_special_tokens_as_text(tmp_path):
    tokenizer = model_factories.create_byte_tokenizer()
    tokenizer.add_tokens(["<think>"])
    think_id = tokenizer.convert_tokens_to_ids("<think>")
    table = create_successor_table(260, {ord("x"): think_id, think_id: ord("a"), ord("a"): EOS})
    llm = model_factories.load_llm(
        model_factories.save_model(
            model_factories.create_scripted_model(table), tmp_path, tokenizer
        )
    )
    for regex in ("<think>.*", "(<think>|no)a", "[<>a-z]+"):
        result = llm.generate("x", regex=regex, max_tokens=20)
        assert (result.text, result.tokens) == ("<think>a", [think_id, ord("a"), EOS])
    assert llm.generate("x", regex="a<s>b</s>c").text == "a<s>b</s>c"
