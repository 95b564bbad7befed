"""Retries, provenance checks and warnings when a batch job resumes."""

import shutil

import model_factories
import pytest
import torch
from safetensors.torch import load_file, save_file

from forerun.batch.provenance import NOISE_VERSION
from forerun.llm import LLM

PROMPTS = ["a", "bb", "ccc", "dddd", "eeeee"]


def inject_errors(patch, errors):
    """Make `LLM.result` raise `errors[length]` for a prompt of that many characters."""
    get_result = LLM.result

    def fail_or_get_result(llm, request):
        if error := errors.get(request.stats.prompt_tokens - len("_[user][assistant]")):
            raise error
        return get_result(llm, request)

    patch.setattr(LLM, "result", fail_or_get_result)


def test_out_of_memory_lines_are_retried_in_place(answer_records, monkeypatch, tmp_path):
    _, expected, _ = answer_records(PROMPTS, output_name="expected.jsonl")
    with monkeypatch.context() as patch:
        inject_errors(patch, {2: MemoryError("no memory"), 4: MemoryError()})
        status, answers, _ = answer_records(PROMPTS[:4])
    assert (status, answers[1]["error"]["code"]) == (0, "out_of_memory")
    (tmp_path / "out.jsonl").chmod(0o600)
    with monkeypatch.context() as patch:
        inject_errors(patch, {4: KeyboardInterrupt()})
        status, answers, _ = answer_records(PROMPTS)
    assert (status, answers[:3], len(answers)) == (130, expected[:3], 4)
    _, answers, stderr = answer_records(PROMPTS)
    assert answers == expected
    assert "3 of them from before; 0 failed" in stderr
    assert (tmp_path / "out.jsonl").stat().st_mode & 0o777 == 0o600
    assert not list(tmp_path.glob(".*"))


def test_exit_status_is_1_if_all_lines_failed_including_on_resume(answer_records):
    assert [answer_records([{"question": "a"}])[0] for _ in range(2)] == [1, 1]
    assert answer_records([{"question": "a"}, "b"])[0] == 0


@pytest.mark.parametrize("edited_file", ["model.safetensors", "chat_template.jinja"])
def test_resume_rejects_modified_model_files(answer_records, tiny, tmp_path, edited_file):
    model_directory = shutil.copytree(tiny, tmp_path / "model")
    _, stored, _ = answer_records(PROMPTS[:2], "--model", model_directory)
    if edited_file == "model.safetensors":
        tensors = load_file(tiny / edited_file)
        tensors["lm_head.weight"][77, 5] += 1
        save_file(tensors, model_directory / edited_file, {"format": "pt"})
    else:
        (model_directory / edited_file).write_text("!" + model_factories.TEMPLATE)
    status, answers, stderr = answer_records(PROMPTS, "--model", model_directory)
    assert (status, answers) == (1, stored)
    assert "other weights, config or tokenizer" in stderr
    assert answer_records(PROMPTS[:2], "--model", model_directory)[0] == 1  # Finished, but stale.
    shutil.copy(tiny / edited_file, model_directory)
    (model_directory / "README.md").write_text("Notes")
    assert len(answer_records(PROMPTS, "--model", model_directory)[1]) == len(PROMPTS)


def test_exit_head_digest_is_checked_only_with_early_exit(answer_records, tiny, tmp_path):
    def run_with_new_heads(prompts, *flags, **options):
        head = (torch.randn(260, 96), torch.zeros(260))
        head_directory = model_factories.save_exit_heads(tmp_path / "heads", tiny, [head])
        return answer_records(prompts, "--draft", head_directory, *flags, **options)[0]

    assert [run_with_new_heads(PROMPTS[:count]) for count in (1, 2)] == [0, 0]
    early_exit_flags = ["--early-exit", 0.5]
    statuses = [
        run_with_new_heads(PROMPTS[:count], *early_exit_flags, output_name="lossy")
        for count in (1, 2)
    ]
    assert statuses == [0, 1]


def test_answers_from_another_noise_scheme_are_reported(answer_records, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("forerun.batch.provenance.NOISE_VERSION", 1)
        answer_records(PROMPTS[:2])
    _, answers, stderr = answer_records(PROMPTS[:3])
    assert "2 answers from another noise scheme" in stderr
    assert [answer["provenance"]["noise"] for answer in answers] == [1, 1, NOISE_VERSION]
