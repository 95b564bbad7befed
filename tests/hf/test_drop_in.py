"""Compares `forerun.hf` with `model.generate` in float32."""

import copy
import gc
import inspect
import weakref
from functools import partial

import model_factories
import numpy as np
import pytest
import torch
from scipy.stats import chisquare
from transformers import (
    AutoModelForCausalLM,
    DynamicCache,
    GenerationConfig,
    LogitsProcessorList,
    StoppingCriteriaList,
)

import forerun.hf
from forerun.hf import wrapping
from forerun.models.adapter import TransformersAdapter
from forerun.speculation.planner import Planner

INPUT_IDS = torch.tensor([[5, 6, 7, 8, 5, 6]])
BATCH_IDS = torch.tensor(
    [[0, 0, 0, 0, 0, 0, 0, 9], [3, 0, 4, 1, 5, 9, 2, 6], [0, 0, 0, 7, 7, 7, 2, 7]]
)
PADDING_OPTIONS = {
    "attention_mask": torch.tensor([[0] * 7 + [1], [1] * 8, [0] * 3 + [1] * 5]),
    "pad_token_id": 0,
}


@pytest.fixture(autouse=True)
def force_large_trees(monkeypatch):
    def create_cost_model(weight_bytes):
        if weight_bytes:
            return model_factories.FixedCostModel(lambda row_count: 1e-3)
        return model_factories.FixedCostModel(lambda row_count: 1 + row_count / 2000)

    monkeypatch.setattr("forerun.engine.engine.Planner", lambda *_: Planner(0, create_cost_model))


@pytest.fixture
def model():
    return model_factories.create_random_model()


def create_perturbed_copy(model):
    draft = copy.deepcopy(model)
    for parameter in draft.parameters():
        parameter += torch.randn_like(parameter) * 0.01
    return draft


def generate_actual_and_expected(model, input_ids=INPUT_IDS, draft=None, **options):
    if "max_length" not in options and "generation_config" not in options:
        options = {"max_new_tokens": 30, **options}
    torch.manual_seed(1)
    expected = model.generate(input_ids, **options)
    torch.manual_seed(1)
    actual = forerun.hf.generate(model, input_ids, draft_model=draft, **options)
    return actual, expected


def assert_matches_generate(*arguments, **options):
    actual, expected = generate_actual_and_expected(*arguments, **options)
    assert actual.tolist() == expected.tolist()
    return actual


def get_engine(model):
    return wrapping._engines[model][1].engine


GENERATION_OPTIONS = [
    {},
    {"max_length": 9},
    {"max_new_tokens": 1},
    {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2},
    {"eos_token_id": list(range(0, 260, 9)), "min_new_tokens": 5},
    {
        "bad_words_ids": [[token] for token in range(100)],
        "forced_eos_token_id": 3,
        "use_cache": False,
    },
    {"prefix_allowed_tokens_fn": lambda row, input_ids: [row + 1, len(input_ids), 40]},
    {"do_sample": True, "temperature": 0.7, "top_p": 0.9},
    {"do_sample": True, "top_k": 3, "num_return_sequences": 2},
    {"guidance_scale": 1.7},
]


@pytest.mark.parametrize("is_batched", [False, True])
@pytest.mark.parametrize("options", GENERATION_OPTIONS)
def test_output_matches_transformers(model, options, is_batched):
    assert_matches_generate(
        model,
        BATCH_IDS if is_batched else INPUT_IDS,
        create_perturbed_copy(model),
        **options,
        **(PADDING_OPTIONS if is_batched else {}),
    )
    assert not isinstance(get_engine(model).model, TransformersAdapter)


@pytest.mark.parametrize("is_batched", [False, True])
def test_generation_config_is_applied(model, is_batched):
    config = GenerationConfig(max_new_tokens=20, suppress_tokens=list(range(99)), pad_token_id=0)
    inputs = {"attention_mask": PADDING_OPTIONS["attention_mask"]} if is_batched else {}
    assert_matches_generate(
        model,
        BATCH_IDS if is_batched else INPUT_IDS,
        create_perturbed_copy(model),
        generation_config=config,
        **inputs,
    )
    assert not isinstance(get_engine(model).model, TransformersAdapter)


@pytest.mark.parametrize("family", ["gpt2", "qwen3", "phi", "mamba"])
def test_other_model_families_match_unbatched_generate(family):
    model = model_factories.create_random_model(family, tie_word_embeddings=False)
    actual = forerun.hf.generate(
        model,
        BATCH_IDS,
        draft_model=create_perturbed_copy(model),
        max_new_tokens=20,
        **PADDING_OPTIONS,
    )
    for row, input_ids, mask in zip(
        actual, BATCH_IDS, PADDING_OPTIONS["attention_mask"], strict=True
    ):
        unpadded_ids = input_ids[mask.bool()][None]
        expected = model.generate(
            unpadded_ids, attention_mask=torch.ones_like(unpadded_ids), max_new_tokens=20
        )
        assert row[-20:].tolist() == expected[0, -20:].tolist()


@pytest.mark.parametrize("name", [model_factories.SMALL_MODEL_ID, "openai-community/gpt2"])
def test_published_model_uses_native_decoder(name):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model(INPUT_IDS, output_hidden_states=True)  # Leaves transformers' hooks registered.
    assert_matches_generate(model, max_length=16)
    assert not isinstance(get_engine(model).model, TransformersAdapter)


def record_batch_sizes(model, draft, action):
    """Call `action` and return the batch size of each target model forward pass."""
    wrapping.wrap_model(model, draft)
    batch_sizes = []
    compute_logits = get_engine(model).model.compute_logits

    def run_recorded_pass(sequence_inputs):
        batch_sizes.append(len(sequence_inputs))
        return compute_logits(sequence_inputs)

    get_engine(model).model.compute_logits = run_recorded_pass
    action()
    return batch_sizes


def test_negative_prompt_shares_each_forward_pass(model):
    options = {
        "negative_prompt_ids": torch.tensor([[0, 9, 9]]),
        "negative_prompt_attention_mask": torch.tensor([[0, 1, 1]]),
        "guidance_scale": 1.1,
    }
    draft = create_perturbed_copy(model)
    batch_sizes = record_batch_sizes(
        model, draft, lambda: assert_matches_generate(model, INPUT_IDS, draft, **options)
    )
    assert set(batch_sizes) == {2}
    assert len(batch_sizes) < 20


def test_rows_accept_draft_tokens_independently():
    """For 20 tokens the draft is correct for row 0 and wrong for row 1, then the reverse."""
    table = model_factories.create_successor_table(200, {token: token + 1 for token in range(199)})
    mispredicted_ids = [*range(20, 40), *range(100, 120)]
    draft_table = table.copy()
    draft_table[mispredicted_ids] = np.roll(table, 60, axis=1)[mispredicted_ids]
    model = model_factories.create_scripted_model(table)
    draft = model_factories.create_scripted_model(draft_table)
    input_ids = torch.tensor([[0], [100]])
    batch_sizes = record_batch_sizes(
        model, draft, lambda: assert_matches_generate(model, input_ids, draft, max_new_tokens=40)
    )
    assert len(batch_sizes) < 34


class CallRecorder:
    """Acts as a logits processor, a stopping criterion or a streamer, and records every call."""

    def __init__(self):
        self.calls = []

    def process_logits(self, input_ids, scores):
        self.calls.append(input_ids.tolist())
        return scores.roll(1, -1) if len(self.calls) % 7 == 0 else scores

    def should_stop(self, input_ids, scores):
        self.calls.append(input_ids.shape)
        return torch.arange(len(input_ids)) * 5 + 40 < len(self.calls)

    def put(self, value):
        self.calls.append(value.tolist())

    def end(self):
        self.calls.append("end")


@pytest.mark.parametrize("entry_point", ["generate", "custom_generate"])
@pytest.mark.parametrize("input_ids", [INPUT_IDS, BATCH_IDS])
def test_processors_criteria_and_streamer_receive_identical_calls(model, input_ids, entry_point):
    def record_generation(generate, **options):
        recorder = CallRecorder()
        streamer = CallRecorder()
        options |= {
            "logits_processor": LogitsProcessorList([recorder.process_logits]),
            "stopping_criteria": StoppingCriteriaList([recorder.should_stop]),
            "streamer": streamer,
            "max_new_tokens": 60,
        }
        return generate(input_ids, **options).tolist(), recorder.calls, streamer.calls

    if entry_point == "generate":
        actual = record_generation(
            partial(forerun.hf.generate, model), draft_model=create_perturbed_copy(model)
        )
    else:
        actual = record_generation(
            model.generate,
            custom_generate=forerun.hf.decode,
            draft_model=create_perturbed_copy(model),
        )
    assert actual == record_generation(model.generate)
    _, _, streamer_calls = actual
    assert streamer_calls[0] == input_ids.tolist()
    assert streamer_calls[-1] == "end"


def test_scores_and_logits_match_transformers(model):
    options = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}
    options |= {
        "eos_token_id": list(range(0, 260, 9)),
        "repetition_penalty": 1.2,
        **PADDING_OPTIONS,
    }
    actual, expected = generate_actual_and_expected(
        model, BATCH_IDS, create_perturbed_copy(model), **options
    )
    assert type(actual) is type(expected)
    for name in ("sequences", "scores", "logits"):
        torch.testing.assert_close(actual[name], expected[name], atol=1e-3, rtol=0)


def test_stop_strings_apply_from_keyword_and_generation_config():
    table = model_factories.create_successor_table(258, {token: token + 1 for token in range(257)})
    model = model_factories.create_scripted_model(table)
    tokenizer = model_factories.create_byte_tokenizer()
    actual = assert_matches_generate(
        model, torch.tensor([[65]]), stop_strings=["EF"], tokenizer=tokenizer
    )
    assert tokenizer.decode(actual[0]) == "ABCDEF"
    config = GenerationConfig(max_new_tokens=30, stop_strings=["CD"])
    actual = assert_matches_generate(
        model, torch.tensor([[65]]), generation_config=config, tokenizer=tokenizer
    )
    assert tokenizer.decode(actual[0]) == "ABCD"
    assert config.stop_strings == ["CD"]


def test_rejection_sampling_is_seeded_and_matches_target_distribution():
    model = model_factories.create_scripted_model(np.log([[0.6, 0.3, 0.1]] * 3))
    draft = model_factories.create_scripted_model(np.log([[0.2, 0.3, 0.5]] * 3))

    def sample_tokens(batch_size):
        torch.manual_seed(0)
        options = {
            "do_sample": True,
            "temperature": 0.5,
            "acceptance": "ratio",
            "draft_k": "adaptive",
        }
        input_ids = torch.zeros(batch_size, 1, dtype=torch.long)
        output_ids = forerun.hf.generate(
            model, input_ids, draft_model=draft, max_new_tokens=400, **options
        )
        return output_ids[:, 1:]

    assert sample_tokens(1).tolist() == sample_tokens(1).tolist()
    tokens = sample_tokens(16)
    probabilities = np.array([36, 9, 1]) / 46  # The target distribution at temperature 0.5.
    pair_probabilities = np.outer(probabilities, probabilities).ravel()
    # Token pairs must be independent both within a row and across rows.
    for first, second in (tokens[:, 0::2], tokens[:, 1::2]), (tokens[0::2], tokens[1::2]):
        counts = np.bincount((3 * first + second).ravel(), minlength=9)
        assert chisquare(counts, pair_probabilities * first.numel()).pvalue > 1e-3


MODEL_MUTATIONS = {
    "in place": lambda model: model.lm_head.weight.neg_(),
    "through data": lambda model: model.model.layers[1].mlp.down_proj.weight.data[3].mul_(300),
    "hook": lambda model: model.model.layers[0].mlp.register_forward_hook(
        lambda _, inputs, output: -output
    ),
    "pre-hook": lambda model: model.lm_head.register_forward_pre_hook(lambda _, inputs: -inputs[0]),
    "patched forward": lambda model: setattr(model.model.norm, "forward", torch.neg),
    "swapped module": lambda model: setattr(model.model.layers[0].mlp, "act_fn", torch.nn.Tanh()),
    "attribute": lambda model: setattr(model.model.layers[0].self_attn, "scaling", 3.0),
    "rope buffer": lambda model: model.model.rotary_emb.inv_freq.mul_(3),
}


@pytest.mark.parametrize("mutation", MODEL_MUTATIONS)
def test_model_mutation_invalidates_cached_engine(model, mutation):
    original_ids = assert_matches_generate(model)
    MODEL_MUTATIONS[mutation](model)
    assert assert_matches_generate(model).tolist() != original_ids.tolist()


def test_hooked_model_reuses_no_prefix_after_its_weights_change(model):
    model.model.norm.register_forward_hook(lambda *_: None)
    options = {"max_new_tokens": 8, "do_sample": False}
    forerun.hf.generate(model, INPUT_IDS, **options)
    model.model.layers[0].self_attn.v_proj.weight.data.neg_()
    actual = forerun.hf.generate(model, INPUT_IDS, **options)
    assert torch.equal(actual, model.generate(INPUT_IDS, **options))


def test_peft_lora_is_applied_and_prompt_tuning_is_rejected(model):
    import peft

    original_ids = assert_matches_generate(model)
    lora_model = peft.get_peft_model(
        model, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    ).eval()
    assert assert_matches_generate(lora_model).tolist() != original_ids.tolist()
    with lora_model.disable_adapter():
        assert assert_matches_generate(lora_model).tolist() == original_ids.tolist()
    prompt_tuning_config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(ValueError, match="PEFT prompt learning"):
        forerun.hf.generate(
            peft.get_peft_model(model_factories.create_random_model(), prompt_tuning_config),
            INPUT_IDS,
            max_new_tokens=2,
        )


@pytest.mark.parametrize("family", ["llama", "phi"])
def test_engine_is_cached_and_freed_with_its_model(family):
    model = model_factories.create_random_model(family)
    assert_matches_generate(model)
    engine_reference = weakref.ref(get_engine(model))
    assert_matches_generate(model)
    assert get_engine(model) is engine_reference()
    del model
    gc.collect()
    gc.collect()
    assert engine_reference() is None


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"num_beams": 2}, "num_beams"),
        ({"output_hidden_states": True, "return_dict_in_generate": True}, "output_hidden_states"),
        ({"past_key_values": DynamicCache()}, "past_key_values"),
        ({"cache": DynamicCache()}, "cache"),
        ({"inputs_embeds": torch.zeros(1, 6, 96)}, "inputs_embeds"),
        ({"position_ids": torch.arange(1, 7)[None]}, "position_ids"),
        ({"draft_k": 0}, "draft_k"),
    ],
)
def test_unsupported_option_is_rejected_by_name(model, options, name):
    with pytest.raises(ValueError, match=name):
        forerun.hf.generate(model, INPUT_IDS, max_new_tokens=3, **options)


def test_custom_generate_rejects_user_cache(model):
    has_new_name = "cache" in inspect.signature(model.forward).parameters
    name = "cache" if has_new_name else "past_key_values"
    options = {"custom_generate": forerun.hf.decode, "max_new_tokens": 3, name: DynamicCache()}
    with pytest.raises(ValueError, match=f"doesn't support {name}"):
        model.generate(INPUT_IDS, **options)


@pytest.mark.parametrize(("max_length", "is_native"), [(32, True), (70, False)])
def test_dynamic_rope_matches_generate(max_length, is_native):
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}
    model = model_factories.create_random_model(max_position_embeddings=32, rope_parameters=rope)
    expected = copy.deepcopy(model).generate(INPUT_IDS, max_length=max_length)
    assert (
        forerun.hf.generate(model, INPUT_IDS, max_length=max_length).tolist() == expected.tolist()
    )
    assert isinstance(get_engine(model).model, TransformersAdapter) != is_native
