"""The Triton back end: on a GPU if there is one, and otherwise in Triton's interpreter."""

import os
import subprocess
import sys
from pathlib import Path

import model_factories
import numpy as np
import pytest
import torch
from device_drafters import save_small_dflash
from head_factories import create_assistant, record_draft_logits
from models.cases.gemma4 import CASES as GEMMA4_CASES
from models.family_case import LAYER_TYPES
from torch.overrides import TorchFunctionMode

from forerun.backends.base import DeviceRows
from forerun.backends.device_decoding import launch_summary
from forerun.backends.torch.backend import TorchBackend
from forerun.models.base import SequenceInput
from forerun.sampling.sampler import Sampler
from forerun.sampling.settings import Settings
from forerun.sampling.top_tokens import find_best_tokens
from forerun.speculation.drafters.assistant import AssistantDrafter
from forerun.speculation.tree import Tree

pytest.importorskip("triton")

from forerun.backends.cuda.logits import TritonLogits

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
TRITON = {"backend": "triton", "device": DEVICE.type, "weights": "float32"}
FEW_HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1}  # the interpreter is slow
WINDOW = {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1}


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("llama", FEW_HEADS | {"head_dim": 20, "attention_bias": True, "hidden_act": "relu"}),
        ("qwen3", {"num_attention_heads": 4} | WINDOW),
        ("gpt2", {"n_head": 1}),
    ],
)
def test_a_ragged_pass_of_trees_matches_transformers(family, overrides, tmp_path):
    reference = model_factories.create_random_model(family, **overrides)
    model = model_factories.load_llm(
        model_factories.save_model(reference, tmp_path), **TRITON
    ).engine.model
    prompts = [list(range(62)), [7]]
    parents = [-1, 0, 0, 1, 2, 4, 5]
    caches = [model.create_kv_cache() for _ in prompts]
    model.prefill(caches[0], prompts[0])
    trees = [[token_ids[-1], *range(100, 106)] for token_ids in prompts]
    sequence_inputs = [
        SequenceInput(c, t, [len(c) + p for p in parents], 7)
        for c, t in zip(caches, trees, strict=True)
    ]
    for token_ids, tree, logits in zip(
        prompts, trees, model.compute_logits(sequence_inputs), strict=True
    ):
        paths = [token_ids]
        for token, parent in zip(tree[1:], parents[1:], strict=True):
            paths.append([*paths[parent], token])
        expected = [reference(torch.tensor([path])).logits[0, -1] for path in paths]
        np.testing.assert_allclose(logits, torch.stack(expected), atol=2e-4)
    # Keep a path that crosses a page, and go on from a fork of it.
    token_ids = [*prompts[0], 101, 103, 104, 9]
    caches[0].commit_accepted_tokens(token_ids)
    (logits,) = model.compute_logits([SequenceInput(caches[0].fork(65), [9], None, 1)])
    np.testing.assert_allclose(
        logits, reference(torch.tensor([token_ids])).logits[0, -1:], atol=2e-4
    )


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 1.3},
        {"temperature": 0.7, "top_p": 0.9},
        {"temperature": 2, "top_k": 30, "top_p": 0.8},
        {"temperature": 2, "top_k": 5, "min_p": 0.4},
        {"repetition_penalty": 3, "logit_bias": {0: 9, 1: 8, 2: -np.inf}},
        {"temperature": 0.5, "presence_penalty": -3, "frequency_penalty": -2},
        {"min_tokens": 4, "logit_bias": {7: 50}},
    ],
)
def test_device_sampling_matches_the_host(options):
    """At each node of a tree, of which only the device knows the last three."""
    rng = np.random.default_rng(0)
    parents = [-1, *(int(rng.integers(max(row - 4, 0), row)) for row in range(1, 30))]
    tree = Tree(rng.integers(6, size=30).tolist(), parents, [""] * 30)
    distances = torch.tensor([[1, 0, 0], [0, 1, 0], [2, 0, 1]], dtype=torch.int8, device=DEVICE)
    device_rows = DeviceRows(torch.tensor([0, 1, 0], device=DEVICE), distances)
    paths = [[token for token in path if token >= 0] for path in tree.paths.tolist()]
    logits = 2 * torch.randn(33, 3000, generator=torch.Generator().manual_seed(0))
    logits[:, 5], logits[3, 9] = -torch.inf, torch.nan

    def create_sampler(draft_tokens):
        sampler = Sampler(Settings(seed=-3, logprobs=3, **options), [4, 3], 3000, [7])
        for token in (3, *draft_tokens):
            sampler.sample_row(np.float32([1e9 * (np.arange(3000) == token)]), 0, None)
        return sampler

    part = TritonLogits(logits.to(DEVICE))
    launch_summary(
        [part], 2, [create_sampler([]).create_device_input(tree.paths, device_rows)]
    ).wait_for_results()
    assert part.summary.sampled_tokens[3] == -1
    (tokens, probabilities), best = (
        find_best_tokens(part, 3, exact=True),
        logits[4:].softmax(1).topk(3),
    )
    assert tokens[4:].tolist() == best.indices.tolist()
    np.testing.assert_allclose(probabilities[4:], best.values, rtol=1e-4)
    for row, path in enumerate([*paths, [0], [1], [0, 0]]):
        if row != 3 and not (2 in path and 2 in options.get("logit_bias", ())):
            (_, (actual,)), (_, (reference_result,)) = (
                create_sampler(path).sample_row(scores, row, None)
                for scores in (part, logits.numpy())
            )
            assert (part.summary.sampled_tokens[row], list(actual.top)) == (
                reference_result.token,
                list(reference_result.top),
            )
            assert actual.logprob == pytest.approx(reference_result.logprob, abs=1e-4)
            assert actual.top == pytest.approx(reference_result.top, abs=1e-4)


def test_a_sample_and_its_logprobs_do_not_depend_on_other_rows():
    logits = 2 * torch.randn(4, 3000, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    options = [{}, {"temperature": 1, "top_p": 0.9}, {"temperature": 2, "top_k": 9}]
    options += [{"temperature": 1, "frequency_penalty": 1}]
    paths = Tree.from_chain([4]).paths

    def summarize_rows(rows, top_count):
        parts = [TritonLogits(logits[row : row + 1]) for row in rows]
        samplers = [Sampler(Settings(seed=1, **options[row]), [4], 3000, []) for row in rows]
        inputs = [sampler.create_device_input(paths, None) for sampler in samplers]
        launch_summary(parts, top_count, inputs).wait_for_results()
        return [[field[..., :2].tolist() for field in part.summary] for part in parts]

    assert summarize_rows(range(4), 3) == [summarize_rows([row], 2)[0] for row in range(4)]


@pytest.fixture(scope="module")
def model_directories(tmp_path_factory):
    """Of a target model and of an EAGLE head for it."""
    model = model_factories.create_random_model(**FEW_HEADS)
    root = tmp_path_factory.mktemp("triton")
    config = {"eagle_aux_hidden_state_layer_ids": [0, 1, 2]}
    target = model_factories.save_model(model, root / "target")
    return target, model_factories.save_eagle_head(root / "eagle", model.config, config)


def record_verified_trees(llm):
    trees = []
    observe_verification = llm.engine.speculator.observe_verification

    def record_tree(draft_state, tree, logits):
        trees.append(observe_verification(draft_state, tree, logits))
        return trees[-1]

    llm.engine.speculator.observe_verification = record_tree
    return trees


@pytest.mark.parametrize(
    ("draft", "options"),
    [
        ("lookup", {"repetition_penalty": 1.3, "logprobs": 1}),
        ("model", {"temperature": 0.8, "top_p": 0.9, "seed": 1, "tree": [[0], [1], [0, 0]]}),
        ("model", {"guidance_scale": 2, "draft_k": 2}),
        ("eagle", {"tree": (4, 1, 2)}),
        ("layers:1", {"draft_k": 2}),
    ],
)
def test_tokens_match_plain_decoding(model_directories, draft, options):
    draft = {"model": model_directories[0], "eagle": model_directories[1]}.get(draft, draft)
    llm = model_factories.load_llm(
        model_directories[0], draft, lambda rows: 1 + rows / 40, **TRITON
    )
    prompts = [[1, 2, 1], [3]]
    expected = model_factories.load_llm(model_directories[0]).generate_batch(
        prompts, max_tokens=5, **options
    )
    results = llm.generate_batch(prompts, max_tokens=5, **options)
    assert [result.tokens for result in results] == [result.tokens for result in expected]
    assert results[0].stats.drafted


@pytest.mark.parametrize("draft", [0, 1], ids=["model", "eagle"])
def test_device_built_trees_match_host_built_trees(model_directories, draft):
    verified = []
    for load_options in (TRITON | {"backend": "torch"}, TRITON):
        llm = model_factories.load_llm(
            model_directories[0], model_directories[draft], **load_options
        )
        trees = record_verified_trees(llm)
        requests = [
            llm.request(ids, tree=(14, 3, 2), temperature=1, seed=0) for ids in ([1, 2], [3])
        ]
        llm.engine.scheduler.waiting += requests
        for _ in range(3):
            llm.engine.step()
        verified.append([(t.tokens, t.parents) for t in trees] + [r.token_ids for r in requests])
    assert verified[0] == verified[1] and len(trees) == 4
    assert (trees[0].paths[-1] >= 0).sum() > 2


@pytest.mark.parametrize("layout", ["speculators", "dspark"])
def test_dflash_trees_match_the_torch_back_ends(layout, tmp_path, monkeypatch):
    """Only each row's top tokens reach the host."""
    model = model_factories.create_random_model(num_hidden_layers=1, **FEW_HEADS)
    target = model_factories.save_model(model, tmp_path / "target")
    draft = save_small_dflash(tmp_path / "draft", model.config, layout)
    monkeypatch.setattr(TritonLogits, "__array__", None)
    verified = []
    for load_options in (TRITON | {"backend": "torch"}, TRITON):
        llm = model_factories.load_llm(target, draft, **load_options)
        planner = llm.engine.speculator.planner
        planner.choose_block_depth = lambda *_: 2
        planner.choose_verification_count = lambda scores: min(len(scores), 3)
        trees = record_verified_trees(llm)
        options = {"tree": (4, 1, 2)} if layout == "dspark" else {}
        tokens = llm.generate([1, 2], max_tokens=4, **options).tokens
        verified.append([(tree.tokens, tree.parents) for tree in trees] + tokens)
    assert verified[0] == verified[1] and len(trees[0].tokens) == 4


def test_an_assistant_reads_the_targets_cache(tmp_path, monkeypatch):
    sizes = {"num_hidden_layers": 2, "layer_types": LAYER_TYPES, "num_key_value_heads": 2}
    case = GEMMA4_CASES["gemma4_text"]
    model = model_factories.create_random_model(
        "gemma4_text", **case.sizes | sizes | {"num_attention_heads": 4}
    )
    target = model_factories.save_model(model, tmp_path / "target")
    draft = model_factories.save_model(create_assistant(model), tmp_path / "assistant")
    records = record_draft_logits(monkeypatch, AssistantDrafter)
    for load_options in (TRITON | {"backend": "torch"}, TRITON):
        llm = model_factories.load_llm(target, draft, **load_options)
        llm.generate([1, 2], max_tokens=3, tree=[[0]])
    (*_, expected), (*_, actual) = records
    np.testing.assert_allclose(actual, expected, atol=2e-3)


class SynchronizationRecorder(TorchFunctionMode):
    """Notes Forerun's calls that would wait for a GPU: a fetch, or a list sent as indices."""

    FETCHES = {"cpu", "item", "tolist", "__bool__", "__int__", "__float__", "nonzero", "tensor"}  # noqa: RUF012

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_function__(self, function, types, arguments=(), options=None):
        name = function.__name__
        options = options or {}
        caller = sys._getframe(1)
        blocking = name == "to" and "cpu" in arguments[1:] and not options.get("non_blocking")
        listed = name.endswith("etitem__") and isinstance(arguments[1], list | np.ndarray)
        waited = name == "numpy" and caller.f_code.co_name == "wait_for_results"
        if (name in self.FETCHES or blocking or listed or waited) and (
            "forerun" in caller.f_globals["__name__"]
        ):
            self.calls.append(caller.f_code.co_name)
        return function(*arguments, **options)


@pytest.mark.parametrize("draft", [0, 1], ids=["model", "eagle"])
def test_a_planned_step_waits_once_and_gives_plain_decodings_tokens(model_directories, draft):
    """Lookup and the model often draft the same token, which then has two rows."""
    prompts = [[1, 2, 1, 2, 1], list(range(3, 21))]
    options = {"temperature": 1, "seed": 0, "max_tokens": 9}
    options |= {"repetition_penalty": 1.02, "logprobs": 2, "logit_bias": {1: 4.0, 2: 4.0}}
    costs = {"target": lambda rows: 1 + rows / 14, "drafting": lambda rows: 0.05}
    llm = model_factories.load_llm(
        model_directories[0], ["lookup", model_directories[draft]], **costs, **TRITON
    )
    requests = [llm.request(prompt, **options) for prompt in prompts]
    trees = record_verified_trees(llm)
    llm.engine.scheduler.waiting += requests
    while not all(request.is_done for request in requests):
        with SynchronizationRecorder() as waits:
            llm.engine.step()
        assert waits.calls == ["wait_for_results"] * 2
    for request, expected in zip(
        requests,
        model_factories.load_llm(model_directories[0]).generate_batch(prompts, **options),
        strict=True,
    ):
        result = llm.result(request)
        assert result.tokens == expected.tokens and result.stats.drafted
        logprobs = [[entry.logprob for entry in r.logprobs] for r in (result, expected)]
        np.testing.assert_allclose(*logprobs, atol=1e-4)
    assert any(len(set(tree.sources)) == 2 for tree in trees)
    assert draft or any(len(set(tree.node_indices)) < len(tree.node_indices) for tree in trees)


def test_every_kernel_compiles_for_sm_90():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    script = Path(__file__).with_name("compile_kernels.py")
    output = subprocess.check_output(
        [sys.executable, script, "90", "227"], env=environment, text=True
    )
    found = dict(line.split() for line in output.splitlines())
    assert len(found) == 16
    assert found["attend"] == found["multiply"] == found["multiply_experts"] == "tensor-cores"


def test_out_of_memory_is_a_one_line_error(tiny, monkeypatch):
    def raise_out_of_memory(*_):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate...")

    llm = model_factories.load_llm(tiny, backend="torch")
    monkeypatch.setattr(
        "forerun.backends.torch.kv_cache.TorchKVStorage.reserve_slots", raise_out_of_memory
    )
    with pytest.raises(MemoryError, match="cache doesn't fit in the GPU's memory"):
        llm.generate([1])
    monkeypatch.setattr(TorchBackend, "load_linear", raise_out_of_memory)
    with pytest.raises(MemoryError, match=r"doesn't fit in the GPU's memory; .*int8"):
        model_factories.load_llm(tiny, backend="torch")
