"""Heads and unfinished training runs that Forerun 0.3.0 wrote must open and resume."""

import json
import shutil
from pathlib import Path

import model_factories
import pytest
import torch
from safetensors.torch import load_file

from forerun.training.corpus import Corpus

STORED_DIRECTORY = Path(__file__).parents[1] / "data" / "stored-0.3.0"
MODEL_DIRECTORY = STORED_DIRECTORY / "model"
CHAT = [{"role": "user", "content": "Hi"}]
# What 0.3.0 generated for CHAT: greedily, and with early_exit=0.7.
GREEDY_TOKENS = [28, 102, 95, 60, 100, 106, 27, 20, 14, 85, 101, 55, 7, 99, 78, 57]
EARLY_EXIT_TOKENS = [28, 101, 55, 126, 43, 45, 45, 45]
EARLY_EXIT_LAYERS = [3, 1, 1, 1, 3, 3, 1, 1]


@pytest.mark.parametrize("name", ["eagle-head", "exit-heads", "exit-heads-two-files"])
def test_stored_head_drafts_accepted_tokens(name):
    llm = model_factories.load_llm(MODEL_DIRECTORY, STORED_DIRECTORY / name)
    result = llm.generate(CHAT, max_tokens=40, tree=(12, 3, 4))
    assert result.tokens[:16] == GREEDY_TOKENS
    assert result.stats.tokens_per_pass > 3


@pytest.mark.parametrize("name", ["exit-heads", "exit-heads-two-files"])
def test_stored_exit_heads_load_their_model_by_absolute_path(name, tmp_path):
    head_directory = shutil.copytree(STORED_DIRECTORY / name, tmp_path / name)
    (config_path,) = head_directory.glob("*.json")
    config = json.loads(config_path.read_text()) | {"base_model": str(MODEL_DIRECTORY)}
    config_path.write_text(json.dumps(config))
    result = model_factories.load_llm(head_directory).generate(CHAT, max_tokens=8, early_exit=0.7)
    assert (result.tokens, result.exit_layers) == (EARLY_EXIT_TOKENS, EARLY_EXIT_LAYERS)


def test_stored_run_resumes_from_optimizer_checkpoint(run, tmp_path):
    output_directory = shutil.copytree(STORED_DIRECTORY / "unfinished-eagle", tmp_path / "head")
    checkpoint = torch.load(output_directory / "unfinished" / "checkpoint.pt", weights_only=True)
    minutes = (checkpoint["seconds"] + 0.001) / 60  # Enough for one more step.
    flags = ["--model", MODEL_DIRECTORY, "--out", output_directory, "--minutes", minutes]
    exit_code, _, stderr = run("train", "eagle", *flags, "--device", "cpu")
    assert exit_code == 0
    assert f"step {checkpoint['steps'] + 1}," in stderr
    lm_head = load_file(output_directory / "model.safetensors")["lm_head.weight"]
    assert torch.equal(lm_head, checkpoint["weights"]["fixed.head"].bfloat16())
    llm = model_factories.load_llm(MODEL_DIRECTORY, output_directory)
    result = llm.generate(CHAT, max_tokens=16)
    assert result.tokens == GREEDY_TOKENS


def test_stored_run_resumes_at_next_data_line(run, tmp_path, monkeypatch):
    output_directory = shutil.copytree(STORED_DIRECTORY / "unfinished-exits", tmp_path / "head")
    prompts = []
    add_sequence = Corpus.add_sequence

    def record_prompt(corpus, sequence, seconds):
        prompts.append(bytes(sequence.token_ids[1 : sequence.completion_start].tolist()).decode())
        # A fixed generation time, which exhausts --minutes at the last sequence.
        add_sequence(corpus, sequence, 600 if len(prompts) == 3 else 4)

    monkeypatch.setattr(Corpus, "add_sequence", record_prompt)
    flags = ["--model", MODEL_DIRECTORY, "--out", output_directory, "--minutes", 10]
    flags += ["--layer", 1, "--layer", 3, "--data", STORED_DIRECTORY / "training-data.txt"]
    assert run("train", "exits", *flags, "--device", "cpu")[0] == 0
    assert prompts == [f"[user]Prompt {index}[assistant]" for index in (3, 4, 5)]
    llm = model_factories.load_llm(MODEL_DIRECTORY, output_directory)
    result = llm.generate(CHAT, max_tokens=16)
    assert result.tokens == GREEDY_TOKENS


def test_stored_run_killed_during_export_resumes(run, tmp_path):
    output_directory = shutil.copytree(STORED_DIRECTORY / "unfinished-eagle", tmp_path / "head")
    shutil.copy(STORED_DIRECTORY / "eagle-head" / "model.safetensors", output_directory)
    flags = ["--model", MODEL_DIRECTORY, "--out", output_directory, "--minutes", 0.001]
    exit_code, _, stderr = run("train", "eagle", *flags, "--device", "cpu")
    assert (exit_code, (output_directory / "config.json").exists()) == (0, True)
    assert "Forerun 0.3.0 began this run" in stderr


def test_stored_run_rejects_different_model_or_data_file(run, tmp_path):
    output_directory = shutil.copytree(STORED_DIRECTORY / "unfinished-eagle", tmp_path / "head")
    flags = ["train", "eagle", "--out", output_directory, "--device", "cpu"]
    data_flags = ["--data", STORED_DIRECTORY / "training-data.txt"]
    assert "another data file" in run(*flags, "--model", MODEL_DIRECTORY, *data_flags)[2]
    other_model_directory = model_factories.save_model(
        model_factories.create_random_model(num_hidden_layers=4), tmp_path / "other"
    )
    assert "another model" in run(*flags, "--model", other_model_directory)[2]
