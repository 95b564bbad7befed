"""The back ends that a GPU gets by default, which are not batch-invariant."""

import itertools
import time

import model_factories
import numpy as np
import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import forerun
from forerun.backends.base import Attention
from forerun.backends.device_config import DeviceConfig
from forerun.backends.state import KVCacheSpec
from forerun.backends.torch.attention import compute_attention
from forerun.backends.torch.backend import measure_device_capacity

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.mark.parametrize("backend", ["torch", "transformers"])
def test_no_pass_depends_on_the_clock(backend, tmp_path, monkeypatch):
    """One clock makes every pass equally slow, and the other makes extra rows very slow."""
    table = np.random.default_rng(0).normal(0, 4, (12, 12))
    directory = model_factories.save_model(model_factories.create_scripted_model(table), tmp_path)

    def record_row_counts(cost_exponent):
        llm = forerun.load(directory, draft=["lookup", directory], backend=backend, device=DEVICE)
        compute_logits = llm.engine.model.compute_logits
        row_counts = []

        def record_pass(inputs):
            row_counts.append(sum(len(sequence_input.tokens) for sequence_input in inputs))
            return compute_logits(inputs)

        ticks = itertools.count()

        def read_clock():
            return 1e-6 * next(ticks) + sum(count**cost_exponent for count in row_counts)

        llm.engine.model.compute_logits = record_pass
        with monkeypatch.context() as patch:
            patch.setattr(time, "perf_counter", read_clock)
            llm.generate([1], max_tokens=60, temperature=0.5, seed=0)
        return row_counts

    row_counts = record_row_counts(0)
    assert row_counts == record_row_counts(3) and max(row_counts) > 1


def test_apple_gpus_do_not_plan_by_the_clock():
    assert not measure_device_capacity(torch.device("mps")).plans_by_clock


def test_masked_grouped_attention_runs_on_a_fused_kernel():
    torch.manual_seed(0)
    queries = torch.randn(3, 8, 64, device=DEVICE).half()
    cache = torch.randn(2, 2, 37, 64, device=DEVICE).half()
    is_visible = torch.rand(3, 37, device=DEVICE) < 0.7
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]):
        actual = compute_attention(
            queries, cache, is_visible, Attention(0, KVCacheSpec(2, 64), 8, 0.125)
        )
    keys, values = cache.float().repeat_interleave(4, 1)
    scores = (queries.float().transpose(0, 1) @ keys.mT * 0.125).masked_fill(~is_visible, -1e9)
    expected = (scores.softmax(2) @ values).transpose(0, 1)
    torch.testing.assert_close(actual.float(), expected, atol=3e-3, rtol=0)


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, "cpu"), ({"backend": "torch"}, "mps"), ({"device": "mps"}, "mps")],
)
def test_apple_silicon_defaults_to_the_native_kernels(monkeypatch, options, expected):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert DeviceConfig(**options).device_name == expected


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, "cuda"), ({"weights": "int4"}, "cpu"), ({"kv_cache_dtype": "int8"}, "cpu")],
)
def test_options_that_need_the_native_kernels_select_the_cpu(monkeypatch, options, expected):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert DeviceConfig(**options).device_name == expected
