import numpy as np
import pytest
import torch
import transformers
from scipy.stats import chisquare

from forerun.sampling import noise
from forerun.sampling.distribution import Distribution
from forerun.sampling.multinomial import sample_multinomial
from forerun.sampling.nucleus import compute_nucleus_mask
from forerun.sampling.sampler import Sampler
from forerun.sampling.settings import Settings
from forerun.sampling.top_tokens import find_top_probabilities

WARPERS = {
    "temperature": transformers.TemperatureLogitsWarper,
    "top_k": transformers.TopKLogitsWarper,
    "top_p": transformers.TopPLogitsWarper,
    "min_p": transformers.MinPLogitsWarper,
}
SETTINGS = [
    {"temperature": 1.0},
    {"temperature": 0.7, "top_p": 0.9},
    {"temperature": 1.5, "top_k": 5},
    {"temperature": 1.2, "min_p": 0.2},
    {"temperature": 2.0, "top_k": 12, "top_p": 0.6, "min_p": 0.05},
]


def apply_reference_warpers(logits, settings):
    scores = torch.tensor(logits)[None]
    for name, value in settings.items():
        scores = WARPERS[name](value)(None, scores)
    return scores[0].double()


@pytest.mark.parametrize("settings", SETTINGS)
def test_frequencies_match_transformers_distribution(settings):
    logits = np.random.default_rng(0).normal(size=30).astype(np.float32)
    expected = apply_reference_warpers(logits, settings).softmax(0).numpy()
    sampling_settings = Settings(**settings)
    distribution = Distribution(logits, sampling_settings)
    np.testing.assert_allclose(distribution.compute_probabilities(), expected, atol=1e-6)
    # Adjacent seeds and positions are the most likely to be correlated.
    tokens = [distribution.sample(index % 100, index // 100) for index in range(20_000)]
    counts = np.bincount(tokens, minlength=30)
    is_possible = expected > 0
    assert not counts[~is_possible].any()
    assert chisquare(counts[is_possible], expected[is_possible] * 20_000).pvalue > 1e-3


@pytest.mark.parametrize("settings", SETTINGS)
def test_sample_matches_exhaustive_gumbel_max(settings):
    rng = np.random.default_rng(1)
    for seed in range(30):
        logits = rng.normal(size=2000).astype(np.float32)
        key = np.uint64(noise.derive_position_key(seed, 3))
        gumbels = [noise.compute_gumbel(noise.compute_uniform(key, token)) for token in range(2000)]
        expected = (apply_reference_warpers(logits, settings).numpy() + gumbels).argmax()
        assert Distribution(logits, Settings(**settings)).sample(seed, 3) == expected


@pytest.mark.parametrize(
    "extreme", [{"temperature": 1e-300}, {"top_p": 0}, {"top_k": 1}, {"min_p": 1}]
)
def test_extreme_settings_are_greedy(extreme):
    logits = np.array([1, -np.inf, 3, 2.9], np.float32)
    sampler = Sampler(Settings(**{"temperature": 1.0, **extreme}), [0], 4, ())
    assert {sampler.sample_row(logits[None], 0, None)[0] for _ in range(50)} == {2}


def test_repetition_penalty_matches_transformers():
    logits = np.random.default_rng(0).normal(size=20).astype(np.float32)
    history = [1, 5, 5, 9, 2]
    reference_processor = transformers.RepetitionPenaltyLogitsProcessor(1.3)
    expected = reference_processor(torch.tensor([history]), torch.tensor(logits)[None])[0]
    actual = Sampler(Settings(repetition_penalty=1.3), history, 20, ()).process_logits(logits)
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(
    ("logits", "pattern"), [([0, np.nan], "NaN"), ([-np.inf] * 2, "ruled out")]
)
def test_nan_or_fully_masked_logits_raise(logits, pattern):
    with pytest.raises(ValueError, match=pattern):
        Sampler(Settings(), [0], 2, ()).sample_row(np.array([logits], np.float32), 0, None)


@pytest.mark.parametrize("size", [8, 63, 64, 1000])
def test_top_probabilities_match_a_stable_sort(size):
    logits = np.random.default_rng(size).normal(size=(9, size)).round(1).astype(np.float32)
    tokens, probabilities = find_top_probabilities(logits, 8)
    expected = np.argsort(-logits, axis=1, kind="stable")[:, :8]
    np.testing.assert_array_equal(tokens, expected)
    top_logits = torch.tensor(np.take_along_axis(logits, expected, 1))
    np.testing.assert_allclose(probabilities, top_logits.softmax(1), rtol=1e-5)


@pytest.mark.parametrize(
    ("top_p", "min_tokens_to_keep"), [(0, 1), (0.3, 40), (0.9, 1), (1, 1), (0.5, 9999)]
)
@pytest.mark.parametrize("has_ties", [False, True])
def test_nucleus_mask_matches_transformers(top_p, min_tokens_to_keep, has_ties):
    logits = torch.randn(8, 3000, generator=torch.Generator().manual_seed(0)) * 2
    logits = logits.round() if has_ties else logits
    logits[:, ::7] = -torch.inf
    mask = compute_nucleus_mask(
        logits, lambda scores: scores.softmax(-1), top_p, min_tokens_to_keep
    )
    expected = WARPERS["top_p"](top_p, min_tokens_to_keep=min_tokens_to_keep)(None, logits)
    assert torch.equal(logits.masked_fill(mask, -torch.inf), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(1, 1), (1, 5000), (300, 7)])
def test_multinomial_matches_torch_and_its_generator_state(shape, dtype):
    generator, reference = (torch.Generator().manual_seed(3) for _ in range(2))
    torch.manual_seed(0)
    for scale in range(20):
        weights = (scale * torch.randn(shape)).softmax(-1).to(dtype) * 3
        weights[weights < 1e-4] = 0
        expected = torch.multinomial(weights, 1, generator=reference)[:, 0]
        assert torch.equal(sample_multinomial(weights, generator), expected)
    assert torch.equal(generator.get_state(), reference.get_state())


@pytest.mark.parametrize("row", [[0.0, 0.0], [1.0, -0.5], [1.0, torch.nan], [1.0, torch.inf]])
def test_multinomial_rejects_invalid_probabilities(row):
    with pytest.raises(RuntimeError, match=r"probabilit"):
        sample_multinomial(torch.tensor([[0.5, 0.5], row]))
