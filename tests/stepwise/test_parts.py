import pytest
import torch
from transformers import TopPLogitsWarper

from forerun import stepwise as sw

INPUT_IDS = torch.tensor([[7, 0, 0, 0, 0, 0, 0], [0, 0, 7, 0, 0, 0, 0]])


@pytest.mark.parametrize(("rule_class", "masked_ids"), [(sw.Disallow, [1, 3]), (sw.Allow, [0, 2])])
@pytest.mark.parametrize(
    ("when", "active_columns"),
    [
        (None, [range(1, 8)] * 2),
        (sw.Columns(2, 5), [[2, 3, 4]] * 2),
        (sw.Columns(3, 3), [[], []]),
        (sw.Columns(6), [[6, 7]] * 2),
        (sw.Columns.at(3), [[3], [3]]),
        (sw.Columns.at([2, 4]), [[2], [4]]),
        (sw.Columns([1, 3], [3, 4]), [[1, 2], [3]]),
        (sw.Columns([5, 7]), [[5, 6, 7], [7]]),
        (sw.Trigger.at(7, 1), [[1], [3]]),
        (sw.Trigger.at(7, 3), [[3], [5]]),
        (sw.Trigger.within(7, 3), [[1, 2, 3], [3, 4, 5]]),
    ],
)
def test_rule_masks_tokens_only_in_active_columns(rule_class, masked_ids, when, active_columns):
    for column in range(1, 8):
        logits = torch.randn(2, 4)
        expected = logits.clone()
        for row in (0, 1):
            if column in active_columns[row]:
                expected[row, masked_ids] = -torch.inf
        assert torch.equal(rule_class([1, 3], when)(INPUT_IDS[:, :column], logits), expected)


@pytest.mark.parametrize(
    ("criterion", "expected_length"),
    [
        (sw.MaxLength(4), 4),
        (sw.StopOnEOS(7), 3),
        (sw.StopOnEOS([7, 0]), 1),
        (sw.StopOnEOS(7, [0, 2]), 3),
        (sw.StopOnEOS(7, [0, 3]), None),
        (sw.StopOnEOS(0, 2), 4),
    ],
)
def test_stopping_criterion_triggers_at_expected_length(criterion, expected_length):
    stop_lengths = (length for length in range(1, 8) if criterion(INPUT_IDS[:, :length], None))
    assert next(stop_lengths, None) == expected_length


@pytest.mark.parametrize(
    ("top_p", "min_tokens_to_keep"), [(0, 1), (0, 3), (0.5, 1), (0.9, 2), (1, 1)]
)
def test_top_p_matches_transformers(top_p, min_tokens_to_keep):
    logits = torch.randn(5, 40, generator=torch.Generator().manual_seed(0))
    expected = TopPLogitsWarper(top_p, min_tokens_to_keep=min_tokens_to_keep)(None, logits).softmax(
        -1
    )
    torch.testing.assert_close(
        sw.TopP(top_p, min_tokens_to_keep)(None, logits.softmax(-1)), expected
    )


def test_top_p_keeps_minimal_subset_of_tied_tokens():
    probabilities = torch.tensor([[0.25, 0.125, 0.25, 0.125, 0.25]])
    assert sorted(sw.TopP(0.5)(None, probabilities)[0].tolist()) == [0, 0, 0, 0.5, 0.5]


def test_top_p_excludes_tail_with_mass_exactly_one_minus_top_p():
    assert sw.TopP(0.75)(None, torch.tensor([[0.25, 0.75]])).tolist() == [[0, 1]]


def test_guidance_with_two_scales_matches_reference_formula():
    logits = torch.randn(6, 5)
    full, image_only, unconditional = logits.chunk(3)
    expected = unconditional + 1.2 * (image_only - unconditional) + 3.0 * (full - image_only)
    torch.testing.assert_close(sw.Guidance(3.0, 1.2)(None, logits), expected.repeat(3, 1))


def test_guidance_keeps_masked_tokens_masked():
    guided = sw.Guidance(2)(None, torch.tensor([[1, -torch.inf], [0, -torch.inf]]))
    assert guided.tolist() == [[2, -torch.inf]] * 2


def test_argmax_replicated_and_multinomial_select_expected_tokens():
    probabilities = torch.tensor([[0.1, 0.9], [0.8, 0.2], [1, 0], [0, 1]])
    assert sw.Argmax()(None, probabilities).tolist() == [1, 0, 0, 1]
    assert sw.Replicated(sw.Argmax(), 2)(torch.zeros(4, 1), probabilities).tolist() == [1, 0, 1, 0]
    selector = sw.Multinomial(torch.Generator().manual_seed(0))
    samples = selector(None, probabilities[:1].repeat(5000, 1))
    assert float(samples.float().mean()) == pytest.approx(0.9, abs=0.015)


@pytest.mark.parametrize(
    "invalid_call",
    [
        lambda: sw.TopP(1.1),
        lambda: sw.TopP(0.5, 0),
        lambda: sw.TopP(0.5, 1.5),
        lambda: sw.Trigger.at(1, 0),
        lambda: sw.Columns([1, 2, 3])(INPUT_IDS),
        lambda: sw.Guidance(2, 2)(None, torch.zeros(4, 3)),
    ],
)
def test_invalid_arguments_raise_value_error(invalid_call):
    with pytest.raises(ValueError, match=r"must be|given for|equal parts"):
        invalid_call()
