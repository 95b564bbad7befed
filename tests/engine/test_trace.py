import asyncio
import itertools
from types import SimpleNamespace

import model_factories
import numpy as np
import pytest
from scipy.special import softmax
from trace_checks import check_trace

TABLE = 2 * np.random.default_rng(0).standard_normal((12, 12))
PROMPT = [1, 2, 3, 1, 2]


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    model = model_factories.create_scripted_model(TABLE)
    return model_factories.save_model(model, tmp_path_factory.mktemp("table"))


@pytest.fixture(scope="module")
def llm(target):
    return model_factories.load_llm(target, ["lookup", target])


def test_trace_agrees_with_untraced_result_for_each_drafter(scripted, drafter):
    llm = scripted(TABLE)
    shapes = [{}, {"tree": (9, 3, 2)}, {"draft_k": 3}, {"speculate": False}]
    for seed, (shape, temperature) in enumerate(itertools.product(shapes, (0, 0.8))):
        options = shape | {"temperature": temperature, "seed": seed, "max_tokens": 10 + seed}
        options["stop_token_ids"] = [5] * (seed % 3 == 1)
        untraced = llm.generate(PROMPT, **options)
        result = llm.generate(PROMPT, trace=True, **options)
        assert (result.tokens, untraced.trace) == (untraced.tokens, [])
        check_trace(result, PROMPT)
        assert all(node.probability is not None for step in result.trace for node in step.nodes[1:])


def test_every_call_returns_a_trace(llm):
    options = {"max_tokens": 9, "temperature": 1, "seed": 0, "trace": True}
    traced, untraced = llm.generate_batch([PROMPT] * 2, settings=[{}, {"trace": False}], **options)
    assert untraced.trace == []
    samples = llm.generate_samples(PROMPT, 2, **options)
    for result in (traced, *samples, asyncio.run(llm.generate_async(PROMPT, **options))):
        check_trace(result, PROMPT)


def test_stream_has_each_step_on_its_last_chunk(llm):
    pending_chunks = []
    for chunk in llm.stream(PROMPT, max_tokens=30, trace=True):
        pending_chunks.append(chunk)
        for step in chunk.trace:
            assert step.tokens == [pending.tokens[0] for pending in pending_chunks]
            sources = [step.nodes[index].source for index in step.accepted_path]
            assert [*sources, "target"] == [pending.source for pending in pending_chunks]
            pending_chunks = []
    assert not pending_chunks


@pytest.mark.parametrize("options", [{"tree": (9, 3, 2)}, {"acceptance": "ratio"}])
def test_probabilities_of_a_sole_draft_model_are_its_softmax(target, options):
    llm = model_factories.load_llm(target, target, backend="torch")
    result = llm.generate(PROMPT, max_tokens=20, temperature=1, seed=0, trace=True, **options)
    assert result.stats.drafted > 10
    for step in result.trace:
        for node in step.nodes[1:]:
            expected = softmax(TABLE[step.nodes[node.parent].token])[node.token]
            assert node.probability == pytest.approx(expected, rel=0.01)


def test_times_belong_to_their_stage_and_prefill_passes_are_summed(target, monkeypatch):
    llm = model_factories.load_llm(target, "lookup")
    clock = SimpleNamespace(seconds=0)
    monkeypatch.setattr("forerun.clock.clock.read_seconds", lambda: clock.seconds)
    monkeypatch.setattr("forerun.clock.clock._state", (0.0, None))

    def add_delay(function, seconds):
        def call_with_delay(*arguments):
            clock.seconds += seconds
            return function(*arguments)

        return call_with_delay

    speculator = llm.engine.speculator
    speculator.propose_drafts = add_delay(speculator.propose_drafts, 1)
    llm.engine.runner.launch_batch = add_delay(llm.engine.runner.launch_batch, 10)
    processor = add_delay(lambda _, scores: scores, 100)
    prompt = [1] * (llm.engine.model.limits.prefill_rows + 1)
    result = llm.generate(prompt, max_tokens=8, logits_processors=[processor], trace=True)
    times = [
        (step.draft_seconds, step.target_seconds, step.sample_seconds) for step in result.trace
    ]
    assert times == [(0, 20, 100), *((1, 10, 100 * len(step.tokens)) for step in result.trace[1:])]
