"""The planned tree over a block's distributions, against exhaustive enumeration."""

import itertools
import math

import head_factories
import model_factories
import numpy as np
import pytest

from forerun.speculation.draft_state import trace_draft_tokens

DEPTH = 3


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    directory = tmp_path_factory.mktemp("block")
    model = model_factories.create_random_model(num_hidden_layers=3)
    reference = head_factories.create_dflash_reference()
    draft, _ = head_factories.save_dflash(directory / "draft", reference, "authors")
    return model_factories.load_llm(model_factories.save_model(model, directory / "target"), draft)


@pytest.mark.parametrize(("seed", "node_count"), list(enumerate([1, 4, 9, 16, 24])))
def test_tree_has_the_most_probable_prefixes(llm, monkeypatch, seed, node_count):
    speculator = llm.engine.speculator
    block = np.random.default_rng(seed).normal(0, 5, (DEPTH, 260)).astype(np.float32)
    monkeypatch.setattr(speculator.drafters[0].head, "compute_block_logits", lambda *_: [block])
    monkeypatch.setattr(speculator.planner, "choose_block_depth", lambda *_: DEPTH)
    monkeypatch.setattr(speculator.planner, "choose_verification_count", lambda _: node_count)
    trees = []
    observe_verification = speculator.observe_verification

    def record_tree(state, tree, logits):
        trees.append((state.nodes[: state.node_count].copy(), tree.node_indices))
        return observe_verification(state, tree, logits)

    monkeypatch.setattr(speculator, "observe_verification", record_tree)
    llm.forget()
    llm.generate([9, 8, 7], max_tokens=DEPTH + 2)
    nodes, node_indices = trees[0]

    # The speculator calibrates the block's probabilities, equally for every node of a depth.
    levels = [
        dict(nodes[["token", "probability"]][nodes["depth"] == row + 1].tolist())
        for row in range(DEPTH)
    ]
    for level, logits in zip(levels, block, strict=True):
        assert sorted(level, key=level.get) == logits.argsort()[-8:].tolist()
    scores = {
        path: math.prod(level[token] for level, token in zip(levels, path, strict=False))
        for depth in range(1, DEPTH + 1)
        for path in itertools.product(*levels[:depth])
    }
    expected = sorted(scores, key=scores.get, reverse=True)[:node_count]
    assert [tuple(trace_draft_tokens(nodes, node)) for node in node_indices[1:]] == expected
