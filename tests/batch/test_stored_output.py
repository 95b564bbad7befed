"""Batch jobs must be resumable from output written by Forerun 0.3.0."""

import json
import shutil
from pathlib import Path

import model_factories
import pytest

STORED_DIRECTORY = Path(__file__).parents[1] / "data" / "stored-0.3.0"


@pytest.fixture(autouse=True)
def stored_copy(tmp_path, monkeypatch):
    shutil.copytree(STORED_DIRECTORY / "batch", tmp_path, dirs_exist_ok=True)
    shutil.copytree(STORED_DIRECTORY / "model", tmp_path / "model")
    monkeypatch.chdir(tmp_path)


def test_resume_keeps_stored_lines_and_answers_remaining_lines(run):
    output_path = Path("answers.jsonl")
    stored_lines = output_path.read_bytes().splitlines()[:4]
    arguments = ["batch", "prompts.jsonl", output_path, "--model", "model", "-n", 6, "--seed", 7]
    exit_code, _, stderr = run(*arguments)
    lines = output_path.read_bytes().splitlines()
    assert (exit_code, lines[:4]) == (0, stored_lines)
    assert "4 of them from before" in stderr
    assert "3 answers from Forerun 0.3.0, which recorded no digest of the weights" in stderr
    assert "3 answers from another noise scheme" in stderr
    assert "another noise scheme" in run(*arguments)[2]  # Reported on every run.
    llm = model_factories.load_llm("model")
    expected = [
        llm.generate(llm.create_user_prompt("Two"), max_tokens=6).tokens,
        llm.generate(llm.create_user_prompt("Three"), max_tokens=6, seed=7, temperature=1.5).tokens,
    ]
    assert [json.loads(line)["tokens"] for line in lines[4:]] == expected


def test_stored_raw_lines_with_leading_spaces_resume(run):
    output_path = Path("raw-answers.jsonl")
    stored_lines = output_path.read_bytes().splitlines()[:2]
    exit_code, _, _ = run(
        "batch", "raw-prompts.txt", output_path, "--model", "model", "-n", 6, "--raw"
    )
    lines = output_path.read_bytes().splitlines()
    assert (exit_code, lines[:2], len(lines)) == (0, stored_lines, 3)
    assert json.loads(lines[2])["error"] is None


def test_model_digest_and_seeded_tokens_are_stable(run):
    """If the tokens for a seed change, increment NOISE_VERSION. The digest must not change."""
    Path("seeded.txt").write_text("Hi")
    # At this temperature, the sampled tokens depend only on the noise.
    flags = ["--model", "model", "-n", 6, "--seed", 7, "--temperature", 1e6]
    run("batch", "seeded.txt", "seeded.jsonl", *flags)
    answer = json.loads(Path("seeded.jsonl").read_text())
    assert answer["provenance"] == {"model": "3d4ae62a8b2c56a9", "noise": 2}
    assert answer["tokens"] == [25, 138, 206, 71, 150, 10]
