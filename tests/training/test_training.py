"""Training on a tiny model. The clock is a counter, so no test depends on the machine's speed."""

import itertools
import json
import os
import shutil
from functools import partial
from types import SimpleNamespace

import model_factories
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from forerun.models.families import read_architecture
from forerun.training.corpus import LABEL_COUNT
from forerun.training.corpus_generator import CorpusGenerator
from forerun.training.data import read_examples
from forerun.training.dflash import DFlashLearner
from forerun.training.eagle import EagleLearner
from forerun.training.exits import ExitLearner
from forerun.training.pointer import PointerLearner
from forerun.training.run_directory import WORK_DIRECTORY_NAME
from forerun.training.trainer import Trainer, TrainingOptions
from forerun.weights.checkpoint import Checkpoint

CHAT = [{"role": "user", "content": "Something new"}]


@pytest.fixture(scope="module")
def target_directory(tmp_path_factory):
    """Large embeddings and low-entropy logits let a head converge in a few steps."""
    model = model_factories.create_random_model(num_hidden_layers=4, max_position_embeddings=160)
    model.model.embed_tokens.weight *= 20
    model.lm_head.weight *= 3
    model.lm_head.weight[128:] *= 0.2
    return model_factories.save_model(
        model, tmp_path_factory.mktemp("target"), model_factories.create_byte_tokenizer()
    )


def train_head(
    target_directory,
    output_directory,
    create_learner=EagleLearner,
    budget_seconds=100,
    report_progress=None,
    data_path=None,
    overwrite=False,
    **options,
):
    """Notices go to standard output."""
    checkpoint = Checkpoint(target_directory)
    learner = create_learner(str(target_directory), read_architecture(checkpoint))
    report_progress = report_progress or (lambda *_: None)
    clock = itertools.count().__next__
    options = TrainingOptions(budget_seconds / 60, **options)
    trainer = Trainer(learner, checkpoint, output_directory, options, report_progress, print, clock)
    return trainer.train_head(
        lambda: model_factories.load_llm(target_directory),
        torch.device("cpu"),
        data_path,
        overwrite,
    )


def test_trained_eagle_head_has_high_acceptance_and_published_layout(target_directory, tmp_path):
    (first_rate, second_rate), *_ = train_head(target_directory, tmp_path, budget_seconds=160)
    assert first_rate > 0.3 and second_rate > 0.2
    assert {path.name for path in tmp_path.iterdir()} == {"config.json", "model.safetensors"}
    published_tensors = load_file("tests/data/eagle-reference/eagle3/model.safetensors")
    assert set(load_file(tmp_path / "model.safetensors")) == set(published_tensors)
    result = model_factories.load_llm(target_directory, tmp_path).generate(
        CHAT, max_tokens=100, tree=(12, 3, 4)
    )
    expected = model_factories.load_llm(target_directory).generate(CHAT, max_tokens=100)
    assert result.tokens == expected.tokens
    assert result.stats.tokens_per_pass > 1.8


@pytest.mark.parametrize("create_learner", [PointerLearner, DFlashLearner])
def test_trained_head_drafts_accepted_tokens(target_directory, tmp_path, create_learner):
    result = train_head(target_directory, tmp_path, create_learner, 30, step_count=25)
    assert result.step_count == 25
    assert result.acceptance_rates[0] > 0.2
    llm = model_factories.load_llm(target_directory, tmp_path)
    drafted = llm.generate(CHAT, max_tokens=100)
    assert drafted.tokens == llm.generate(CHAT, max_tokens=100, speculate=False).tokens
    assert drafted.stats.tokens_per_pass > 1.8


def test_seed_and_learning_rate_determine_the_weights(target_directory, tmp_path):
    data_path = write_chats(tmp_path / "data.jsonl", 3)
    contents = []
    for index, options in enumerate([{}, {}, {"seed": 1}, {"learning_rate": 0.001}]):
        directory = tmp_path / str(index)
        train_head(
            target_directory,
            directory,
            PointerLearner,
            data_path=data_path,
            step_count=2,
            **options,
        )
        contents.append((directory / "model.safetensors").read_bytes())
    assert contents[0] == contents[1]
    assert len(set(contents)) == 3


def test_synthetic_labels_are_the_top_probabilities_of_transformers(target_directory):
    llm = model_factories.load_llm(target_directory)
    generator = CorpusGenerator(llm, [4], None, 0)
    sequences = list(itertools.islice(generator.generate_sequences(), 4))
    generator.close()
    model = transformers.AutoModelForCausalLM.from_pretrained(target_directory)
    for sequence in sequences:
        prompt = llm.tokenizer.decode(sequence.token_ids[: sequence.completion_start])
        assert "[user]" in prompt and prompt.endswith("[assistant]")
        has_label = sequence.label_probabilities[:, 0] > 0
        assert has_label[sequence.completion_start - 1 :].all()
        assert has_label[: sequence.completion_start - 1].any()
        with torch.no_grad():
            probabilities = model(sequence.token_ids[None]).logits[0].softmax(1)[has_label]
        actual = sequence.label_probabilities[has_label]
        np.testing.assert_allclose(actual, probabilities.topk(LABEL_COUNT).values, atol=1e-4)
        expected = probabilities.gather(1, sequence.label_tokens[has_label].long())
        np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_command_reports_speedup_and_registers_the_head(run, target_directory, tmp_path):
    model_directory = shutil.copytree(target_directory, tmp_path / "model")
    flags = ["--model", model_directory, "--out", tmp_path / "head", "--device", "cpu"]
    flags += ["--data", write_chats(tmp_path / "data.jsonl", 3), "--steps", 2, "--seed", 5]
    exit_code, stdout, _ = run("train", *flags, "--learning-rate", 0.01)
    assert exit_code == 0
    assert "Trained on 84 tokens for 2 steps." in stdout and "times lookup alone" in stdout

    def list_default_drafters():
        drafters = model_factories.load_llm(model_directory, "auto").engine.speculator.drafters
        return [drafter.name for drafter in drafters]

    assert list_default_drafters() == ["lookup", "pointer"]
    config_path = tmp_path / "head" / "config.json"
    config_text = config_path.read_text()
    for text in (json.dumps(json.loads(config_text) | {"num_target_layers": 9}), "{", "[]"):
        config_path.write_text(text)
        assert list_default_drafters() == ["lookup"]
    config_path.write_text(config_text)
    (tmp_path / "head" / "model.safetensors").write_bytes(b"corrupt")
    assert list_default_drafters() == ["lookup"]
    shutil.rmtree(tmp_path / "head")
    assert list_default_drafters() == ["lookup"]


@pytest.mark.parametrize(
    "flags",
    [["--steps", 0], ["--learning-rate", "nan"], ["--seed", -1], ["--layer", 1], ["--two-files"]],
)
def test_invalid_flag_is_rejected_by_name(run, tmp_path, flags):
    exit_code, _, stderr = run("train", "dflash", "--out", tmp_path / "head", *flags)
    assert exit_code and flags[0] in stderr
    assert not (tmp_path / "head").exists()


def test_exit_head_formats_are_equivalent(target_directory, tmp_path):
    results = []
    for two_files in (False, True):
        output_directory = tmp_path / str(two_files)
        create_learner = partial(ExitLearner, layers=[1, 3], two_files=two_files)
        acceptance_rates, *_ = train_head(target_directory, output_directory, create_learner, 60)
        assert 0.2 < acceptance_rates[0] < acceptance_rates[1]
        results.append(
            model_factories.load_llm(output_directory).generate(
                CHAT, max_tokens=100, early_exit=0.7, logprobs=0
            )
        )
    compact, two_file = results
    assert (compact.tokens, compact.exit_layers) == (two_file.tokens, two_file.exit_layers)
    assert set(compact.exit_layers) == {1, 3, 4}
    compact_logprobs = [entry.logprob for entry in compact.logprobs]
    two_file_logprobs = [entry.logprob for entry in two_file.logprobs]
    np.testing.assert_allclose(compact_logprobs, two_file_logprobs, atol=1e-4)
    names = {f"{index}.linear.{part}" for index in range(3) for part in ("weight", "bias")}
    assert set(load_file(output_directory / "early_exit_heads.safetensors")) == names
    # Calibration: about 70% or more of the tokens that exit at confidence 0.7 match the target.
    llm = model_factories.load_llm(target_directory)
    target_tokens = llm.logits(llm.encode(CHAT) + compact.tokens[:-1])[-100:].argmax(1).numpy()
    assert np.mean((target_tokens == compact.tokens)[np.array(compact.exit_layers) < 4]) > 0.65


@pytest.mark.parametrize("phase", ["Generating", "Training"])
def test_interrupted_run_resumes_in_same_phase(target_directory, tmp_path, phase):
    reports = []

    def report_progress(seconds, description):
        reports.append((seconds, description))
        if sum(description.startswith(phase) for _, description in reports) == 5:
            reports.append((seconds, phase))
            raise KeyboardInterrupt

    # Synthetic prompts are slower, and matter only in the first phase.
    data_path = write_chats(tmp_path / "data.jsonl", 3) if phase == "Training" else None
    output_directory = tmp_path / "head"
    run_training = partial(train_head, target_directory, output_directory, data_path=data_path)
    with pytest.raises(KeyboardInterrupt):
        run_training(budget_seconds=18, report_progress=report_progress)
    assert [path.name for path in output_directory.iterdir()] == [WORK_DIRECTORY_NAME]
    with pytest.raises(ValueError, match="another kind of head"):
        run_training(partial(ExitLearner, layers=None, two_files=False))
    resume_index = len(reports)
    run_training(budget_seconds=18, report_progress=report_progress)
    seconds, description = reports[resume_index]
    assert description.startswith(phase) and seconds >= reports[resume_index - 1][0] - 4 > 0
    assert (output_directory / "model.safetensors").exists()


def test_existing_files_are_not_overwritten_by_default(target_directory, tmp_path):
    data_path = write_chats(tmp_path / "data.jsonl", 2)
    train_head(target_directory, tmp_path, budget_seconds=6, data_path=data_path)
    original_weights = (tmp_path / "model.safetensors").read_bytes()
    with pytest.raises(ValueError, match="--overwrite"):
        train_head(target_directory, tmp_path, budget_seconds=8)
    assert (tmp_path / "model.safetensors").read_bytes() == original_weights
    train_head(target_directory, tmp_path, budget_seconds=8, data_path=data_path, overwrite=True)
    assert (tmp_path / "model.safetensors").read_bytes() != original_weights
    with pytest.raises(ValueError, match="holds a model"):
        train_head(target_directory, target_directory, overwrite=True)
    (tmp_path / "other" / WORK_DIRECTORY_NAME).mkdir(parents=True)
    (tmp_path / "other" / WORK_DIRECTORY_NAME / "notes.txt").touch()
    with pytest.raises(ValueError, match="isn't Forerun's"):
        train_head(target_directory, tmp_path / "other")


@pytest.mark.parametrize("file_name", ["model-Q4_K_M.gguf", "adapter_config.json"])
def test_directory_of_gguf_model_or_adapter_is_refused(target_directory, tmp_path, file_name):
    (tmp_path / file_name).touch()
    with pytest.raises(ValueError, match="holds a model"):
        train_head(target_directory, tmp_path, overwrite=True)
    assert os.listdir(tmp_path) == [file_name]


def test_data_file_prompts_and_chats_are_used(target_directory, tmp_path):
    turns = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello to you"}]
    lines = [
        {"prompt": "Why?"},
        {"conversations": turns},
        {"conversations": turns},
        {"messages": CHAT},
    ]
    data_path = tmp_path / "data.jsonl"
    data_path.write_text("\r\n".join(map(json.dumps, lines)), "utf-8-sig")
    assert list(read_examples(data_path))[1].prompt[1] == {
        "role": "assistant",
        "content": "Hello to you",
    }
    _, (held_out_prompt,), *_ = train_head(
        target_directory, tmp_path / "head", budget_seconds=12, data_path=data_path
    )
    assert held_out_prompt == model_factories.load_llm(target_directory).encode(
        [{"role": "user", "content": "Hi"}]
    )


def test_resuming_from_any_index_reads_each_line_once(target_directory, tmp_path):
    """Requests finish out of order: a chat with its own completion needs no decoding."""
    completed_chat = [{"role": "user", "content": "</s>"}, {"role": "assistant", "content": "No"}]
    lines = [
        {"prompt": f"{index}?"} if index % 2 else {"messages": completed_chat}
        for index in range(1, 5)
    ]
    data_path = tmp_path / "data.jsonl"
    data_path.write_text("\n".join(map(json.dumps, lines)))
    expected = ["[user]1?", "[user]</s>", "[user]3?", "[user]</s>"]
    for start_index in (0, 1, 3):
        generator = CorpusGenerator(
            model_factories.load_llm(target_directory), [4], data_path, start_index
        )
        sequences = list(generator.generate_sequences())
        prompts = [
            bytes(sequence.token_ids[1 : sequence.completion_start].tolist()).decode()
            for sequence in sequences
        ]
        assert prompts == [f"{text}[assistant]" for text in expected[start_index:]]


def create_chat(*texts):
    return [{"role": role, "content": text} for role, text in map(str.split, texts)]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ({"prompt": "a", "completion": "b"}, "a"),
        ({"text": "a"}, "a"),
        ({"instruction": "a", "input": "b", "output": "c"}, "a\n\nb"),
        ({"system": "s", "prompt": "a"}, create_chat("system s", "user a")),
        ({"prompt": create_chat("user a")}, create_chat("user a")),
        (
            {"prompt": "a", "messages": create_chat("User a", "assistant b")},
            create_chat("user a", "assistant b"),
        ),
        ({"messages": [{"role": "user", "content": [{"text": "a"}]}]}, create_chat("user a")),
        (
            {"conversations": [{"from": "Human", "value": "a"}, {"from": "bing", "value": "b"}]},
            create_chat("user a", "assistant b"),
        ),
        ({"conversations": [{"from": "Ann", "value": "a"}]}, ValueError("\"from\" .* not 'Ann'")),
        ({"system": float("nan"), "messages": float("nan"), "prompt": "a"}, "a"),
        (
            {"system": "s", "messages": create_chat("system t", "user a")},
            ValueError('"system" differs'),
        ),
        (
            {"messages": [{"role": "assistant", "content": "", "tool_calls": [{"id": "a"}]}]},
            [{"role": "assistant", "content": "", "tool_calls": [{"id": "a"}]}],
        ),
        (
            {"messages": [{"role": "assistant", "content": None, "tool_calls": [{"id": "a"}]}]},
            [{"role": "assistant", "content": "", "tool_calls": [{"id": "a"}]}],
        ),
        ({"messages": [{"role": "user"}]}, ValueError("each message needs")),
        ({"question": "a"}, ValueError('needs a "prompt"')),
    ],
)
def test_dataset_formats_are_parsed_or_rejected(line, expected, tmp_path):
    data_path = tmp_path / "data.jsonl"
    data_path.write_text(f'"first"\n\n{json.dumps(line)}')
    if isinstance(expected, ValueError):
        with pytest.raises(ValueError, match=f"line 3: {expected}"):
            list(read_examples(data_path))
    else:
        assert [example.prompt for example in read_examples(data_path)] == ["first", expected]


def test_unencodable_line_is_reported_by_number(target_directory, tmp_path):
    data_path = tmp_path / "data.jsonl"
    data_path.write_text('"a"\n"\\ud800"')
    with pytest.raises(ValueError, match="line 2: the prompt isn't valid Unicode"):
        train_head(target_directory, tmp_path / "head", data_path=data_path)
    data_path.write_text('"a"\n"b"')  # No shard was saved, so the data file may change.
    train_head(target_directory, tmp_path / "head", budget_seconds=4, data_path=data_path)
    assert (tmp_path / "head" / "config.json").exists()


create_exit_learner = partial(ExitLearner, layers=[2], two_files=False)


def write_chats(path, count, completion="An answer"):
    chats = (
        [*create_chat(f"user {index}"), {"role": "assistant", "content": completion}]
        for index in range(count)
    )
    path.write_text("".join(json.dumps(messages) + "\n" for messages in chats))
    return path


def interrupt_training(_, description):
    if description.startswith("Training"):
        raise KeyboardInterrupt


@pytest.mark.parametrize(("free_bytes", "expected_count"), [(60 << 20, 40), (110_000, 5)])
def test_sequence_count_limited_by_disk_space_is_reported(
    target_directory, tmp_path, monkeypatch, capsys, free_bytes, expected_count
):
    """A sequence has 28 tokens x 2 feature layers x 96 bfloat16 values: 10,752 bytes."""
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free_bytes))
    data_path = write_chats(tmp_path / "data.jsonl", 40)
    with pytest.raises(KeyboardInterrupt):
        train_head(
            target_directory,
            tmp_path / "head",
            create_exit_learner,
            report_progress=interrupt_training,
            data_path=data_path,
        )
    stdout = capsys.readouterr().out
    assert f"Using {expected_count} of 40 texts" in stdout
    assert ("free disk space" in stdout) == (expected_count < 40)


def test_truncated_count_persists_across_resume(target_directory, tmp_path, capsys):
    data_path = write_chats(tmp_path / "data.jsonl", 3, completion="long " * 100)
    with pytest.raises(KeyboardInterrupt):
        train_head(
            target_directory,
            tmp_path / "head",
            create_exit_learner,
            8,
            interrupt_training,
            data_path,
        )
    train_head(target_directory, tmp_path / "head", create_exit_learner, 8, data_path=data_path)
    assert capsys.readouterr().out.count("3 texts were cut at 159 tokens") == 2


def test_resume_rejects_modified_data_or_weights(target_directory, tmp_path):
    model_directory = shutil.copytree(target_directory, tmp_path / "model")
    data_path = write_chats(tmp_path / "data.jsonl", 3)
    resume_training = partial(
        train_head,
        output_directory=tmp_path / "head",
        create_learner=create_exit_learner,
        budget_seconds=8,
    )
    with pytest.raises(KeyboardInterrupt):
        resume_training(model_directory, report_progress=interrupt_training, data_path=data_path)
    write_chats(data_path, 3, completion="An Answer")  # the same size
    with pytest.raises(ValueError, match="another data file"):
        resume_training(model_directory, data_path=data_path)
    write_chats(data_path, 3)
    tensors = load_file(target_directory / "model.safetensors")
    tensors["lm_head.weight"][77, 5] += 1
    save_file(tensors, model_directory / "model.safetensors", {"format": "pt"})
    with pytest.raises(ValueError, match="another version of the model's files"):
        resume_training(model_directory, data_path=data_path)
    # The same content at other paths is accepted.
    resume_training(target_directory, data_path=data_path.rename(tmp_path / "renamed.jsonl"))
    assert (tmp_path / "head" / "exit_heads.json").exists()


def test_run_resumes_after_kill_at_any_export_step(target_directory, tmp_path, monkeypatch):
    data_path = write_chats(tmp_path / "data.jsonl", 2)
    with pytest.raises(KeyboardInterrupt):
        train_head(
            target_directory,
            tmp_path / "start",
            create_exit_learner,
            4,
            interrupt_training,
            data_path,
        )
    replace_file = os.replace

    def replace_until_killed(call_counter, kill_index, *paths):
        if next(call_counter) == kill_index:
            raise KeyboardInterrupt
        replace_file(*paths)

    for kill_index in itertools.count():
        output_directory = shutil.copytree(tmp_path / "start", tmp_path / str(kill_index))
        with monkeypatch.context() as patch:
            patch.setattr(
                os, "replace", partial(replace_until_killed, itertools.count(), kill_index)
            )
            try:
                train_head(
                    target_directory, output_directory, create_exit_learner, 4, data_path=data_path
                )
                break
            except KeyboardInterrupt:
                pass
        acceptance_rates, *_ = train_head(
            target_directory, output_directory, create_exit_learner, 4, data_path=data_path
        )
        assert len(acceptance_rates) == 1
        assert sorted(os.listdir(output_directory)) == ["exit_heads.json", "exit_heads.safetensors"]
    assert kill_index >= 6


@pytest.mark.parametrize(
    "create_learner", [EagleLearner, DFlashLearner, PointerLearner, create_exit_learner]
)
def test_head_stores_no_local_path_and_loads_after_model_moves(
    target_directory, tmp_path, create_learner
):
    model_directory = shutil.copytree(target_directory, tmp_path / "private-name")
    head_directory = tmp_path / "head"
    train_head(
        model_directory,
        head_directory,
        create_learner,
        4,
        data_path=write_chats(tmp_path / "data.jsonl", 2),
    )
    for path in head_directory.iterdir():
        assert b"private-name" not in path.read_bytes()
        assert tmp_path.name.encode() not in path.read_bytes()
    moved_directory = model_directory.rename(tmp_path / "moved")
    result = model_factories.load_llm(moved_directory, head_directory).generate(CHAT, max_tokens=8)
    expected = model_factories.load_llm(target_directory).generate(CHAT, max_tokens=8)
    assert result.tokens == expected.tokens
    if create_learner is create_exit_learner:
        with pytest.raises(ValueError, match="pass the heads as `draft`"):
            model_factories.load_llm(head_directory)
