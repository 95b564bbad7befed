import random

import model_factories
import pytest
import torch
from kv_cache.test_snapshots import CONFIGS as SNAPSHOT_CONFIGS

from forerun import stepwise as sw

PROMPTS = [[9], [3, 0, 4, 1, 5, 9, 2, 6], list(range(50))]
GREEDY = {"token_selector": sw.Argmax()}


@pytest.fixture(scope="module")
def llm(tiny):
    return model_factories.load_llm(tiny, ["lookup", tiny])


class UncachedAdapter:
    """A minimal user-defined `ModelAdapter`, without a KV cache."""

    def __init__(self, llm):
        self.llm = llm

    def initialize(self, prompt_tokens):
        pass

    def supports_alignment(self, alignment):
        return isinstance(alignment, sw.AlignLeft)

    def __call__(self, inputs):
        return torch.stack([self.llm.logits(row) for row in inputs])


@pytest.mark.parametrize("alignment", [sw.AlignLeft(), sw.AlignRight(pad_id=0)])
def test_batched_rows_match_unbatched_generation(llm, alignment):
    adapter = sw.ForerunAdapter(llm)
    output_ids = sw.run_generation(
        adapter, PROMPTS, [sw.MaxLength(120)], alignment=alignment, **GREEDY
    )
    for row, prompt in zip(output_ids.tolist(), PROMPTS, strict=True):
        row = row[50 - len(prompt) :] if isinstance(alignment, sw.AlignRight) else row
        assert row == prompt + llm.generate(prompt, max_tokens=len(row) - len(prompt)).tokens
    assert adapter.passes < 45


@pytest.mark.parametrize("seed", range(6))
def test_logits_are_exact_for_any_selected_token(llm, seed):
    """Usually selects the top token, so rows decode ahead; other tokens force a rollback."""
    rng = random.Random(seed)

    def select_random_rank(input_ids, probabilities):
        ranked_ids = probabilities.argsort(-1, descending=True)
        return torch.stack([row[rng.choices([0, 1, 200], [30, 1, 1])[0]] for row in ranked_ids])

    prompts = PROMPTS[:1] if seed == 0 else [*PROMPTS, PROMPTS[1], PROMPTS[1]]
    generator = sw.Generator(llm, prompts, [sw.MaxLength(130)], token_selector=select_random_rank)
    logits = torch.stack([token.logits for token in generator if token.logits is not None], 1)
    assert torch.equal(logits, UncachedAdapter(llm)(generator.inputs[:, :-1]))


def test_prompt_columns_come_first_and_have_no_logits(llm):
    tokens = list(sw.Generator(llm, [[1, 2], [3, 4, 5]], [sw.MaxLength(4)], **GREEDY))
    assert [token.logits is None for token in tokens] == [True, True, False, False]
    assert [token.id.tolist() for token in tokens[:2]] == [[1, 3], [2, 4]]
    assert tokens[2].id[1] == 5
    assert tokens[2].logits.shape == (2, 260)


def test_criteria_and_processors_can_be_replaced_between_steps(llm):
    generator = sw.Generator(llm, [[1]], [sw.MaxLength(2)], [sw.Allow([7])])
    assert [int(token.id) for token in generator] == [1, 7]
    generator.stopping_criteria = [sw.MaxLength(4)]
    generator.logits_processors = [sw.Allow([8, 9])]
    generator.probability_processors = [
        lambda _, probabilities: probabilities * (torch.arange(260) != 8)
    ]
    assert [int(token.id) for token in generator] == [9, 9]


def test_custom_adapter_needs_only_protocol_methods(llm):
    actual = sw.run_generation(UncachedAdapter(llm), PROMPTS[:2], [sw.MaxLength(20)], **GREEDY)
    expected = sw.run_generation(llm, PROMPTS[:2], [sw.MaxLength(20)], **GREEDY)
    assert torch.equal(actual, expected)
    with pytest.raises(ValueError, match="AlignRight"):
        sw.Generator(UncachedAdapter(llm), PROMPTS, alignment=sw.AlignRight(0))


def test_streamer_receives_prompt_then_each_token_once(llm):
    class RecordingStreamer(list):
        put = list.append

        def end(self):
            self.append(torch.tensor(-1))

    streamer = RecordingStreamer()
    output_ids = sw.run_generation(llm, [[1, 2, 3]], [sw.MaxLength(20)], streamer=streamer)
    expected = [[[1, 2, 3]], *output_ids[0, 3:, None].tolist(), -1]
    assert [value.tolist() for value in streamer] == expected


def test_in_batch_and_branch_guidance_match_reference_formula(llm):
    prompt = [5, 6, 7]
    negative_prompt = [9, 7]
    expected = []
    for _ in range(25):
        conditional = llm.logits(prompt + expected)[-1]
        unconditional = llm.logits(negative_prompt + expected)[-1]
        expected.append(int((unconditional + 1.2 * (conditional - unconditional)).argmax()))
    adapter = sw.ForerunAdapter(llm)
    criteria = [sw.MaxLength(28)]
    options = {"token_selector": sw.Replicated(sw.Argmax(), 2), "alignment": sw.AlignRight(0)}
    in_batch_ids = sw.run_generation(
        adapter, [prompt, negative_prompt], criteria, [sw.Guidance(1.2)], **options
    )
    branch_ids = sw.run_generation(
        llm, [prompt], criteria, [sw.BranchGuidance(1.2, [[9]], llm)], **GREEDY
    )
    assert in_batch_ids[:, 3:].tolist() == [expected, expected]
    assert branch_ids[0, 3:].tolist() == expected
    assert adapter.passes < 18


@pytest.mark.parametrize(
    ("prompts", "processors", "message"),
    [
        ([], [], "at least one row"),
        ([[1], []], [], "one token per row"),
        ([1, 2], [], "list of lists"),
        ([[1, -1]], [], "negative"),
        ([[260]], [], "outside the vocabulary"),
        ([[1]], [sw.Allow([260])], "outside the vocabulary"),
        ([[1]], [sw.Allow([])], "is masked"),
        ([[1] * 500], [], "context of 512"),
    ],
)
def test_invalid_input_is_rejected(llm, prompts, processors, message):
    with pytest.raises((ValueError, TypeError), match=message):
        sw.run_generation(llm, prompts, logits_processors=processors)


@pytest.mark.parametrize(
    "selector",
    [
        lambda _, probabilities: probabilities.argmax(-1, keepdim=True),
        lambda _, probabilities: probabilities.amax(-1),
        lambda _, probabilities: [1, 2],
        sw.Replicated(lambda _, probabilities: probabilities.argmax(), 2),
    ],
)
def test_invalid_selector_result_is_rejected(llm, selector):
    with pytest.raises((TypeError, ValueError), match="token_selector must return an integer"):
        sw.run_generation(llm, [[1], [2]], [sw.MaxLength(3)], token_selector=selector)


def test_dropped_generator_leaves_only_a_reusable_prefix(llm):
    llm.forget()
    generator = sw.Generator(llm, PROMPTS[2:], [sw.MaxLength(60)], **GREEDY)
    list(generator)
    assert llm.engine.scheduler.caches.active_bytes > 0
    del generator
    assert llm.generate(PROMPTS[2], max_tokens=1).stats.cached_tokens == 49
    assert llm.engine.scheduler.caches.active_bytes == 0


def test_logits_are_exact_under_preemption_and_beside_a_stream(llm, monkeypatch):
    expected = sw.run_generation(llm, PROMPTS, [sw.MaxLength(70)], **GREEDY)
    monkeypatch.setattr(llm.engine.scheduler, "budget", 1)
    generator = sw.Generator(llm, PROMPTS, [sw.MaxLength(70)], **GREEDY)
    stream = llm.stream(PROMPTS[0], max_tokens=69)
    tokens = [chunk.tokens[0] for _, chunk in zip(generator, stream, strict=False)]
    assert torch.equal(generator.inputs, expected)
    assert tokens == expected[0, 1:].tolist()


@pytest.mark.parametrize("family", ["gemma3_text", "qwen3_5_text"])
def test_windowed_and_recurrent_rows_keep_their_trees_during_other_passes(tmp_path, family):
    model = model_factories.create_random_model(family, **SNAPSHOT_CONFIGS[family])
    directory = model_factories.save_model(model, tmp_path)
    llm = model_factories.load_llm(directory, "lookup", backend="native")
    adapter = sw.ForerunAdapter(llm)
    generator = sw.Generator(adapter, PROMPTS, [sw.MaxLength(80)], [sw.Allow([1, 2])], **GREEDY)
    logits = torch.stack([token.logits for token in generator if token.logits is not None], 1)
    expected = UncachedAdapter(llm)(generator.inputs[:, :-1])
    assert torch.equal(logits[..., 1:3], expected[..., 1:3])
    assert adapter.passes < 78
    scored = llm.compute_logprobs(PROMPTS[0], generator.inputs[0, 1:])
    expected_logprobs = expected[0].log_softmax(-1).gather(1, generator.inputs[0, 1:, None])[:, 0]
    assert [entry.logprob for entry in scored] == pytest.approx(expected_logprobs, abs=1e-5)
