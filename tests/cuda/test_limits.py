"""Scheduling, the block pool and the metadata at a GPU's limits, with the kernels left out."""

import ctypes

import model_factories
import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from forerun.backends.cuda import graphs, layout
from forerun.backends.cuda.logits import TritonLogits
from forerun.backends.cuda.program import TritonProgram

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="it reads device memory")


def test_passes_reach_256_sequences_and_2048_prompt_rows(tmp_path, monkeypatch):
    """The stand-in for the model reads the metadata, and samples each row's token plus one."""
    sizes = {"num_hidden_layers": 1, "vocab_size": 512, "max_position_embeddings": 8192}
    directory = model_factories.save_model(model_factories.create_random_model(**sizes), tmp_path)
    passes = []

    def copy_tokens(program, row_count, metadata, inputs):
        if inputs:  # the LM head
            return [inputs[0][:, :1].expand(-1, 512)]
        array = metadata[0].array.numpy()
        records = array[layout.HEADER_SIZE :][: row_count * layout.ROW_SIZE].reshape(row_count, -1)
        assert records[:, layout.PARTIAL_COUNT].min() > 0
        passes.append((len(set(records[:, layout.PAGE_TABLE])), row_count))
        tokens = records[:, layout.TOKEN].copy()
        for row in np.flatnonzero(records[:, layout.TOKEN_ADDRESS]):
            tokens[row] = ctypes.c_int64.from_address(int(records[row, layout.TOKEN_ADDRESS])).value
        return [torch.tensor(tokens)[:, None].expand(-1, 96)]

    def select_successors(logits, top_count, *arguments):
        tokens = (logits.tensor[:, :1].long() + 1).repeat(1, top_count + 1)
        return tokens, torch.zeros(tokens.shape)

    monkeypatch.setattr(TritonProgram, "_launch", copy_tokens)
    monkeypatch.setattr(TritonLogits, "select_tokens", select_successors)
    llm = model_factories.load_llm(directory, backend="triton")
    prompts = [[token] * (4000 if token == 255 else 3) for token in range(300)]
    results = llm.generate_batch(prompts, max_tokens=6)
    assert [result.tokens for result in results] == [list(range(t + 1, t + 7)) for t in range(300)]
    sequence_counts, row_counts = zip(*passes, strict=True)
    assert max(sequence_counts) == 256 and max(row_counts) == 2048 + 255


def test_every_row_bucket_is_captured_at_load_with_a_shorter_context(tmp_path, monkeypatch):
    model = model_factories.create_random_model(
        "mistral", num_hidden_layers=1, max_position_embeddings=16, sliding_window=4
    )
    captured_row_counts = []

    def create_zero_rows(program, row_count, metadata, inputs):
        return [torch.zeros(row_count, model.config.hidden_size)]

    def capture_graph(pool, launch):
        results = launch()
        captured_row_counts.append(len(results[0]))
        return graphs.Graph(lambda: None, results)

    monkeypatch.setattr(TritonProgram, "_launch", create_zero_rows)
    monkeypatch.setattr(graphs, "list_row_buckets", lambda device: graphs.ROW_BUCKETS)
    monkeypatch.setattr(graphs.GraphPool, "capture_graph", capture_graph)
    model_factories.load_llm(model_factories.save_model(model, tmp_path), backend="triton")
    # Each bucket has a graph for the layers, and one for the LM head.
    assert captured_row_counts == np.repeat(graphs.ROW_BUCKETS[::-1], 2).tolist()
