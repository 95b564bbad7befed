"""Every key of a batch line is used, rejected by name, or returned under `extra`."""

import json
import math
import random

import model_factories
from transformers import GenerationConfig

from forerun.batch.records import ALIASES, parse_prompt_record
from forerun.protocols.chat_completions import ChatCompletionRequest
from forerun.protocols.completions import CompletionRequest
from forerun.sampling.settings import Options

CHAT = [{"role": "user", "content": "Hi"}]
SYSTEM = {"role": "system", "content": "Be brief"}


def build_api_record(body, **keys):
    url = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    return {"custom_id": "c", "url": url, "body": body} | keys


def get_choices(answer):
    return answer["response"]["body"]["choices"]


def test_every_known_generation_key_is_used_or_rejected_by_name():
    keys = {
        *Options.__annotations__,
        *ChatCompletionRequest.model_fields,
        *CompletionRequest.model_fields,
        *ALIASES,
    }
    keys |= {"system", *GenerationConfig().to_dict()}
    baseline = parse_prompt_record({"prompt": "Hi"}, {}, True)
    for key in keys - {"prompt", "model", "transformers_version", "choices", "trace"}:
        for value in (3, "text"):
            try:
                parsed = parse_prompt_record({"prompt": "Hi", key: value}, {}, True)
            except ValueError as error:
                assert key in str(error) or ALIASES[key] in str(error)
            else:
                assert parsed != baseline and not parsed.extra, key


def test_trace_key_is_data():
    parsed = parse_prompt_record({"prompt": "Hi", "trace": "First, add."}, {}, True)
    assert (parsed.options, parsed.extra) == ({}, {"trace": "First, add."})


def test_random_keys_are_returned_or_rejected_by_name():
    rng = random.Random(0)
    names = sorted(Options.__annotations__)
    returned_count = 0
    for _ in range(300):
        characters = list(rng.choice(names))
        for _ in range(rng.randint(1, 3)):
            characters.insert(rng.randrange(len(characters) + 1), rng.choice("sXe_ 1"))
        key = "".join(characters)
        try:
            assert parse_prompt_record({"prompt": "Hi", key: 1}, {}, True).extra == {key: 1}
            returned_count += 1
        except ValueError as error:
            assert repr(key) in str(error)
    assert 0 < returned_count < 300


def test_system_key_and_setting_aliases_are_applied(answer_records, tiny):
    records = [
        {"prompt": "Hi", "system": "Be brief", "max_new_tokens": 9},
        {"messages": CHAT, "system_prompt": "Be brief", "max_completion_tokens": 9},
        {"messages": [SYSTEM, *CHAT], "system": "Be brief", "max_tokens": 9},
    ]
    expected = model_factories.load_llm(tiny).generate([SYSTEM, *CHAT], max_tokens=9).tokens
    _, answers, _ = answer_records(records)
    assert [(answer["tokens"], "extra" in answer) for answer in answers] == [(expected, False)] * 3


def test_inapplicable_keys_are_rejected_by_name(answer_records):
    records = {
        "'max_tokens' and 'max_new_tokens'": {"prompt": "a", "max_tokens": 1, "max_new_tokens": 2},
        '"system" differs': {"messages": [SYSTEM, *CHAT], "system": "Other"},
        '"system" needs a chat template': {"prompt": [1, 2], "system": "s"},
        "'num_beams'": {"prompt": "a", "num_beams": 4},
        "'response_format'": {"messages": CHAT, "response_format": {"type": "text"}},
        "'temprature'": {"prompt": "a", "temprature": 0.5},
        "'maxTokens'": {"prompt": "a", "maxTokens": 5},
        "n must be": {"prompt": "a", "n": 0},
        "max_tokens must be": {"prompt": "a", "max_tokens": 3.5},
        "seed must be": {"prompt": "a", "seed": 2.0**60},
        '"method"': build_api_record({"prompt": "a"}, method="GET"),
        "'seed' has no effect": build_api_record({"prompt": "a"}, seed=1),
    }
    status, answers, stderr = answer_records(records.values())
    for expected_message, answer in zip(records, answers, strict=True):
        assert expected_message in answer["error"]["message"]
    assert status == 1  # Every line failed.
    assert "First failure, line 1" in stderr


def test_data_frame_exports_are_read(answer_records, tiny):
    columns = {"top": 3, "seeds": [1, 2], "n_tokens": 5, "logprob": -1.5, "model": "other"}
    records = [
        {"prompt": "Hi", "messages": None, "max_tokens": 3.0, "system": math.nan, **columns},
        {"prompt": "Hi", "max_tokens": math.nan, "id": math.nan, "score": [math.nan, -math.inf]},
        build_api_record({"messages": CHAT, "max_tokens": 3.0}, prompt=None, topic="t"),
    ]
    _, (first, second, third), stderr = answer_records(records)
    generate = model_factories.load_llm(tiny).generate
    assert (first["tokens"], first["extra"]) == (generate(CHAT, max_tokens=3).tokens, columns)
    assert (len(second["tokens"]), second["id"]) == (6, None)
    assert second["extra"] == {"score": [None, None]}
    assert third["response"]["body"]["usage"]["completion_tokens"] == 3
    assert third["extra"] == {"prompt": None, "topic": "t"}
    assert "no effect on replies: 'top', 'seeds'" in stderr


def test_n_gives_independent_samples_under_a_seed_flag(answer_records, tiny):
    records = [{"prompt": "Hi", "n": 4}, build_api_record({"messages": CHAT, "n": 3})]
    flags = ["--seed", 7, "--temperature", 1, "--regex", "[a-z]{9}"]
    _, (prompt_answer, api_answer), _ = answer_records(records, *flags)
    texts = [choice["text"] for choice in prompt_answer["choices"]]
    expected = model_factories.load_llm(tiny).generate(
        CHAT, max_tokens=6, seed=7, temperature=1, regex="[a-z]{9}"
    )
    assert (len(set(texts)), texts[0], prompt_answer["text"]) == (4, expected.text, expected.text)
    assert [choice["message"]["content"] for choice in get_choices(api_answer)] == texts[:3]


def test_line_settings_override_mutually_exclusive_flags(answer_records):
    records = [
        {"prompt": "Hi", "regex": "yes", "draft_k": 2},
        {"prompt": "Hi", "json_schema": {"const": 12}},
        {"prompt": "Hi"},
        build_api_record({"prompt": "Hi", "regex": "yes"}),
        build_api_record({"prompt": "Hi"}),
    ]
    _, answers, _ = answer_records(records, "--json-object", "--tree", "4,2,2")
    texts = [answer.get("text") or get_choices(answer)[0]["text"] for answer in answers]
    assert (texts[0], texts[1], texts[3]) == ("yes", "12", "yes")
    assert texts[2][0] == texts[4][0] == "{"


def test_flags_apply_to_openai_requests(answer_records):
    records = [build_api_record({"prompt": "Hi"}), build_api_record({"messages": CHAT})]
    records.append(build_api_record({"messages": CHAT, "max_completion_tokens": 9}))
    _, (text, chat, longer), _ = answer_records(records, "--logprobs", 2)
    assert longer["response"]["body"]["usage"]["completion_tokens"] == 9
    assert len(get_choices(text)[0]["logprobs"]["tokens"]) == 6
    entries = get_choices(chat)[0]["logprobs"]["content"]
    assert [len(entry["top_logprobs"]) for entry in entries] == [2] * 6


def test_raw_flag_preserves_whitespace(run, tiny, tmp_path):
    prompts = ["    return x", "\tA digit: "]
    (tmp_path / "in.txt").write_text("\r\n \r\n".join(prompts), "utf-8-sig")
    run("batch", tmp_path / "in.txt", tmp_path / "out", "-n", 6, "--raw")
    answers = map(json.loads, (tmp_path / "out").read_bytes().splitlines())
    expected = model_factories.load_llm(tiny).generate_batch(prompts, max_tokens=6)
    assert [(answer["prompt_tokens"], answer["tokens"]) for answer in answers] == [
        (result.stats.prompt_tokens, result.tokens) for result in expected
    ]


def test_long_schema_reference_chain_fails_only_its_line(answer_records):
    length = 1100
    definitions = {f"d{index}": {"$ref": f"#/$defs/d{index + 1}"} for index in range(length)}
    schema = {"$defs": definitions | {f"d{length}": {"type": "null"}}, "$ref": "#/$defs/d0"}
    _, (chained, prompt_answer), _ = answer_records([{"prompt": "a", "json_schema": schema}, "b"])
    assert "json_schema: too complex" in chained["error"]["message"]
    assert len(prompt_answer["tokens"]) == 6


def test_choices_column_is_data_and_guided_choice_is_the_setting(answer_records):
    records = [{"prompt": "Hi", key: ["yes"]} for key in ("choices", "guided_choice")]
    _, (with_column, with_setting), _ = answer_records(records)
    assert with_column["extra"] == {"choices": ["yes"]} and with_column["text"] != "yes"
    assert with_setting["text"] == "yes"


def test_line_with_tools_has_a_message_for_each_sample(answer_records):
    line = {"prompt": "Hi", "tools": [{"name": "f"}], "tool_choice": "f", "max_tokens": 200, "n": 2}
    _, (answer,), _ = answer_records([line])
    for choice in answer["choices"]:
        [call] = choice["message"]["tool_calls"]
        assert call["function"] == {"name": "f", "arguments": {}}


def test_flag_that_turns_a_setting_off_changes_the_key(answer_records):
    _, (default,), _ = answer_records([{"prompt": "Hi"}])
    flag = "--no-skip-special-tokens"
    _, (changed,), _ = answer_records([{"prompt": "Hi"}], flag, output_name="other.jsonl")
    assert default["key"] != changed["key"]
