import dataclasses
import json
import random
import subprocess
import sys
import time

import model_factories
import pytest
from filelock import FileLock

from forerun.batch.lines import BatchTask
from forerun.prompt_files import Line

CHAT = [{"role": "user", "content": "Hi"}]


@pytest.fixture
def run_batch(run, tmp_path):
    def run_on_content(content, *flags, input_name="in.jsonl", output_name="out.jsonl"):
        """Return the output file's bytes on success, or else stderr."""
        input_path = tmp_path / input_name
        output_path = tmp_path / output_name
        input_path.write_bytes(content if isinstance(content, bytes) else content.encode())
        exit_code, _, stderr = run("batch", input_path, output_path, "-n", 6, *flags)
        return output_path.read_bytes() if exit_code == 0 else stderr

    return run_on_content


def format_json_lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def parse_answers(output):
    return [json.loads(line) for line in output.decode().splitlines()]


def test_every_record_format_preserves_id_and_order(run_batch, tiny):
    chat_body = {"model": "any", "messages": CHAT, "max_tokens": 30}
    records = [
        {"id": "long", "prompt": "Hi", "max_tokens": 90, "body": "greeting"},
        {
            "messages": [{"role": "User ", "content": "Hi"}],
            "seed": 1,
            "temperature": 1,
            "logit_bias": {"65": 2},
        },
        {"custom_id": "c", "method": "POST", "url": "/v1/chat/completions", "body": chat_body},
        {"custom_id": "t", "url": "/v1/completions", "body": {"prompt": "Hi", "n": 2}},
        {"id": 2**70, "prompt": [1, 2, 3]},
    ]
    long_answer, seeded_answer, chat_answer, text_answer, token_ids_answer = parse_answers(
        run_batch(format_json_lines(*records))
    )
    generate = model_factories.load_llm(tiny).generate
    assert (long_answer["id"], long_answer["extra"]) == ("long", {"body": "greeting"})
    assert long_answer["text"] == generate(CHAT, max_tokens=90).text
    sampled = generate(CHAT, max_tokens=6, seed=1, temperature=1, logit_bias={65: 2})
    assert seeded_answer["id"] == 2
    assert seeded_answer["tokens"] == sampled.tokens
    assert seeded_answer["error"] is None
    assert (chat_answer["custom_id"], chat_answer["response"]["status_code"]) == ("c", 200)
    message = chat_answer["response"]["body"]["choices"][0]["message"]
    assert message["content"] == generate(CHAT, max_tokens=30).text
    text_choices = text_answer["response"]["body"]["choices"]
    assert text_choices[1]["text"] == generate("Hi", max_tokens=6).text
    assert token_ids_answer["id"] == 2**70
    assert token_ids_answer["tokens"] == generate([1, 2, 3], max_tokens=6).tokens


def test_invalid_lines_are_recorded_without_stopping_the_job(run_batch):
    invalid_lines = {
        b"{oops": "not JSON",
        b'{"prompt": "caf\xe9"}': "UTF-8",
        b'{"question": "a"}': '"prompt" or "messages"',
        b'{"prompt": "a", "max_token": 3}': "did you mean 'max_tokens'",
        b'{"prompt": "a", "Seed": 3}': "did you mean 'seed'",
        b'{"prompt": "a", "top_p": 7}': "top_p",
        b'{"prompt": "a", "regex": "", "min_tokens": 2, "logit_bias": {"257": -Infinity}}': "ruled",
        b'{"prompt": "\\ud800", "id": "\\ud800"}': "Unicode",
        b'{"prompt": "' + b"a" * 600 + b'"}': "allows at most",
        b'{"custom_id": "e", "url": "/v1/embeddings"}': '"url" must be',
        b"7": "JSON object",
        b'{"prompt": "a", "prompt": "b"}': "'prompt' is repeated",
        b'{"prompt": "a", "x": ' + b"[" * 300 + b"]" * 300 + b"}": "too deep",
        b'{"prompt": "a", "x": ' + b"[" * 200_000: "too deep",
    }
    *failed_answers, valid_answer = parse_answers(
        run_batch(b"\n" + b"\n".join([*invalid_lines, b'{"prompt": "a"}']))
    )
    for line_number, (answer, expected_message) in enumerate(
        zip(failed_answers, invalid_lines.values(), strict=True), 2
    ):
        assert answer["error"]["line"] == line_number
        assert expected_message in answer["error"]["message"]
    assert len(valid_answer["tokens"]) == 6


@pytest.mark.parametrize(
    ("input_name", "canonical_content"),
    [("a.txt", "é one\ntwo\n"), ("a", format_json_lines({"prompt": "é"}, CHAT))],
)
def test_output_is_independent_of_encoding_line_endings_and_blank_lines(
    run_batch, input_name, canonical_content
):
    expected = run_batch(canonical_content, input_name=input_name)
    assert [answer["error"] for answer in parse_answers(expected)] == [None, None]
    variants = [
        "\ufeff\r\n" + canonical_content.replace("\n", "\r\n \r\n"),
        canonical_content.replace("\n", "\r").strip(),
    ]
    variants += [
        canonical_content.encode(encoding) for encoding in ("utf-16", "utf-16-be", "utf-32")
    ]
    for index, content in enumerate(variants):
        assert run_batch(content, input_name=input_name, output_name=str(index)) == expected


@pytest.mark.parametrize(
    ("input_name", "content", "expected_message"),
    [
        ("a.txt", "one".encode("utf-16")[:-1], "isn't valid utf-16"),
        ("a.txt", b"PK\3\4\0\0", "binary file"),
        ("a.json", json.dumps([{"prompt": "a"}], indent=1), "one JSON document"),
        ("a.json", json.dumps([{"prompt": "a"}]), "one JSON document"),
        ("a.csv", "prompt\na", "is a table"),
        ("a.txt", "\n", "no prompts"),
    ],
)
def test_unsupported_input_format_is_named_in_the_error(
    run_batch, tmp_path, input_name, content, expected_message
):
    assert expected_message in run_batch(content, input_name=input_name)
    assert not (tmp_path / "out.jsonl").exists()


def test_resume_after_truncation_at_any_offset(run_batch, tmp_path):
    content = format_json_lines(*({"prompt": "a" * length} for length in range(8)))
    rng = random.Random(0)
    complete_output = run_batch(content)
    offsets = [0, 1, complete_output.index(b"\n") + 1, len(complete_output)]
    offsets += rng.sample(range(len(complete_output)), 6)
    for offset in offsets:
        # At odd offsets, also simulate the NUL padding that a power loss can leave.
        padding = b"\0" if offset % 2 and offset < len(complete_output) else b""
        (tmp_path / "out.jsonl").write_bytes(complete_output[:offset] + padding)
        assert run_batch(content) == complete_output
    assert run_batch(content + format_json_lines({"prompt": "more"})).startswith(complete_output)


def test_output_of_a_different_job_is_never_overwritten(run_batch, tmp_path):
    content = format_json_lines({"prompt": "a"}, {"prompt": "b"})
    output_path = tmp_path / "out.jsonl"
    complete_output = run_batch(content)
    for other_content, flags in [
        (content, ("--seed", 1)),
        (content.replace("b", "c"), ()),
        (content[:16], ()),
    ]:
        assert "output of a different job" in run_batch(other_content, *flags)
        assert output_path.read_bytes() == complete_output
    for stored_content in (
        b"My notes",
        b"\n",
        b"\0\0\1",
        b'{"key": "mine"}\n',
        complete_output[:-5] + b"\n",
    ):
        output_path.write_bytes(stored_content)
        assert "output of a different job" in run_batch(content)
        assert output_path.read_bytes() == stored_content
    assert "output of a different job" in run_batch(content, output_name="in.jsonl")
    with FileLock(tmp_path / ".out.jsonl.lock"):
        assert "another run" in run_batch(content)


def test_resume_after_sigkill_has_no_missing_or_duplicate_answers(run_batch, tiny, tmp_path):
    content = "\n".join(map(str, range(1500)))
    expected = run_batch(content, input_name="in.txt")
    output_path = tmp_path / "killed"
    command = [sys.executable, "-m", "forerun", "batch", tmp_path / "in.txt", output_path]
    command += ["-n", "6", "-m", tiny]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not (output_path.exists() and output_path.stat().st_size):
            time.sleep(0.005)
        process.kill()
    assert 0 < output_path.stat().st_size < len(expected)
    assert run_batch(content, input_name="in.txt", output_name="killed") == expected


def test_line_key_is_stable():
    task = BatchTask(
        "a/b", "int8", {"seed": 0, "top_p": None, "json_object": False, "tree": [9, 2, 2]}, False
    )
    assert task.compute_key(Line(5, "Why?", False)) == "6139af86d8ea28e6"
    lossy_task = dataclasses.replace(task, kv_cache_dtype="int8")
    assert lossy_task.compute_key(Line(5, "Why?", False)) != "6139af86d8ea28e6"
