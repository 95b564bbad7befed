"""DFlash, DSpark and MTP: draft logits against transformers' modules, and unchanged output."""

import itertools

import model_factories
import numpy as np
import pytest
import torch
from head_factories import (
    BLOCK_SIZE,
    MASK_TOKEN,
    OPTIONS,
    PROMPTS,
    create_dflash_reference,
    generate_with_prefix_hit,
    record_draft_logits,
    save_dflash,
    save_mtp_model,
)

import forerun
from forerun.batch.provenance import compute_provenance
from forerun.speculation.drafters.dflash import DFlashDrafter
from forerun.speculation.drafters.eagle import EagleDrafter


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    model = model_factories.create_random_model(num_hidden_layers=3)
    return model, model_factories.save_model(model, tmp_path_factory.mktemp("target"))


@pytest.fixture(scope="module")
def reference():
    return create_dflash_reference()


def compute_residual_streams(model, token_ids):
    """The input of each layer, and the last layer's output before the final norm."""
    outputs = []
    with model.model.norm.register_forward_pre_hook(lambda _, inputs: outputs.append(inputs[0])):
        states = model(torch.tensor([token_ids]), output_hidden_states=True).hidden_states
    return [*states[:-1], *outputs]


@pytest.mark.parametrize(
    ("layout", "backend"),
    [("authors", "native"), ("authors", "torch"), ("speculators", "native"), ("dspark", "native")],
)
def test_dflash_logits_match_transformers(
    target, reference, tmp_path, monkeypatch, layout, backend
):
    model, directory = target
    draft, extra = save_dflash(tmp_path / "draft", reference, layout)
    options = {"weights": "float32", "backend": backend}
    records = record_draft_logits(monkeypatch, DFlashDrafter)
    llm = model_factories.load_llm(directory, draft, **options)
    tokens = generate_with_prefix_hit(llm, tree=(10, 2, 2))
    assert tokens == generate_with_prefix_hit(model_factories.load_llm(directory, **options))
    assert max(len(path) for _, path, _ in records) == 2

    embedding = extra.get("embed_tokens.weight", model.model.embed_tokens.weight)
    lm_head = extra.get("lm_head.weight", model.lm_head.weight)
    for token_ids, group in itertools.groupby(sorted(records, key=lambda x: x[0]), lambda x: x[0]):
        streams = compute_residual_streams(model, token_ids[:-1])
        block = embedding[[token_ids[-1], *[MASK_TOKEN] * (BLOCK_SIZE - 1)]]
        rows = reference(block[None], torch.cat([streams[1], streams[3]], -1)).last_hidden_state[0]
        for _, path, logits in group:
            expected = lm_head @ rows[len(path) + (layout != "dspark")]
            if layout == "dspark":
                previous = extra["markov_head.markov_w1.weight"][[*token_ids, *path][-1]]
                expected += extra["markov_head.markov_w2.weight"] @ previous
            np.testing.assert_allclose(logits, expected, atol=3e-4)


def test_planned_dflash_trees_leave_the_output_unchanged(target, reference, tmp_path):
    draft, _ = save_dflash(tmp_path / "draft", reference, "speculators")
    llm = model_factories.load_llm(target[1], ["lookup", draft])
    assert generate_with_prefix_hit(llm) == generate_with_prefix_hit(llm, speculate=False)
    assert llm.generate(PROMPTS[1], **OPTIONS).stats.drafted


@pytest.mark.parametrize("depth", [1, 2])
def test_planned_tree_takes_one_block_and_its_top_tokens(
    target, reference, tmp_path, monkeypatch, depth
):
    draft, _ = save_dflash(tmp_path / "draft", reference, "authors")
    llm = model_factories.load_llm(target[1], draft)
    speculator = llm.engine.speculator
    monkeypatch.setattr(speculator.planner, "choose_block_depth", lambda *_: depth)
    head = speculator.drafters[0].head
    compute_block_logits = head.compute_block_logits
    blocks = []

    def record_block(*arguments):
        blocks.extend(compute_block_logits(*arguments))
        return blocks[-1:]

    monkeypatch.setattr(head, "compute_block_logits", record_block)
    request = llm.request(PROMPTS[1], max_tokens=20)
    llm.engine.submit(request)
    llm.engine.step()
    llm.engine.step()
    request.is_done = True
    (block,) = blocks
    nodes = request.draft_state.nodes[: request.draft_state.node_count]
    assert len(block) == nodes["depth"].max() == depth
    for row, logits in enumerate(np.asarray(block)):
        assert set(nodes["token"][nodes["depth"] == row + 1]) == set(logits.argsort()[-8:])


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"conv_kernel_size": 3}, "conv_kernel_size=3 is not implemented"),
        ({"selector_rank": 8}, "selector_rank=8 is not implemented"),
        ({"block_size": 1}, "block_size must be"),
        ({"dflash_config": {"mask_token_id": 260}}, "mask_token_id must be"),
        ({"dflash_config": {"mask_token_id": 1, "target_layer_ids": [3]}}, "a target layer must"),
        ({"num_target_layers": 9}, "layer count of 9"),
    ],
)
def test_an_unusable_block_drafter_is_refused(target, reference, tmp_path, overrides, cause):
    draft, _ = save_dflash(tmp_path / "draft", reference, "authors", **overrides)
    with pytest.raises(forerun.ModelError, match=cause):
        forerun.load(target[1], draft=draft, device="cpu")


def test_mtp_logits_match_transformers(tmp_path, monkeypatch):
    model, layer = save_mtp_model(tmp_path)
    records = record_draft_logits(monkeypatch, EagleDrafter)
    llm = model_factories.load_llm(tmp_path, "mtp", weights="float32")
    tokens = generate_with_prefix_hit(llm, tree=(6, 2, 2))
    assert tokens == generate_with_prefix_hit(llm, speculate=False)
    default_drafters = forerun.load(tmp_path, device="cpu").engine.speculator.drafters
    provenances = [compute_provenance({"model": tmp_path, "draft": [x]}) for x in ("mtp", "auto")]
    assert provenances[0] == provenances[1]
    assert [drafter.name for drafter in default_drafters] == ["lookup", "mtp"]

    def run_layer(token_ids, hidden_states):
        embeddings = model.model.embed_tokens(torch.tensor([token_ids]))
        positions = torch.arange(len(token_ids))[None]
        rotations = model.model.rotary_emb(embeddings, positions.expand(3, 1, -1))
        mask = torch.full((len(token_ids),) * 2, -torch.inf).triu(1)[None, None]
        return layer(embeddings, hidden_states, rotations, mask, positions, None)[:, -1:]

    assert max(len(path) for _, path, _ in records) == 2
    for token_ids, draft_tokens, logits in records[::7]:
        hidden_states = model.model(torch.tensor([token_ids[:-1]])).last_hidden_state
        for depth in range(len(draft_tokens) + 1):
            output = run_layer(token_ids[1:] + draft_tokens[:depth], hidden_states)
            hidden_states = torch.cat([hidden_states, output], 1)
        np.testing.assert_allclose(logits, model.lm_head(output)[0, 0], atol=2e-3)


def test_mtp_is_refused_without_a_head(target):
    with pytest.raises(forerun.ModelError, match="has no MTP head"):
        forerun.load(target[1], draft="mtp", device="cpu")
