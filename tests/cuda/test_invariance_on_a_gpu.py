"""On a GPU, in 16 bits too, neither logits nor tokens depend on drafters, batches or the cache."""

import random

import model_factories
import numpy as np
import pytest
import torch
from device_drafters import save_small_dflash
from invariance import check_random_trees

import forerun

pytestmark = pytest.mark.gpu
# Wide enough for split sums in every matmul.
WIDE = {"hidden_size": 1024, "intermediate_size": 2048, "num_attention_heads": 8, "head_dim": 128}
WIDE |= {"max_position_embeddings": 16384}
SHAPES = {
    "llama": ("llama", WIDE, torch.bfloat16),
    "half": ("qwen3", WIDE | {"head_dim": 64}, torch.float16),
    "window": ("mistral", WIDE | {"sliding_window": 100, "head_dim": 256}, torch.bfloat16),
    "gpt2": ("gpt2", {"n_positions": 16384}, torch.bfloat16),
    "experts": ("mixtral", WIDE | {"num_local_experts": 8}, torch.bfloat16),
    "float32": ("qwen2", {"max_position_embeddings": 16384}, torch.float32),
}


def save_model(directory, shape, **overrides):
    family, sizes, dtype = SHAPES[shape]
    model = model_factories.create_random_model(family, **sizes | overrides)
    for name, parameter in model.named_parameters():
        if parameter.ndim >= 2 and "embed" not in name:
            parameter *= min(10 / parameter.shape[-1] ** 0.5, 1)  # so attention isn't one-hot
    return model_factories.save_model(model.to(dtype), directory), model.config


@pytest.mark.parametrize(
    ("shape", "weights"),
    [
        *((shape, "auto") for shape in SHAPES),
        ("llama", "int8"),
        ("llama", "int4"),
        ("half", "int4"),
        ("experts", "int8"),
    ],
)
def test_logits_are_bit_identical(shape, weights, tmp_path):
    directory, _ = save_model(tmp_path, shape)
    model = model_factories.load_llm(
        directory, device="cuda", weights=weights, backend="triton"
    ).engine.model
    for seed, lengths, max_nodes in (
        (0, (120,), 40),
        (1, (1, 58, 250, 1020), 15),
        (2, (4090, 4600), 9),
        (3, range(100, 140), 6),
    ):
        check_random_trees(model, model, np.testing.assert_array_equal, seed, 2, lengths, max_nodes)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.8, "top_p": 0.9, "seed": 2},
        {"temperature": 1.2, "top_k": 20, "repetition_penalty": 1.1, "seed": 3},
    ],
)
def test_results_are_identical_for_every_drafter_and_batch(options, tmp_path):
    target, config = save_model(tmp_path / "target", "llama", num_hidden_layers=6)
    eagle = model_factories.save_eagle_head(tmp_path / "eagle", config, {"head_dim": 256})
    dflash = save_small_dflash(tmp_path / "dflash", config, "authors")
    rng = random.Random(0)
    prompts = [rng.choices(range(260), k=length) for length in (1, 20, 100, 300, 2500)]
    options = options | {"max_tokens": 60, "logprobs": 2}

    def summarize(results):
        return [(result.tokens, result.logprobs) for result in results]

    plain = forerun.load(target, draft=None, backend="triton")
    expected = summarize(plain.generate(prompt, **options) for prompt in prompts)
    assert summarize(plain.generate_batch(prompts * 60, **options)) == expected * 60
    merged_drafts = ["lookup", target], [target, eagle]
    for draft in ("lookup", target, eagle, dflash, "layers:2", *merged_drafts):
        llm = forerun.load(target, draft=draft, backend="triton")
        assert summarize(llm.generate_batch(prompts, **options)) == expected, draft
        results = [llm.generate(prompt, tree=(32, 5, 8), **options) for prompt in prompts]
        assert summarize(results) == expected, draft
        assert results[0].stats.drafted
