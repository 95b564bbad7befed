"""Checkpoints of each dtype and layout, and real ones, give transformers' logits."""

import model_factories
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import forerun
from forerun.backends.cpu.backend import CpuBackend
from forerun.errors import UnsupportedModelError

TOKEN_IDS = torch.randint(260, (150,), generator=torch.Generator().manual_seed(0))


def compute_logits(source, **options):
    return forerun.load(source, draft=None, device="cpu", **options).logits(TOKEN_IDS)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_checkpoints_keep_their_values(dtype, tmp_path):
    model = model_factories.create_random_model().to(dtype)
    model_factories.save_model(model, tmp_path)
    float32_logits, transformers_logits = (
        AutoModelForCausalLM.from_pretrained(tmp_path, dtype=reference_dtype)(TOKEN_IDS[None])
        .logits[0]
        .detach()
        for reference_dtype in (torch.float32, dtype)
    )
    torch.testing.assert_close(
        compute_logits(tmp_path, weights="float32"), float32_logits, atol=2e-4, rtol=0
    )
    assert (compute_logits(tmp_path) - float32_logits).norm() <= (
        transformers_logits - float32_logits
    ).norm()


def test_sharded_checkpoint_matches_transformers(tmp_path):
    model = model_factories.create_random_model()
    model.save_pretrained(tmp_path, max_shard_size="200KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    torch.testing.assert_close(
        compute_logits(tmp_path), model(TOKEN_IDS[None]).logits[0], atol=2e-4, rtol=0
    )


def test_stored_lm_head_overrides_tied_embeddings(tmp_path):
    model_factories.save_model(
        model_factories.create_random_model(tie_word_embeddings=True), tmp_path
    )
    tensors = load_file(tmp_path / "model.safetensors") | {"lm_head.weight": torch.randn(260, 96)}
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    expected = AutoModelForCausalLM.from_pretrained(tmp_path)(TOKEN_IDS[None]).logits[0].detach()
    torch.testing.assert_close(compute_logits(tmp_path), expected, atol=1e-3, rtol=0)


TEXT = (
    "The tide rises twice a day because the Moon pulls harder on the near side of the Earth than "
    "on the far side. Sailors learnt its timing long before anyone could explain it, and harbour "
    "tables listed 365 days of high water by the year 1250."
)


@pytest.mark.parametrize("name", [model_factories.SMALL_MODEL_ID, "openai-community/gpt2"])
def test_real_models_match_in_float32(name):
    llm = forerun.load(name, draft="lookup", weights="float32", device="cpu")
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    token_ids = llm.tokenizer(TEXT, return_tensors="pt").input_ids
    torch.testing.assert_close(
        llm.logits(TEXT), model(token_ids).logits[0].detach(), atol=2e-3, rtol=0
    )
    expected = model.generate(token_ids, max_new_tokens=24, do_sample=False)[
        0, token_ids.shape[1] :
    ]
    assert llm.generate(TEXT, max_tokens=24).tokens == expected.tolist()


def test_real_bfloat16_error_does_not_exceed_transformers_error():
    llm = forerun.load(model_factories.SMALL_MODEL_ID, draft=None, device="cpu")
    token_ids = llm.tokenizer(TEXT, return_tensors="pt").input_ids
    float32_logits, transformers_logits = (
        AutoModelForCausalLM.from_pretrained(model_factories.SMALL_MODEL_ID, dtype=dtype)(token_ids)
        .logits[0]
        .detach()
        for dtype in (torch.float32, torch.bfloat16)
    )
    error = llm.logits(TEXT) - float32_logits
    transformers_error = transformers_logits - float32_logits
    assert error.norm() <= transformers_error.norm()
    assert error.abs().max() <= transformers_error.abs().max()


def test_model_runs_on_torch_if_the_back_end_lacks_a_kernel(tiny, monkeypatch, caplog):
    def raise_unsupported(backend, attention):
        raise UnsupportedModelError("no kernel for output gates")

    monkeypatch.setattr(CpuBackend, "load_attention", raise_unsupported)
    assert torch.equal(compute_logits(tiny), compute_logits(tiny, backend="torch"))
    assert caplog.messages == [f"{tiny} runs on the torch back end: no kernel for output gates."]
    with pytest.raises(forerun.ModelError, match=r"weights='int8'.*output gates"):
        compute_logits(tiny, weights="int8")
