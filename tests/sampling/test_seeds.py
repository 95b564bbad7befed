"""Noise is keyed by the seed, the prompt's tokens, the choice index and the position."""

import model_factories
import numpy as np
import pytest
from scipy.stats import chisquare


@pytest.fixture(scope="module")
def uniform_llm(tmp_path_factory):
    model = model_factories.create_scripted_model(np.zeros((8, 8)))
    return model_factories.load_llm(
        model_factories.save_model(model, tmp_path_factory.mktemp("uniform"))
    )


def test_prompts_of_equal_length_get_independent_noise(uniform_llm):
    prompts = [list(prompt) for prompt in np.ndindex(8, 8, 4)]
    results = uniform_llm.generate_batch(prompts, seed=2, temperature=1, max_tokens=1)
    counts = np.bincount([result.tokens[0] for result in results], minlength=8)
    assert chisquare(counts).pvalue > 1e-3


def test_each_seed_and_choice_index_gives_distinct_reproducible_output(uniform_llm):
    def sample_tokens(seed, choice_index):
        options = {"seed": seed, "temperature": 1, "max_tokens": 16}
        request = uniform_llm.request([1], choice_index=choice_index, **options)
        uniform_llm.engine.submit(request)
        return tuple(uniform_llm.result(request).tokens)

    keys = [(seed, index) for seed in (0, 1, -(2**63), 2**64 - 1) for index in range(4)]
    completions = [sample_tokens(*key) for key in keys]
    assert len(set(completions)) == len(keys)
    assert [sample_tokens(*key) for key in keys] == completions
    assert (
        tuple(uniform_llm.generate([1], seed=0, temperature=1, max_tokens=16).tokens)
        == completions[0]
    )
