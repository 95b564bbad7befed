"""transformers' ways to ask for a drafter: `use_mtp` and `assistant_model`."""

import head_factories
import model_factories
import pytest
import torch
from models.cases.gemma4 import CASES as GEMMA4_CASES
from transformers import AutoModelForCausalLM

import forerun.hf
from forerun.hf import wrapping

INPUT_IDS = torch.tensor([[5, 6, 7, 8, 5, 6]])


def generate_and_list_drafters(model, **options):
    """Returns the class names of the drafters, which `draft_k` makes run at every step."""
    actual = forerun.hf.generate(model, INPUT_IDS, max_new_tokens=8, draft_k=2, **options)
    assert actual.tolist() == model.generate(INPUT_IDS, max_new_tokens=8).tolist()
    drafters = wrapping._engines[model][1].engine.speculator.drafters
    return [type(drafter).__name__ for drafter in drafters[1:]]


def test_use_mtp_reads_the_head_from_the_checkpoint(tmp_path):
    head_factories.save_mtp_model(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert generate_and_list_drafters(model, use_mtp=True) == ["EagleDrafter"]
    assert generate_and_list_drafters(model) == []


def test_use_mtp_is_refused_without_a_head(tiny):
    models = model_factories.create_random_model(), AutoModelForCausalLM.from_pretrained(tiny)
    for model, cause in zip(models, ("name_or_path is empty", "has no MTP head"), strict=True):
        with pytest.raises(forerun.ModelError, match=cause):
            forerun.hf.generate(model, INPUT_IDS, max_new_tokens=2, use_mtp=True)


def test_assistant_model_may_be_a_gemma4_assistant():
    model = GEMMA4_CASES["gemma4_text"].create_model("gemma4_text")
    assistant = head_factories.create_assistant(model, use_ordered_embeddings=True)
    assert generate_and_list_drafters(model, assistant_model=assistant) == ["AssistantDrafter"]


def test_assistant_model_may_have_another_tokenizer(tiny, tmp_path):
    tokenizer = model_factories.create_byte_tokenizer(range(255, -1, -1))
    model_factories.save_model(model_factories.create_random_model(), tmp_path, tokenizer)
    model, assistant = (
        AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32) for path in (tiny, tmp_path)
    )
    assert generate_and_list_drafters(model, assistant_model=assistant) == ["TextDrafter"]
