"""Every flag is used, or rejected by name. A flag that has no case here fails a test."""

import ast
import inspect
from dataclasses import fields

import pytest
import typer

from forerun.cli.main import create_app
from forerun.cli.options import ModelFlags, SettingFlags, TargetFlags
from forerun.engine.engine import Engine
from forerun.loading import load
from forerun.sampling.settings import CHAT_SETTINGS

# For each field: the flag's argument, and the expected parsed value.
SETTING_CASES = {
    "max_tokens": ("3", 3),
    "min_tokens": ("1", 1),
    "temperature": ("0.5", 0.5),
    "top_k": ("7", 7),
    "top_p": ("0.75", 0.75),
    "min_p": ("0.25", 0.25),
    "repetition_penalty": ("1.5", 1.5),
    "presence_penalty": ("0.5", 0.5),
    "frequency_penalty": ("0.25", 0.25),
    "logit_bias": ("65=2", {65: 2}),
    "seed": ("5", 5),
    "stop": ("zz", ["zz"]),
    "acceptance": ("ratio", "ratio"),
    "draft_k": ("2", 2),
    "tree": ("4,2,2", [4, 2, 2]),
    "early_exit": ("0.5", 0.5),
    "json_object": (None, True),
    "json_schema": ('{"type": "null"}', {"type": "null"}),
    "regex": ("a+", "a+"),
    "grammar": ('start: "a"', 'start: "a"'),
    "choices": ("yes", ["yes"]),
    "stop_token_ids": ("7,8", [7, 8]),
    "ignore_eos": (None, True),
    "skip_special_tokens": (None, False),
    "include_stop_str_in_output": (None, True),
    "guidance_scale": ("1.5", 1.5),
    "tools": ('[{"name": "f"}]', [{"name": "f"}]),
    "tool_choice": ("none", "none"),
    "enable_thinking": (None, False),
    "reasoning_effort": ("low", "low"),
}
LOAD_CASES = {
    "model": ("a/b", "a/b"),
    "revision": ("v2", "v2"),
    "lora": ("a/c", "a/c"),
    "weights": ("int8", "int8"),
    "kv_cache_dtype": ("int8", "int8"),
    "device": ("cpu", "cpu"),
    "backend": ("native", "native"),
    "threads": ("3", 3),
    "draft": ("lookup", ["lookup"]),
    "eagle_taps": ("1,2,3", [1, 2, 3]),
}
EXCLUSIVE_SETTINGS = [
    {"json_object", "tree"},
    {"json_schema", "draft_k"},
    {"regex", "acceptance"},
    {"grammar", "guidance_scale"},
    {"choices"},
]


def build_flags(cases, names):
    flags = []
    for name in names:
        argument, value = cases[name]
        prefix = "--no-" if value is False else "--"
        flags += [prefix + name.replace("_", "-"), *([] if argument is None else [argument])]
    return flags


@pytest.fixture
def commands(tmp_path):
    (tmp_path / "in.txt").write_text("Hi")
    request_line = '{"custom_id": "c", "url": "/v1/completions", "body": {"prompt": "Hi"}}'
    (tmp_path / "requests.jsonl").write_text(request_line)
    return {
        "generate": ["generate", "Hi"],
        "chat": ["chat"],
        "bench": ["bench", "--prompts", tmp_path / "in.txt"],
        "batch": ["batch", tmp_path / "in.txt", tmp_path / "out"],
        "batch of requests": ["batch", tmp_path / "requests.jsonl", tmp_path / "out"],
    }


def test_every_shared_flag_has_test_case():
    assert {flag.name for flag in SettingFlags.list_parameters()} == SETTING_CASES.keys()
    assert {field.name for field in fields(ModelFlags)} == LOAD_CASES.keys()


def test_command_specific_flags_are_read():
    root = typer.main.get_command(create_app())
    for entry in root.commands.values():
        for command in getattr(entry, "commands", {entry.name: entry}).values():
            function = inspect.unwrap(command.callback)
            names = {parameter.name for parameter in command.params}
            module_source = inspect.getsource(inspect.getmodule(function))
            for name in names - SETTING_CASES.keys() - LOAD_CASES.keys():
                is_read = name in list_loaded_names(function) or f"flags.{name}" in module_source
                assert is_read, f"{command.name} ignores {name}"


def list_loaded_names(function):
    tree = ast.parse(inspect.getsource(function))
    nodes = (node for statement in tree.body[0].body for node in ast.walk(statement))
    return {node.id for node in nodes if isinstance(node, ast.Name)}


@pytest.mark.parametrize("exclusive_names", EXCLUSIVE_SETTINGS, ids=lambda names: min(names))
@pytest.mark.parametrize("command", ["generate", "chat", "bench", "batch", "batch of requests"])
def test_setting_flags_are_passed_to_engine(
    run, tiny, commands, monkeypatch, command, exclusive_names
):
    submitted_settings = []
    submit = Engine.submit

    def record_settings(engine, request):
        submitted_settings.append(request.sampler.settings)
        submit(engine, request)

    monkeypatch.setattr(Engine, "submit", record_settings)
    names = SETTING_CASES.keys() - set().union(*EXCLUSIVE_SETTINGS) | exclusive_names
    flags = build_flags(SETTING_CASES, names)
    assert run(*commands[command], *flags, "--draft", "layers:1", stdin=b"Hi")[0] == 0
    expected = {name: SETTING_CASES[name][1] for name in names}
    if command == "batch of requests":  # Its prompt is not a chat.
        expected = {name: expected[name] for name in expected.keys() - set(CHAT_SETTINGS)}
    assert {name: getattr(submitted_settings[-1], name) for name in expected} == expected


@pytest.mark.parametrize("command", ["generate", "chat", "bench", "batch", "train"])
def test_model_flags_are_passed_to_load(run, tiny, commands, monkeypatch, tmp_path, command):
    received_arguments = {}

    def record_arguments(**arguments):
        received_arguments.update(inspect.signature(load).bind(**arguments).arguments)
        raise ValueError("not loaded")

    monkeypatch.setattr("forerun.loading.load", record_arguments)
    cases = LOAD_CASES | {"model": (str(tiny), str(tiny))}
    names = [field.name for field in fields(TargetFlags if command == "train" else ModelFlags)]
    if command == "train":  # It opens the checkpoint before loading, and these don't exist.
        names = [name for name in names if name not in ("revision", "lora")]
    arguments = commands.get(command, ["train", "exits", "--out", tmp_path / "head"])
    assert "not loaded" in run(*arguments, *build_flags(cases, names))[2]
    expected = {name: cases[name][1] for name in names}
    assert {name: received_arguments[name] for name in names} == expected


@pytest.mark.parametrize(
    ("command", "flags", "expected_message"),
    [
        ("generate", ["--json", "--show-drafts"], "--show-drafts"),
        ("generate", ["--logprobs", 1], "--logprobs"),
        ("generate", ["--raw", "--system", "s"], "--system"),
        ("generate", ["--logit-bias", "1=2", "--logit-bias", "1=3"], "--logit-bias"),
        ("generate", ["--eagle-taps", "1,2,3"], "eagle_taps"),
        ("generate", ["--tree", ""], "tree"),
        ("generate", ["--json-schema", ""], "json_schema"),
        ("batch", ["--workers", 2], "--workers"),
        ("batch", ["--ray", ""], "--ray"),
    ],
)
def test_inapplicable_flag_is_rejected_by_name(run, commands, command, flags, expected_message):
    exit_code, _, stderr = run(*commands[command], *flags)
    assert (exit_code, len(stderr.splitlines())) == (1, 1)
    assert expected_message in stderr


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_flag_files_are_decoded(tmp_path, encoding, newline):
    grammar = 'start: CITY\nCITY: "Café"\n'
    (tmp_path / "a:b.lark").write_text(grammar, encoding, newline=newline)
    (tmp_path / "tools.json").write_text('[\n{"name": "Café"}]', encoding, newline=newline)
    flags = {flag.name: None for flag in SettingFlags.list_parameters()}
    flags |= {"grammar": str(tmp_path / "a:b.lark"), "tools": str(tmp_path / "tools.json")}
    options = SettingFlags(**flags).build_options()
    assert (options["grammar"], options["tools"]) == (grammar, [{"name": "Café"}])


@pytest.mark.parametrize(
    ("flag", "content", "expected_message"),
    [
        ("--json-schema", b"null", "holds only null"),
        ("--json-schema", b'{"enum": [1], "enum": [2]}', "'enum' is repeated"),
        ("--tools", '[{"name": "é"}]'.encode("cp1252"), "byte 0xe9 at character 12"),
        ("--grammar", None, "can't read the file"),
    ],
)
def test_invalid_flag_file_is_rejected_by_name(run, tmp_path, flag, content, expected_message):
    if content:
        (tmp_path / "file").write_bytes(content)
    exit_code, _, stderr = run("generate", "Hi", flag, tmp_path / "file")
    assert exit_code == 1 and flag in stderr and expected_message in stderr
