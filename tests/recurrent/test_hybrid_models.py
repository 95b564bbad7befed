"""Hybrid models in the engine. tests/models/test_families.py compares them with transformers."""

import random
import sys

import model_factories
import pytest
import torch
from models.cases.recurrent import CASES

import forerun.hf
from forerun.backends.cpu.backend import CpuBackend
from forerun.kv_cache.prefix_cache import GENERATION_PROMPT_LENGTH
from forerun.models.base import SequenceInput

OPTIONS = {"max_tokens": 24, "temperature": 1.0, "seed": 3, "logprobs": 2}
PROMPT = random.Random(0).choices(range(256), k=150)


@pytest.fixture(scope="module", params=["qwen3_5_text", "lfm2"])
def family(request):
    return request.param


@pytest.fixture(scope="module")
def reference(family):
    return CASES[family].create_model(family)


@pytest.fixture(scope="module")
def directory(reference, tmp_path_factory):
    tokenizer = model_factories.create_byte_tokenizer()
    return model_factories.save_model(reference, tmp_path_factory.mktemp("hybrid"), tokenizer)


def assert_equals_plain_decoding(result, llm, prompt, **options):
    llm.forget()
    expected = llm.generate(prompt, speculate=False, **options)
    assert (result.tokens, result.logprobs) == (expected.tokens, expected.logprobs)


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_a_hybrid_draft_model_computes_the_logits_of_each_nodes_path(directory, backend):
    """A wrong draft state would only lower acceptance, so this compares the draft logits."""
    llm = model_factories.load_llm(
        directory, directory, lambda rows: 1 + rows / 100, backend=backend
    )
    [drafter] = llm.engine.speculator.drafters
    model = drafter.model
    compute_logits = model.compute_logits
    paths_by_slot = {}
    samples = []

    def record_logits(inputs, *arguments):
        [(cache, tokens, parents, logit_count, *_)] = inputs
        paths_by_slot[len(cache) - 1] = list(cache.tokens)
        for slot, (token, parent) in enumerate(zip(tokens, parents, strict=True), cache.next_slot):
            paths_by_slot[slot] = [*paths_by_slot[parent], token]
        [logits] = compute_logits(inputs, *arguments)
        slots = range(cache.next_slot - logit_count, cache.next_slot)
        samples.extend(zip(map(paths_by_slot.get, slots), logits.copy(), strict=True))
        return [logits]

    model.compute_logits = record_logits
    result = llm.generate(PROMPT[:40], **OPTIONS | {"max_tokens": 10})
    assert result.stats.accepted > 0
    assert max(len(path) for path, _ in samples[:20]) > 41  # A tree took several passes.
    for path, logits in samples[:: len(samples) // 15 + 1]:
        with model.create_kv_cache() as cache:
            [[expected]] = compute_logits([SequenceInput(cache, path, None, 1)])
        assert logits == pytest.approx(expected, abs=0 if backend == "native" else 2e-4)


def test_an_eagle_head_drafts_for_a_hybrid_target(reference, directory, tmp_path):
    head = model_factories.save_eagle_head(tmp_path / "eagle", reference.config)
    llm = model_factories.load_llm(directory, head, eagle_taps=[0, 1, 2])
    first = llm.generate(PROMPT, **OPTIONS)
    prompt = [*PROMPT, *first.tokens[:3], 9]
    result = llm.generate(prompt, **OPTIONS)
    assert result.stats.drafted > 0
    assert result.stats.cached_tokens >= 128
    assert_equals_plain_decoding(result, llm, prompt, **OPTIONS)


def test_early_exit_is_refused_by_name(directory):
    with pytest.raises(forerun.ModelError, match=r"early exit.*recurrent"):
        model_factories.load_llm(directory, "layers:1")


def test_a_ten_turn_chat_prefills_only_about_its_new_tokens(directory):
    llm = model_factories.load_llm(directory, "lookup")
    rng = random.Random(1)
    options = OPTIONS | {"max_tokens": 12}
    history = []
    min_cached_count = 0
    for turn in range(10):
        prompt = [*history, *rng.choices(range(256), k=35)]
        result = llm.generate(prompt, **options)
        assert result.stats.cached_tokens >= min_cached_count
        if turn % 2:
            history = [*prompt, *result.tokens]
            min_cached_count = len(history) - 1
        else:  # A template that strips reasoning changes the reply, and the end of its prompt.
            history = [*prompt[:-4], *range(10)]
            min_cached_count = len(prompt) - 1 - GENERATION_PROMPT_LENGTH
    assert_equals_plain_decoding(result, llm, prompt, **options)


def test_gates_are_not_quantized_in_a_4_bit_model(tmp_path, monkeypatch):
    model = CASES["qwen3_5_text"].create_model("qwen3_5_text")
    formats = {}
    load_linear = CpuBackend.load_linear

    def record_format(backend, linear):
        packed = load_linear(backend, linear)
        formats[linear.name.removeprefix("model.layers.0.linear_attn.")] = packed.format
        return packed

    monkeypatch.setattr(CpuBackend, "load_linear", record_format)
    monkeypatch.setattr("forerun.models.calibration.SENSITIVE_WEIGHT_FRACTION", 0)
    model_factories.load_bare_model(model_factories.save_model(model, tmp_path), "int4")
    assert formats["in_proj_b"] == "float32"
    assert formats["in_proj_qkv"] == formats["out_proj"] == "int4"


def count_calls_in_a_step(directory):
    model = model_factories.load_bare_model(directory, threads=1)
    events = []
    with model.create_kv_cache() as cache:
        for step in range(8):
            parents = [len(cache) + parent for parent in (-1, 0, 0, 2)]
            sequence_input = SequenceInput(cache, [1, 2, 3, 4], parents, 4)
            previous_profile = sys.getprofile()
            sys.setprofile((lambda frame, event, _: events.append(event)) if step == 7 else None)
            model.compute_logits([sequence_input])
            cache.commit_accepted_tokens([*cache.tokens, 1, 3, 0])
            sys.setprofile(previous_profile)
    return len(events)


def test_python_calls_in_a_step_do_not_grow_with_the_layer_count(family, reference, tmp_path):
    settings = reference.config.to_dict()
    call_counts = []
    for repeat_count in (1, 3):
        layer_types = settings["layer_types"] * repeat_count
        overrides = CASES[family].sizes | {
            "layer_types": layer_types,
            "num_hidden_layers": len(layer_types),
        }
        model = model_factories.create_random_model(family, **overrides)
        directory = model_factories.save_model(model, tmp_path / str(repeat_count))
        call_counts.append(count_calls_in_a_step(directory))
    assert call_counts[0] == call_counts[1] > 0


def test_the_drop_in_matches_transformers(reference):
    inputs = torch.tensor([PROMPT[:30] * 2])
    options = {"max_new_tokens": 10, "do_sample": False}
    expected = reference.generate(inputs, **options)
    assert forerun.hf.generate(reference, inputs, **options).tolist() == expected.tolist()
