"""Every key of generation_config.json, and every setting, is used or rejected by name."""

import copy
import dataclasses
import itertools
import json
import random
import threading

import model_factories
import numpy as np
import pytest
import torch
import transformers
from model_factories import BOS, EOS, create_successor_table

import forerun
from forerun.chat.tokenizer import Tokenizer
from forerun.llm import LLM
from forerun.sampling import sampler as sampler_module
from forerun.sampling.distribution import Distribution
from forerun.sampling.settings import Options, Settings

VOCABULARY_SIZE = 24
SYNTH_ID = {"ngram_len": 2, "keys": [654, 400, 836, 123], "sampling_table_size": 256}
BASE_CONFIG = {"do_sample": True, "top_k": 0, "eos_token_id": 9, "max_length": 16}
APPLIED_VALUES = {
    "max_length": 5,
    "max_new_tokens": 3,
    "min_length": 8,
    "min_new_tokens": 5,
    "do_sample": False,
    "temperature": 0.7,
    "top_k": 9,
    "top_p": 0.8,
    "min_p": 0.1,
    "top_h": 0.8,
    "typical_p": 0.6,
    "epsilon_cutoff": 0.03,
    "eta_cutoff": 0.2,
    "repetition_penalty": 1.5,
    "encoder_repetition_penalty": 1.7,
    "no_repeat_ngram_size": 1,
    "encoder_no_repeat_ngram_size": 1,
    "bad_words_ids": [[3], [1, 4]],
    "forced_bos_token_id": 0,
    "forced_eos_token_id": 9,
    "exponential_decay_length_penalty": [1, 1.1],
    "suppress_tokens": [5, 6, 1000],
    "begin_suppress_tokens": [7, 8],
    "sequence_bias": [[[2], 1.5], [[1, 3], -2.0]],
    "watermarking_config": {"bias": 1.5},
    "eos_token_id": [9, 10, 11, 12, 13],
}
REJECTED_VALUES = {
    "token_healing": True,
    "penalty_alpha": 0.6,
    "dola_layers": "high",
    "constraints": [[1]],
    "force_words_ids": [[1]],
}
SEPARATELY_TESTED_KEYS = {"max_time", "stop_strings", "remove_invalid_values", "num_beams"}
SEPARATELY_TESTED_KEYS |= {"guidance_scale"}  # no effect on a model that sees one token
KEYS_WITHOUT_EFFECT = {
    "beam search": "early_stopping length_penalty diversity_penalty num_beam_groups low_memory",
    "return value": "num_return_sequences output_attentions output_hidden_states output_scores "
    "output_logits return_dict_in_generate renormalize_logits",
    "inputs": "pad_token_id bos_token_id decoder_start_token_id",
    "speed": "use_cache cache_implementation cache_config max_cache_len compile_config "
    "disable_compile continuous_batching_config prefill_chunk_size",
    "speculation": "use_mtp is_assistant num_assistant_tokens num_assistant_tokens_schedule "
    "assistant_confidence_threshold prompt_lookup_num_tokens max_matching_ngram_size "
    "assistant_early_exit assistant_lookbehind target_lookbehind assistant_ensemble_weight "
    "speculation_type",
    "metadata": "transformers_version",
}


@pytest.fixture(scope="module")
def model():
    return model_factories.create_scripted_model(
        np.random.default_rng(0).normal(size=(VOCABULARY_SIZE,) * 2)
    )


@pytest.fixture(scope="module")
def create_llm(model, tmp_path_factory):
    engine = model_factories.load_llm(
        model_factories.save_model(model, tmp_path_factory.mktemp("model")), "lookup"
    ).engine
    return lambda **config: LLM(engine, Tokenizer("test"), config)


@pytest.fixture(scope="module")
def create_text_llm(tiny):
    engine = model_factories.load_llm(tiny, "lookup").engine
    tokenizer = Tokenizer("test", model_factories.create_byte_tokenizer())
    return lambda **config: LLM(engine, tokenizer, config)


@pytest.fixture
def compare_with_transformers(model, create_llm, monkeypatch):
    """Checks each step's distribution and the last step, and returns what was compared."""
    distributions = []

    class RecordingDistribution(Distribution):
        def sample(self, seed, position):
            distributions.append(self.compute_probabilities())
            return super().sample(seed, position)

    def compare(config, prompt):
        distributions.clear()
        tokens = create_llm(**config).generate(prompt, seed=0).tokens
        remaining = iter(tokens)
        # transformers samples our tokens, so both see the same prefixes.
        monkeypatch.setattr(
            torch, "multinomial", lambda *_, **__: torch.tensor([[next(remaining)]])
        )
        reference_config = copy.deepcopy(config)
        if watermark := config.get("watermarking_config"):
            if "ngram_len" in watermark:
                watermark = transformers.SynthIDTextWatermarkingConfig(**watermark)
            reference_config["watermarking_config"] = watermark
        expected = model.generate(
            torch.tensor([prompt]),
            attention_mask=torch.ones(1, len(prompt), dtype=torch.long),
            pad_token_id=9,
            output_scores=True,
            return_dict_in_generate=True,
            **reference_config,
        )
        assert tokens == expected.sequences[0, len(prompt) :].tolist(), config
        if config["do_sample"]:
            probabilities = torch.cat(expected.scores).softmax(1)
            np.testing.assert_allclose(distributions, probabilities, atol=1e-5, err_msg=str(config))
        return tokens, np.round(distributions, 3).tolist()

    monkeypatch.setattr(sampler_module, "Distribution", RecordingDistribution)
    return compare


def test_every_transformers_config_key_is_classified():
    known_keys = {key for key in vars(transformers.GenerationConfig()) if not key.startswith("_")}
    without_effect = " ".join(KEYS_WITHOUT_EFFECT.values()).split()
    classified = {*APPLIED_VALUES, *REJECTED_VALUES, *SEPARATELY_TESTED_KEYS, *without_effect}
    assert known_keys <= classified


@pytest.mark.parametrize(
    ("key", "value"), [*APPLIED_VALUES.items(), ("watermarking_config", SYNTH_ID)]
)
def test_each_config_key_matches_transformers(compare_with_transformers, key, value):
    prompts = [[1], [2, 1]]
    base_config = BASE_CONFIG | ({"max_length": 4} if key == "forced_eos_token_id" else {})
    results = [compare_with_transformers(base_config | {key: value}, ids) for ids in prompts]
    assert results != [compare_with_transformers(base_config, ids) for ids in prompts]


@pytest.mark.filterwarnings("ignore:Unfeasible length constraints")
def test_combined_keys_apply_in_transformers_order(compare_with_transformers, monkeypatch):
    apply_penalty = transformers.ExponentialDecayLengthPenalty.__call__

    def apply_penalty_without_nan(self, input_ids, scores):
        """transformers 5.17 turns a banned EOS into NaN, which leaves nothing to compare."""
        return apply_penalty(self, input_ids, scores).masked_fill(scores.isneginf(), -torch.inf)

    monkeypatch.setattr(
        transformers.ExponentialDecayLengthPenalty, "__call__", apply_penalty_without_nan
    )
    rng = random.Random(0)
    for _ in range(40):
        config = BASE_CONFIG | dict(rng.sample(list(APPLIED_VALUES.items()), 10))
        compare_with_transformers(config, rng.choices(range(9), k=rng.randrange(1, 4)))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *REJECTED_VALUES.items(),
        ("bad_words_ids", [[1000]]),
        ("forced_eos_token_id", 1000),
        ("typical_p", -1),
        ("suppress_tokens", ["a"]),
        ("eos_token_id", "</s>"),
        ("max_time", "long"),
        ("watermarking_config", {"color": "green"}),
    ],
)
def test_unsupported_or_invalid_key_is_rejected_by_name(create_llm, key, value):
    with pytest.raises((TypeError, ValueError), match=key):
        create_llm(**{key: value})


def test_stop_conditions_apply(create_llm, create_text_llm):
    result = create_llm(max_time=0).generate([1], max_tokens=99)
    assert (len(result.tokens), result.finish_reason) == (2, "length")
    assert create_text_llm(stop_strings=["c"]).generate("x", regex="abcd").text == "ab"
    with pytest.raises(ValueError, match="max_length=2"):
        create_llm(max_length=2).generate([1, 2])
    assert len(create_llm(max_length=2).generate([1, 2], max_tokens=5).tokens) == 5


def test_length_penalty_keeps_eos_masked_until_min_tokens(create_llm):
    llm = create_llm(eos_token_id=9, exponential_decay_length_penalty=[0, 9.0])
    assert llm.generate([1], min_tokens=4, max_tokens=9).tokens[4:] == [9]


def test_remove_invalid_values_applies(create_llm):
    sampler = create_llm(remove_invalid_values=True).request([1]).sampler
    logits = np.full(VOCABULARY_SIZE, np.nan, np.float32)
    logits[7] = 1
    assert sampler.sample_row(logits[None], 0, None) == (7, [])


def test_call_settings_combine_with_config_processors(create_llm):
    options = {"logit_bias": {3: 99, 4: 50}, "max_tokens": 2}
    assert create_llm(suppress_tokens=[3]).generate([1], **options).tokens == [4, 4]
    llm = create_llm(bad_words_ids=[[3]])
    identity = [lambda _, scores: scores]
    assert llm.generate([1], logits_processors=identity, **options).tokens == [4, 4]
    assert llm.generate([1], logits_processors=[], **options).tokens == [3, 3]


@pytest.mark.parametrize(
    "config",
    [
        {"no_repeat_ngram_size": 3},
        {"encoder_no_repeat_ngram_size": 2},
        {"bad_words_ids": [[ord("i")]]},
        {"suppress_tokens": [ord("t"), 1000]},
        {"begin_suppress_tokens": [ord("c")]},
        {"min_length": 99},
        {"forced_eos_token_id": EOS, "max_new_tokens": 4},
    ],
)
def test_grammar_overrides_a_processor_that_masks_all_allowed_tokens(create_text_llm, config):
    assert create_text_llm(**config).generate("Give city", regex="city").text == "city"


def test_config_processor_applies_if_the_grammar_has_an_alternative(create_text_llm):
    llm = create_text_llm(suppress_tokens=[ord("a")])
    assert llm.generate("x", regex="a[ab]", logit_bias={ord("a"): 99}).text == "ab"


@pytest.mark.parametrize(
    ("config", "runs_on_device"),
    [
        ({"do_sample": True, "top_p": 0.9, "repetition_penalty": 1.1, "max_length": 99}, True),
        ({"suppress_tokens": [3], "typical_p": 0.5, "no_repeat_ngram_size": 0}, True),
        ({"do_sample": True, "typical_p": 0.5}, False),
        ({"watermarking_config": {"bias": 1.0}}, False),
    ],
)
def test_device_samples_unless_a_processor_applies(create_llm, config, runs_on_device):
    sampling_input = (
        create_llm(**config).request([1]).sampler.create_device_input(np.zeros((1, 0)), None)
    )
    assert (sampling_input is not None) == runs_on_device


def test_every_setting_is_used_or_rejected_by_name(create_text_llm):
    output_values = {
        "max_tokens": 3,
        "temperature": 0.1,
        "top_k": 2,
        "top_p": 0.1,
        "min_p": 0.9,
        "repetition_penalty": 0.2,
        "presence_penalty": -9,
        "frequency_penalty": -9,
        "logit_bias": {1: 99},
        "seed": 1,
        "stop": list("abcdefghijklmnopqrstuvwxyz"),
        "logprobs": 1,
        "logits_processors": [lambda _, scores: -scores],
        "json_object": True,
        "json_schema": {"const": 1},
        "regex": "a",
        "grammar": 'start: "a"',
        "choices": ["a"],
        "stop_token_ids": list(range(200)),
    }
    # The prompt below is not a chat, so these are refused.
    chat_values = {
        "tools": [{"name": "f"}],
        "tool_choice": "none",
        "parallel_tool_calls": False,
        "enable_thinking": False,
        "reasoning_effort": "low",
        "chat_template_kwargs": {"a": 1},
        "continue_final_message": True,
        "schema_description": "a",
    }
    # Each is given with the settings under which it has an effect.
    dependent_values = {
        "ignore_eos": (True, {"logit_bias": {EOS: 99}}),
        "skip_special_tokens": (False, {"logit_bias": {BOS: 99}}),
        "include_stop_str_in_output": (True, {"logit_bias": {ord("a"): 99}, "stop": "a"}),
        "logprobs_mode": ("processed", {"logprobs": 0, "top_k": 2}),
        "guidance_scale": (5, {"negative_prompt": "z", "guidance_scale": 1}),
        "negative_prompt": ("z", {"guidance_scale": 5}),
    }
    draft_values = {"speculate": False, "acceptance": "ratio", "draft_k": 1, "tree": [[0], [0, 0]]}
    names = {*output_values, *draft_values, *chat_values, *dependent_values}
    names |= {"min_tokens", "early_exit", "trace"}
    assert names == set(Settings.model_fields)
    assert names == set(Options.__annotations__)
    llm = create_text_llm()

    def generate(**options):
        llm.forget()
        return llm.generate("aaaa", **{"seed": 0, "temperature": 1, "max_tokens": 30} | options)

    baseline = generate()
    for name, value in output_values.items():
        result = generate(**{name: value})
        assert (result.tokens, result.logprobs) != (baseline.tokens, baseline.logprobs), name
    for name, value in chat_values.items():
        with pytest.raises(ValueError, match=name):
            generate(**{name: value})
    for name, (value, options) in dependent_values.items():
        first, second = generate(**options), generate(**options | {name: value})
        assert (first.tokens, first.text, first.logprobs) != (
            second.tokens,
            second.text,
            second.logprobs,
        ), name
    repeating = {"logit_bias": {ord("a"): 99}}
    pass_count = generate(**repeating).stats.passes
    for name, value in draft_values.items():
        assert generate(**repeating, **{name: value}).stats.passes > pass_count, name
    assert len(generate(logit_bias={EOS: 99}, min_tokens=4).tokens) == 5
    assert generate(trace=True).trace and not baseline.trace
    with pytest.raises(ValueError, match="early_exit"):
        generate(early_exit=True)


@pytest.mark.parametrize("source", ["tokenizer", "tokenizer and config", "text_config", "config"])
def test_eos_is_read_from_every_checkpoint_source(source, tmp_path):
    eos = EOS if source.startswith("tokenizer") else ord("!")
    script = [*b"xHi", eos, *b"junk"]
    model = model_factories.create_scripted_model(
        create_successor_table(260, itertools.pairwise(script))
    )
    model_factories.save_model(model, tmp_path, model_factories.create_byte_tokenizer())
    additions = {
        "tokenizer and config": {"eos_token_id": 259},
        "text_config": {"text_config": {"eos_token_id": eos, "max_length": 20}},
        "config": {"eos_token_id": eos},
    }
    config = json.loads((tmp_path / "config.json").read_text()) | additions.get(source, {})
    (tmp_path / "config.json").write_text(json.dumps(config))
    result = model_factories.load_llm(tmp_path).generate("x", max_tokens=7)
    assert (result.text, result.finish_reason) == ("Hi", "stop")


def test_config_json_supplies_the_keys_when_there_is_no_generation_config(model, tmp_path):
    model_factories.save_model(model, tmp_path)
    (tmp_path / "generation_config.json").unlink()
    config = json.loads((tmp_path / "config.json").read_text())
    config |= {"bad_words_ids": [[3]], "max_length": 20}
    (tmp_path / "config.json").write_text(json.dumps(config))
    result = forerun.load(tmp_path, draft=None).generate([1] * 510, logit_bias={3: 99, 4: 50})
    assert result.tokens == [4, 4]


def test_each_prompt_of_a_batch_gets_its_own_stateful_processor(create_llm):
    def create_options():
        config = transformers.SynthIDTextWatermarkingConfig(**SYNTH_ID)
        processor = config.construct_processor(VOCABULARY_SIZE, "cpu")
        return {"logits_processors": [processor], "temperature": 1, "seed": 0, "max_tokens": 20}

    llm = create_llm()
    prompts = [[1, 2], [3, 4, 5]]
    expected = [llm.generate(prompt, **create_options()).tokens for prompt in prompts]
    assert [result.tokens for result in llm.generate_batch(prompts, **create_options())] == expected


def test_copies_of_a_processor_share_its_models(create_llm, model):
    llm = create_llm()
    seen_values = []

    @dataclasses.dataclass
    class RecordingProcessor:
        value: object

        def __call__(self, ids, scores):
            seen_values.append(self.value)
            return scores

    llm.generate_batch(
        [[1], [2]],
        logits_processors=[RecordingProcessor(model), RecordingProcessor(llm)],
        max_tokens=1,
    )
    assert list(map(id, seen_values)) == [id(model), id(llm)] * 2
    with pytest.raises(TypeError, match="logits_processors can't be copied"):
        llm.generate_batch([[1], [2]], logits_processors=[RecordingProcessor(threading.Lock())])


def test_guidance_matches_transformers_under_speculation_and_in_a_batch(tmp_path):
    """A model with attention, whose unconditional logits differ from the conditional ones."""
    reference = model_factories.create_random_model()
    directory = model_factories.save_model(reference, tmp_path, guidance_scale=2.5)
    prompts = [[5, 6, 7, 8], [9, 3]]
    results = model_factories.load_llm(directory, directory).generate_batch(prompts, max_tokens=20)
    assert all(result.stats.accepted for result in results)
    for prompt, result in zip(prompts, results, strict=True):
        expected = reference.generate(torch.tensor([prompt]), max_new_tokens=20, guidance_scale=2.5)
        assert result.tokens == expected[0, len(prompt) :].tolist()


@pytest.mark.parametrize("negative_prompt", [None, [11, 12, 13, 14, 15]])
def test_guidance_settings_match_transformers(tmp_path, negative_prompt):
    reference = model_factories.create_random_model()
    llm = model_factories.load_llm(model_factories.save_model(reference, tmp_path), "lookup")
    result = llm.generate([5, 6], max_tokens=12, guidance_scale=3, negative_prompt=negative_prompt)
    negative_ids = negative_prompt and torch.tensor([negative_prompt])
    expected = reference.generate(
        torch.tensor([[5, 6]]),
        max_new_tokens=12,
        guidance_scale=3,
        negative_prompt_ids=negative_ids,
    )
    assert result.tokens == expected[0, 2:].tolist()
