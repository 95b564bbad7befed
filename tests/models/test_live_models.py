"""`forerun.hf` runs a loaded model of each family on the native decoder."""

import pytest
import torch
from models.family_case import collect_cases

from forerun.hf.wrapping import wrap_model
from forerun.models.model import Model

CASES = collect_cases()
TOKEN_IDS = torch.randint(260, (40,), generator=torch.Generator().manual_seed(0))


def assert_reference_logits(llm, reference):
    expected = reference(TOKEN_IDS[None]).logits[0]
    torch.testing.assert_close(llm.logits(TOKEN_IDS), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("family", CASES)
def test_live_model_runs_on_the_native_decoder(family):
    reference = CASES[family].create_model(family)
    llm = wrap_model(reference, None)
    assert isinstance(llm.engine.model, Model)
    assert_reference_logits(llm, reference)


def test_softcap_that_sdpa_ignores_is_not_applied():
    reference = CASES["gemma2"].create_model("gemma2")
    if not reference._supports_sdpa:
        pytest.skip("only older releases of transformers run Gemma 2 with SDPA")
    reference.set_attn_implementation("sdpa")
    assert_reference_logits(wrap_model(reference, None), reference)
