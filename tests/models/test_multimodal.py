"""The text model inside a multimodal checkpoint loads directly."""

import functools
import shutil

import model_factories
import pytest
import torch
from models.family_case import build_rope_parameters, collect_cases
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from forerun.hf.wrapping import wrap_model
from forerun.models.config import MULTIMODAL_TYPES
from forerun.models.model import Model

CASES = collect_cases()
TOKEN_IDS = torch.randint(20, 260, (40,), generator=torch.Generator().manual_seed(0))
VISION_CONFIG = {
    **dict.fromkeys(["hidden_size", "intermediate_size", "out_hidden_size"], 32),
    **dict.fromkeys(["num_heads", "num_attention_heads", "num_key_value_heads"], 2),
    **dict.fromkeys(["depth", "num_hidden_layers"], 1),
    "head_dim": 16,
    "num_position_embeddings": 16,
    "position_embedding_size": 16,
    "deepstack_visual_indexes": [0],
}
QWEN_VL_CONFIG = {
    **model_factories.DECODER_SIZES,
    "vocab_size": 260,
    "attention_bias": True,
    "rope_parameters": build_rope_parameters(mrope_section=[4, 2, 2], mrope_interleaved=True),
}
# The text model of each: a family in `CASES`, or a config.
TEXT_MODELS = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "mistral3": "ministral3",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
    "qwen3_vl": QWEN_VL_CONFIG,
    "qwen3_vl_moe": QWEN_VL_CONFIG
    | {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 40},
}
# Replacements for the prefixes of the modules' names.
NAMINGS = {
    "transformers 5": {},
    "transformers 4": {
        "model.language_model.": "language_model.model.",
        "lm_head.": "language_model.lm_head.",
        "model.": "",
    },
    "without the LM head": {"model.": ""},
}


@pytest.fixture(scope="module")
def save_multimodal(tmp_path_factory):
    @functools.cache
    def save_model(model_type, tied):
        text_config = TEXT_MODELS[model_type]
        text_model = None
        if isinstance(text_config, str):
            text_model = CASES[text_config].create_model(text_config)
            text_config = text_model.config.to_dict()
        config = AutoConfig.for_model(
            model_type,
            text_config=text_config | {"tie_word_embeddings": tied, "pad_token_id": 0},
            vision_config=dict(VISION_CONFIG),
            tie_word_embeddings=tied,
        )
        torch.manual_seed(0)
        model = AutoModelForImageTextToText.from_config(config, attn_implementation="eager")
        model_factories.randomize_parameters(model)
        if text_model:
            model.get_decoder().load_state_dict(text_model.get_decoder().state_dict())
        return model, model_factories.save_model(model, tmp_path_factory.mktemp(model_type))

    return save_model


def assert_reference_logits(llm, reference):
    expected = reference(TOKEN_IDS[None]).logits[0]
    torch.testing.assert_close(llm.logits(TOKEN_IDS), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("model_type", MULTIMODAL_TYPES)
def test_saved_checkpoint_runs_on_the_native_decoder(model_type, tied, save_multimodal):
    reference, directory = save_multimodal(model_type, tied)
    llm = model_factories.load_llm(directory)
    assert isinstance(llm.engine.model, Model)
    assert_reference_logits(llm, reference)


@pytest.mark.parametrize("model_type", MULTIMODAL_TYPES)
def test_adapter_generates_the_same_tokens(model_type, save_multimodal):
    _, directory = save_multimodal(model_type, False)
    prompt = TOKEN_IDS.tolist() * 2
    native_result, adapter_result = (
        model_factories.load_llm(directory, "lookup", backend=backend).generate(
            prompt, max_tokens=8
        )
        for backend in ("native", "transformers")
    )
    assert adapter_result.tokens == native_result.tokens


def rename_tensor(name, replacements):
    prefix = next(filter(name.startswith, replacements), "")
    return replacements.get(prefix, "") + name.removeprefix(prefix)


@pytest.mark.parametrize("naming", NAMINGS)
@pytest.mark.parametrize("model_type", MULTIMODAL_TYPES)
def test_only_text_tensors_are_read_under_each_naming(
    model_type, naming, save_multimodal, tmp_path
):
    tied = naming == "without the LM head"
    reference, directory = save_multimodal(model_type, tied)
    tensors = {"mtp.fc.weight": torch.ones(3)}
    for name, tensor in reference.state_dict().items():
        is_text = name.startswith(("model.language_model.", "lm_head."))
        # Reading a tensor of this type and shape would raise.
        unreadable = torch.ones(3, dtype=torch.float64)
        if model_type == "qwen3_vl_moe" and naming == "transformers 4" and ".experts." in name:
            tensor = tensor.mT.contiguous()  # as that release stores them
        tensors[rename_tensor(name, NAMINGS[naming])] = tensor if is_text else unreadable
    if tied:
        del tensors["lm_head.weight"]
    shutil.copy(directory / "config.json", tmp_path)
    save_file(tensors, tmp_path / "model.safetensors")
    assert_reference_logits(model_factories.load_llm(tmp_path, backend="native"), reference)


@pytest.mark.parametrize("model_type", MULTIMODAL_TYPES)
def test_live_model_runs_on_the_native_decoder(model_type, save_multimodal):
    reference, _ = save_multimodal(model_type, False)
    llm = wrap_model(reference, None)
    assert isinstance(llm.engine.model, Model)
    assert_reference_logits(llm, reference)
