import contextlib
import io
import json
import re
import signal
import subprocess
import sys
from importlib.metadata import version

import model_factories
import pytest

from forerun.cli.bench import read_prompts
from forerun.cli.display import print_completion
from forerun.engine.results import Chunk, Stats


def create_user_message(text):
    return {"role": "user", "content": text}


def test_generate_prints_text_to_stdout_and_stats_to_stderr(run, tiny):
    exit_code, stdout, stderr = run("generate", "hi", "-n", 20)
    expected = model_factories.load_llm(tiny).generate([create_user_message("hi")], max_tokens=20)
    assert (exit_code, stdout) == (0, expected.text + "\n")
    assert re.search(r"20 tokens, [\d.]+ a second, [\d.]+ a pass", stderr)


def test_sampling_flags_match_library_options(run, tiny):
    flags = ["--temperature", 0.9, "--top-k", 9, "--seed", 3, "--logit-bias", "65=4", "-n", 12]
    result = json.loads(run("generate", "hi", "--raw", "--json", "--logprobs", 1, *flags)[1])
    options = {"temperature": 0.9, "top_k": 9, "seed": 3, "logit_bias": {65: 4}, "max_tokens": 12}
    assert result["tokens"] == model_factories.load_llm(tiny).generate("hi", **options).tokens
    assert (result["finish_reason"], len(result["logprobs"])) == ("length", 12)


@pytest.mark.parametrize(
    "stdin", [b"a\nb", b"a\nb\n", b"\xef\xbb\xbfa\r\nb\r\n", "a\r\nb".encode("utf-16")]
)
def test_prompt_is_decoded_from_stdin(run, stdin):
    assert run("generate", "-n", 9, stdin=stdin)[1] == run("generate", "a\nb", "-n", 9)[1]


def test_prompt_argument_and_stdin_are_concatenated(run, tiny):
    result = json.loads(run("generate", "Summarise:", "-n", 9, "--json", stdin=b"My notes\n")[1])
    expected = model_factories.load_llm(tiny).generate(
        [create_user_message("Summarise:\n\nMy notes")], max_tokens=9
    )
    assert result["tokens"] == expected.tokens
    assert result["stats"]["prompt_tokens"] == expected.stats.prompt_tokens


@pytest.mark.parametrize("command", ["generate", "chat"])
def test_stdin_in_legacy_code_page_is_rejected(run, command):
    exit_code, _, stderr = run(command, stdin="café".encode("cp1252"))
    assert exit_code == 1
    assert "isn't UTF-8 text (byte 0xe9 at character 4)" in stderr


def test_show_drafts_adds_color_without_changing_text(run, tiny, monkeypatch):
    llm = model_factories.load_llm(tiny, tiny)
    monkeypatch.setattr("forerun.loading.load", lambda **_: llm)
    _, colored_stdout, stderr = run("generate", "hi", "-n", 90, "--show-drafts")
    assert "\x1b[32m" in colored_stdout
    assert re.search(r"\d+ from model", stderr)
    assert re.sub("\x1b\\[(32|0)m", "", colored_stdout) == run("generate", "hi", "-n", 90)[1]


def test_chat_on_a_pipe_replies_before_it_reads_again(run, capsys):
    summary_counts = []

    class Pipe(io.BytesIO):
        def readinto(self, buffer):
            summary_counts.append(capsys.readouterr().err.count("2 tokens"))
            line = self.readline()
            buffer[: len(line)] = line
            return len(line)

    assert run("chat", "-n", 2, "--min-tokens", 2, stdin=Pipe(b"one\ntwo\n"))[0] == 0
    assert summary_counts == [0, 1, 1]


def test_chat_keeps_history_and_reuses_prefix_cache(run, tiny):
    bias_flags = [f"--logit-bias={token}=50" for token in b"abcdef"]
    exit_code, stdout, stderr = run("chat", "-n", 6, *bias_flags, stdin=b"one\n\ntwo\n/new\ntwo\n")
    first, second, third = stdout.splitlines()
    llm = model_factories.load_llm(tiny)
    options = {"max_tokens": 6, "logit_bias": dict.fromkeys(b"abcdef", 50)}
    history = [
        create_user_message("one"),
        {"role": "assistant", "content": first},
        create_user_message("two"),
    ]
    assert (exit_code, second) == (0, llm.generate(history, **options).text)
    assert third == llm.generate([create_user_message("two")], **options).text
    assert f"({len('_[user]one[assistant]') + 5} cached)" in stderr


def test_bench_reports_each_task(run, tmp_path):
    model = model_factories.create_random_model(max_position_embeddings=1024)
    model_directory = model_factories.save_model(
        model, tmp_path, model_factories.create_byte_tokenizer()
    )
    rows = json.loads(
        run("bench", "--json", "-n", 8, "--per-task", 1, "--model", model_directory)[1]
    )
    assert [row["task"] for row in rows][-3:] == ["summary", "editing", "all"]
    assert rows[-1]["same_text"] == rows[-1]["prompts"] == 6


def test_bench_tokens_per_pass_is_independent_of_prompt_order(run, tmp_path):
    """A fixed tree shape makes tokens_per_pass independent of timing."""
    records = [{"prompt": "Hi", "task": task} for task in ("first", "second")]
    (tmp_path / "p.jsonl").write_text("\n".join(map(json.dumps, records)))
    flags = ["--prompts", tmp_path / "p.jsonl", "-n", 60, "--tree", "8,4,2", "--json"]
    first, second, _ = json.loads(run("bench", *flags)[1])
    assert first["tokens_per_pass"] == second["tokens_per_pass"]


def test_bench_rejects_generation_setting_in_prompt_file(tmp_path):
    (tmp_path / "p.jsonl").write_text('{"prompt": "a", "topic": "t", "system": "s"}')
    with pytest.raises(ValueError, match=r"line 1: .* 'system'"):
        read_prompts(tmp_path / "p.jsonl")


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("p.txt", b"\xef\xbb\xbfone\r\n\r\n{two}\r\n", {"prompts": ["one", "{two}"]}),
        ("p.jsonl", b'\xef\xbb\xbf{"prompt": "a", "task": "t"}\r\n\r\n', {"t": ["a"]}),
        ("p", '{"prompt": "a\u2028b"}'.encode(), {"prompts": ["a\u2028b"]}),
    ],
)
def test_prompt_file_handles_bom_and_line_separators(name, content, expected, tmp_path):
    (tmp_path / name).write_bytes(content)
    assert read_prompts(tmp_path / name) == expected


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["generate", "hi", "--model", "./nowhere"], "neither a directory"),
        (["generate", ""], "empty"),
        (["generate", "x" * 600], "context of 512"),
        (["generate", "hi", "--top-p", 7], "top_p"),
        (["generate", "hi", "--logit-bias", "the"], "ID=BIAS"),
        (["generate", "hi", "--logit-bias", "999=1"], "outside the vocabulary"),
        (["generate", "hi", "--weights", "int3"], "weights must be"),
        (["bench", "--prompts", "missing.jsonl"], "missing.jsonl"),
    ],
)
def test_invalid_input_prints_one_line_error(run, arguments, expected_message):
    exit_code, stdout, stderr = run(*arguments)
    assert (exit_code, stdout, len(stderr.splitlines())) == (1, "", 1)
    assert expected_message in stderr


def test_cli_import_does_not_load_torch_numpy_or_numba():
    script = "import sys, forerun.cli.main; print({'torch', 'numpy', 'numba'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


def test_sigint_stops_generation_without_traceback():
    command = [
        sys.executable,
        "-m",
        "forerun",
        "generate",
        "hi",
        "-m",
        model_factories.SMALL_MODEL_ID,
        "--min-tokens=8000",
    ]
    # A shell's background jobs ignore the signal, and their children inherit that.
    options = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    options |= {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, **options) as process:
        assert process.stdout.read(1)
        process.send_signal(signal.SIGINT)
        stdout, stderr = process.communicate()
    assert (process.returncode, b"Traceback" in stderr) == (130, False)
    assert len(stdout) < 4000


def test_reasoning_goes_to_stderr_and_calls_are_printed_as_json(run):
    status, stdout, _ = run("generate", "Hi", "--tools", '[{"name": "f"}]', "--tool-choice", "f")
    assert (status, json.loads(stdout)) == (0, {"name": "f", "arguments": {}})
    chunks = [
        Chunk("", [1], "target", reasoning="Hm."),
        Chunk("", [2], "target", [], "stop", Stats(1), content="Yes.", message={"content": "Yes."}),
    ]
    with (
        contextlib.redirect_stdout(io.StringIO()) as out,
        contextlib.redirect_stderr(io.StringIO()) as err,
    ):
        print_completion(chunks, show_drafts=False)
    assert out.getvalue() == "Yes.\n" and err.getvalue().startswith("Hm.\n")


def test_version_is_printed(run):
    assert run("--version", "generate")[:2] == (0, f"forerun {version('forerun')}\n")
