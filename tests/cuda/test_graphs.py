"""Graphs: real ones on a GPU, and in the interpreter a record of launches that is replayed."""

import contextlib
from types import SimpleNamespace

import model_factories
import pytest
import torch

import forerun

pytest.importorskip("triton")

from forerun.backends.cuda import graphs

HAS_GPU = torch.cuda.is_available()
SIZES = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
SIZES |= {"vocab_size": 12, "intermediate_size": 64, "num_local_experts": 3}
OPTIONS = {"max_tokens": 4, "temperature": 1.0, "top_p": 0.9, "seed": 1, "logprobs": 2}


def test_graphs_are_captured_at_load_and_give_the_bits_of_eager_decoding(tmp_path, monkeypatch):
    """Each request is compared with itself alone, with no graph, draft or cached prefix."""
    model = model_factories.create_random_model("mixtral", **SIZES).bfloat16()
    directory = model_factories.save_model(model, tmp_path)
    load_options = {"backend": "triton", "device": "cuda" if HAS_GPU else "cpu"}
    prompts = [[1, 2], [3]]
    with monkeypatch.context() as patch:
        patch.setattr(graphs, "list_row_buckets", lambda device: ())
        eager_llm = forerun.load(directory, draft=None, **load_options)
    expected = [eager_llm.generate(prompt, **OPTIONS) for prompt in prompts]

    if not HAS_GPU:
        import triton_interpreter

        triton_interpreter.emulate_graphs(monkeypatch, row_buckets=(2, 4))
    llm = model_factories.load_llm(directory, "lookup", **load_options)
    monkeypatch.delattr(graphs.GraphPool, "capture_graph")
    results = llm.generate_batch(prompts, speculate=False, **OPTIONS)
    results.append(llm.generate(prompts[0], draft_k=2, **OPTIONS))
    assert results[-1].stats.cached_tokens and results[-1].stats.drafted
    for result, reference in zip(results, [*expected, expected[0]], strict=True):
        assert (result.tokens, result.logprobs) == (reference.tokens, reference.logprobs)


def test_a_graph_is_captured_on_a_stream_of_its_own_gpu(monkeypatch):
    capture_devices = []
    current_streams = []

    @contextlib.contextmanager
    def select_stream(stream):
        current_streams.append(stream)
        yield
        current_streams.pop()

    def begin_capture(*arguments, **options):
        capture_devices.append(current_streams[-1].device)

    graph = SimpleNamespace(capture_begin=begin_capture, capture_end=list, replay=list)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: graph)
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", object)
    monkeypatch.setattr(torch.cuda, "Stream", lambda device: SimpleNamespace(device=device))
    monkeypatch.setattr(torch.cuda, "stream", select_stream)
    monkeypatch.setattr(graphs, "_get_capture_stream", graphs._get_capture_stream.__wrapped__)
    devices = [torch.device("cuda", index) for index in (0, 1, 0)]
    for device in devices:
        graphs.GraphPool(device).capture_graph(list)
    assert capture_devices == devices
