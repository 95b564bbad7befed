"""Gemma 4's assistant: draft logits against transformers' module."""

import functools

import model_factories
import numpy as np
import pytest
import torch
from head_factories import create_assistant, generate_with_prefix_hit, record_draft_logits
from models.cases.gemma4 import CASES

import forerun
from forerun.speculation.drafters.assistant import AssistantDrafter

SHARED_KV, KEYS_AS_VALUES = CASES["gemma4_text"].variants


def save_models(directory, variant=SHARED_KV, dtype=torch.float32, **options):
    model = CASES["gemma4_text"].create_model("gemma4_text", variant)
    assistant = create_assistant(model, **options)
    model_factories.save_model(model.to(dtype), directory / "target")
    model_factories.save_model(assistant, directory / "assistant")
    return model.float(), assistant


def create_reference(model, assistant):
    """Return a function from committed and draft tokens to logits, with -inf where masked."""

    @functools.cache
    def run_target(token_ids):
        output = model.model(torch.tensor([token_ids]), return_shared_kv_states=True)
        kv_states = dict(output.shared_kv_states)
        window = model.config.sliding_window
        kv_states["sliding_attention"] = [x[:, :, -window:] for x in kv_states["sliding_attention"]]
        return output.last_hidden_state[:, -1:], kv_states

    def compute_logits(token_ids, draft_tokens):
        state, kv_states = run_target(tuple(token_ids[:-1]))
        for token in (token_ids[-1], *draft_tokens):
            embedding = model.model.embed_tokens(torch.tensor([[token]]))
            output = assistant(
                inputs_embeds=torch.cat([embedding, state], -1),
                position_ids=torch.tensor([[len(token_ids) - 2]]),
                shared_kv_states=kv_states,
            )
            state = output.last_hidden_state
        logits = output.logits[0, 0]
        is_masked = (logits == logits.min()) & assistant.config.use_ordered_embeddings
        return logits.masked_fill(is_masked, -torch.inf)

    return compute_logits


@pytest.mark.parametrize(
    ("variant", "is_ordered", "backend"),
    [(SHARED_KV, True, "native"), (SHARED_KV, True, "torch"), (KEYS_AS_VALUES, False, "native")],
)
def test_logits_match_transformers(tmp_path, monkeypatch, variant, is_ordered, backend):
    reference = create_reference(*save_models(tmp_path, variant, use_ordered_embeddings=is_ordered))
    records = record_draft_logits(monkeypatch, AssistantDrafter)
    llm = model_factories.load_llm(
        tmp_path / "target", tmp_path / "assistant", weights="float32", backend=backend
    )
    tokens = generate_with_prefix_hit(llm, tree=(16, 2, 8))
    assert tokens == generate_with_prefix_hit(llm, speculate=False)
    assert max(len(path) for _, path, _ in records) == 2
    for token_ids, path, logits in records[::23]:
        np.testing.assert_allclose(logits, reference(token_ids, path), atol=5e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_quantized_assistant_reads_a_kv_cache_of_any_dtype(tmp_path, monkeypatch, dtype):
    reference = create_reference(*save_models(tmp_path, dtype=dtype))
    records = record_draft_logits(monkeypatch, AssistantDrafter)
    llm = model_factories.load_llm(tmp_path / "target", tmp_path / "assistant")
    llm.generate([9, 8, 7], max_tokens=3, draft_k=1)
    token_ids, path, logits = records[0]
    assert np.corrcoef(logits, reference(token_ids, path))[0, 1] > 0.98


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("backbone_hidden_size", 64, "backbone_hidden_size=64, but the target needs 96"),
        ("centroid_intermediate_top_k", 14, "must be from 1 to num_centroids=13"),
        ("num_centroids", 7, "token_ordering must hold 260 token ids in 7 equal clusters"),
        ("use_ordered_embeddings", False, "no use for the tensor masked_embedding"),
    ],
)
def test_a_mismatched_config_is_refused(tmp_path, key, value, cause):
    _, assistant = save_models(tmp_path, use_ordered_embeddings=True)
    setattr(assistant.config, key, value)
    assistant.config.save_pretrained(tmp_path / "assistant")
    with pytest.raises(forerun.ModelError, match=cause):
        forerun.load(tmp_path / "target", draft=tmp_path / "assistant", device="cpu")


def test_a_mismatched_target_is_refused(tiny, tmp_path):
    save_models(tmp_path)
    other_target = CASES["gemma4_text"].create_model("gemma4_text", KEYS_AS_VALUES)
    model_factories.save_model(other_target, tmp_path / "other")
    for target, cause in (tiny, "another family"), (tmp_path / "other", "the target doesn't have"):
        with pytest.raises(forerun.ModelError, match=cause):
            forerun.load(target, draft=tmp_path / "assistant", device="cpu")
