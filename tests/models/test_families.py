"""Puts every family through the same tests. The table of cases is in `cases`."""

import contextlib
import functools
import json
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

import model_factories
import numpy as np
import pytest
import torch
from invariance import check_random_trees
from models.family_case import collect_cases
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.initialization import no_init_weights

import forerun
from forerun.models.base import SequenceInput
from forerun.models.families import FAMILIES, read_architecture, translate_config
from forerun.models.weight_reader import WeightReader
from forerun.weights.checkpoint import Checkpoint

CASES = collect_cases()
VARIANTS = [(family, variant) for family, case in CASES.items() for variant in case.variants]
# These have no causal model of their own, so test_multimodal.py covers them.
EMBEDDED_FAMILIES = {"qwen3_vl_text", "qwen3_vl_moe_text"}
TOKEN_IDS = random.Random(0).choices(range(260), k=150)
# Bounds on the median row's relative error. A wrong weight or equation gives about 1.
MAX_ERRORS = {"bfloat16": 0.02, "float16": 0.005, "int8": 0.08, "int4": 0.5}
# Keys that transformers reads though a config may not list them, or lists them as null.
EXTRA_SETTINGS = [
    {"sliding_window": 5},
    {"sliding_window": 5, "use_sliding_window": True, "max_window_layers": 1, "layer_types": None},
    {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]},
    {"attention_chunk_size": 5},
    {"attention_bias": True},
    {"mlp_bias": True},
    {"is_causal": False},
    {"partial_rotary_factor": 0.5},
    {"rope_parameters": None, "rope_theta": 50.0},
    {"rope_scaling": {"type": "linear", "factor": 4.0}},
    {"per_layer_config": {"1": {"rms_norm_eps": 0.5}}},
]


class SavedModel(NamedTuple):
    reference: Any
    directory: Path


@pytest.fixture(scope="module")
def save_case(tmp_path_factory):
    @functools.cache
    def save_variant(family, variant=None, dtype="float32"):
        model = CASES[family].create_model(family, variant)
        for parameter in model.parameters():  # but not RoPE's buffers
            parameter.data = parameter.to(getattr(torch, dtype))
        directory = model_factories.save_model(model, tmp_path_factory.mktemp(family))
        return SavedModel(model.float(), directory)

    return save_variant


@pytest.fixture(params=CASES)
def family(request):
    return request.param


def compute_reference_logits(model, token_ids=TOKEN_IDS):
    return model(torch.tensor([token_ids])).logits[0].detach()


def compute_logits(directory, **options):
    return model_factories.load_llm(directory, **options).logits(TOKEN_IDS)


def test_every_family_has_a_case():
    assert set(CASES) == set(FAMILIES) - EMBEDDED_FAMILIES


@pytest.mark.parametrize(("family", "variant"), VARIANTS)
def test_float32_logits_match_transformers(family, variant, save_case):
    reference, directory = save_case(family, variant)
    expected = compute_reference_logits(reference)
    tolerance = 2e-4 * CASES[family].error_scale
    for backend in ("native", "torch"):
        actual = compute_logits(directory, backend=backend)
        assert (actual - expected).abs().max() < tolerance, backend


@pytest.mark.parametrize("weight_format", MAX_ERRORS)
def test_each_weight_format_is_accurate_and_batch_invariant(family, weight_format, save_case):
    dtype = "float16" if weight_format == "float16" else "bfloat16"
    weights = "auto" if weight_format == dtype else weight_format
    reference, directory = save_case(family, dtype=dtype)
    model = model_factories.load_bare_model(directory, weights)
    sequence_input = SequenceInput(model.create_kv_cache(), TOKEN_IDS, None, len(TOKEN_IDS))
    [logits] = model.compute_logits([sequence_input])
    expected = compute_reference_logits(reference).numpy()
    errors = np.linalg.norm(logits - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert np.median(errors) < MAX_ERRORS[weight_format] * CASES[family].error_scale
    check_random_trees(
        model, model, np.testing.assert_array_equal, 0, steps=2, lengths=(3, 62), max_nodes=7
    )


def test_trees_in_a_batch_equal_their_paths_at_any_thread_count(family, save_case):
    directory = save_case(family).directory
    model = model_factories.load_bare_model(directory, threads=2)
    reference = model_factories.load_bare_model(directory, threads=1)
    check_random_trees(model, reference, np.testing.assert_array_equal, family, steps=3)


def test_torch_trees_match_native_paths(family, save_case):
    directory = save_case(family).directory
    model = model_factories.load_bare_model(directory, backend="torch")
    reference = model_factories.load_bare_model(directory)
    compare = functools.partial(np.testing.assert_allclose, atol=2e-4 * CASES[family].error_scale)
    check_random_trees(model, reference, compare, family, steps=2, lengths=(1, 62))


def generate_isolated(llm, prompt, **options):
    """Without speculation, a batch or a cached prefix."""
    llm.forget()
    return llm.generate(prompt, speculate=False, **options)


def assert_equal_results(actual, expected):
    assert actual.tokens == expected.tokens
    assert actual.logprobs == expected.logprobs


def test_speculation_does_not_change_the_output(family, save_case):
    """The draft model is the target in 4 bits, so some of its tokens are rejected."""
    directory = save_case(family).directory
    llm = model_factories.load_llm(directory, ["lookup", directory])
    prompts = [TOKEN_IDS[:1], TOKEN_IDS[5:60], TOKEN_IDS[20:140]]
    options = {"max_tokens": 10, "temperature": 1.0, "seed": 1, "logprobs": 2}
    results = llm.generate_batch(prompts, **options)
    for prompt, result in zip(prompts, results, strict=True):
        assert_equal_results(result, generate_isolated(llm, prompt, **options))
    accepted_count = sum(result.stats.accepted for result in results)
    assert 0 < accepted_count < sum(result.stats.drafted for result in results)


def test_prefix_reuse_does_not_change_the_output(family, save_case):
    llm = model_factories.load_llm(save_case(family).directory, "lookup")
    options = {"max_tokens": 8, "logprobs": 2}
    continued_prompt = [*TOKEN_IDS, *llm.generate(TOKEN_IDS, **options).tokens, 7]
    # The later prompts diverge from a cached sequence, on both sides of a block boundary.
    prompts = [continued_prompt, *([*TOKEN_IDS[:length], 1, 2] for length in (140, 128, 65, 63))]
    results = [llm.generate(prompt, **options) for prompt in prompts]
    assert results[0].stats.cached_tokens >= 128
    for prompt, result in zip(prompts, results, strict=True):
        assert_equal_results(result, generate_isolated(llm, prompt, **options))


@pytest.mark.parametrize("family", ["llama", "gemma4_text", "gpt_oss", "qwen3_5_text"])
def test_an_int8_kv_cache_is_accurate_and_batch_invariant(family, save_case):
    reference, directory = save_case(family)
    llm = model_factories.load_llm(directory, ["lookup", directory], kv_cache_dtype="int8")
    expected = compute_reference_logits(reference)
    errors = (llm.logits(TOKEN_IDS) - expected).norm(dim=1) / expected.norm(dim=1)
    assert 1e-4 < errors.median() < 0.03 * CASES[family].error_scale
    prompts = [TOKEN_IDS[:70], TOKEN_IDS[20:140]]
    options = {"max_tokens": 10, "temperature": 1.0, "seed": 1, "logprobs": 2}
    for prompt, result in zip(prompts, llm.generate_batch(prompts, **options), strict=True):
        assert_equal_results(result, generate_isolated(llm, prompt, **options))


def test_preemption_does_not_change_the_output(family, save_case):
    llm = model_factories.load_llm(save_case(family).directory, "lookup")
    prompts = [TOKEN_IDS[:55], TOKEN_IDS[60:120], TOKEN_IDS[130:]]
    options = {"max_tokens": 14, "temperature": 1.0, "seed": 1, "logprobs": 2}
    requests = [llm.request(prompt, **options) for prompt in prompts]
    for request in requests:
        llm.engine.submit(request)
    while not all(request.stats.new_tokens > 1 for request in requests):
        llm.engine.step()
    scheduler = llm.engine.scheduler
    scheduler.budget = 1
    llm.engine.step()
    assert scheduler.load[:2] == (1, 2)  # running and waiting
    scheduler.budget = scheduler.max_bytes
    results = [llm.result(request) for request in requests]
    for prompt, result in zip(prompts, results, strict=True):
        assert_equal_results(result, generate_isolated(llm, prompt, **options))


def count_native_ops(model, run_layer):
    op_counts = []

    def record_layer(ops, x):
        run_layer(ops, x)
        op_counts.append(len(ops.table))
        return []

    model.backend.compile(record_layer, model.architecture.hidden_size)
    return op_counts[0]


def test_decoder_layers_have_the_expected_op_count(family, save_case):
    """A norm, bias, activation or residual that isn't fused would add an op."""
    model = model_factories.load_bare_model(save_case(family).directory)
    op_counts = [
        (count_native_ops(model, layer.forward), count_native_ops(model, layer.write_cache))
        for layer in model.weights.layers
    ]
    assert op_counts == CASES[family].op_counts


def test_matrix_weight_count_matches_transformers(family, save_case):
    reference = save_case(family).reference
    expected_count = reference.lm_head.weight.numel() + sum(
        parameter.numel()
        for module in reference.base_model.modules()
        if not isinstance(module, (torch.nn.Embedding, torch.nn.Conv1d))
        for name, parameter in module.named_parameters(recurse=False)
        if parameter.ndim > 1 and not name.endswith("bias")
    )
    assert translate_config(reference.config).count_matrix_weights() == expected_count


def list_config_changes(settings):
    """Yield a changed value for every Boolean and numeric key."""
    for key, value in settings.items():
        if isinstance(value, bool):
            yield {key: not value}
        elif isinstance(value, int):
            yield {key: value // 2 or 2}
        elif isinstance(value, float):
            yield {key: 0.5}


def compute_changed_reference_logits(config, state_dict, token_ids):
    """Return None unless transformers runs the config with no missing or unused tensor."""
    try:
        with no_init_weights():
            model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
        model.load_state_dict(state_dict)
        return compute_reference_logits(model, token_ids)
    except Exception:  # each model raises its own types
        return None


def test_each_config_key_is_used_or_rejected(family, save_case, tmp_path):
    reference, directory = save_case(family)
    shutil.copytree(directory, tmp_path, dirs_exist_ok=True)
    path = tmp_path / "config.json"
    settings = json.loads(path.read_text())
    token_ids = TOKEN_IDS[:24]
    original_architecture = translate_config(reference.config)
    original_logits = model_factories.load_llm(tmp_path).logits(token_ids)
    matched_count = 0
    for changes in [*list_config_changes(settings), *EXTRA_SETTINGS]:
        path.write_text(json.dumps(settings | changes))
        expected = architecture = None
        with contextlib.suppress(Exception):  # Loading raises it again, below.
            config = AutoConfig.from_pretrained(tmp_path)
            expected = compute_changed_reference_logits(config, reference.state_dict(), token_ids)
            architecture = translate_config(config)
        try:
            is_ignored = architecture == original_architecture  # so a load would change nothing
            llm = None if is_ignored else model_factories.load_llm(tmp_path)
        except forerun.ModelError as error:
            unties_head = changes == {"tie_word_embeddings": False}  # which the file lacks
            is_named = any(key in str(error) for key in changes)
            assert expected is None or unties_head or is_named, changes
            continue
        if expected is not None:
            actual = llm.logits(token_ids) if llm else original_logits
            assert (actual - expected).abs().max() < 1e-3 * CASES[family].error_scale, changes
            matched_count += 1
    assert matched_count >= 5


PRINT_FINGERPRINTS = """
import sys
from forerun.models.families import read_architecture
from forerun.models.weight_reader import WeightReader
from forerun.weights.checkpoint import Checkpoint
for checkpoint in map(Checkpoint, sys.argv[1:]):
    print(WeightReader(read_architecture(checkpoint), checkpoint).compute_fingerprint())
"""


def test_fingerprints_are_equal_across_processes(save_case):
    """They key the calibration cache, and each process hashes strings with its own seed."""
    directories = [save_case(family).directory for family in CASES]
    expected = [
        WeightReader(read_architecture(checkpoint), checkpoint).compute_fingerprint()
        for checkpoint in map(Checkpoint, directories)
    ]
    environment = os.environ | {"PYTHONHASHSEED": "random", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", PRINT_FINGERPRINTS, *directories]
    assert subprocess.check_output(command, env=environment, text=True).splitlines() == expected
