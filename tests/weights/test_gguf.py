"""GGUF files as models, against the transformers models that they were written from."""

import re
import subprocess
import sys

import gguf
import model_factories
import numpy as np
import pytest
import torch
from gguf_cases import CASES, YARN, create_case_model
from gguf_files import convert_model, write_file

import forerun
from forerun.errors import ModelError
from forerun.models.base import SequenceInput
from forerun.weights.checkpoint import Checkpoint
from forerun.weights.gguf.paths import find_gguf_files
from forerun.weights.local_models import compute_model_digest

TOKEN_IDS = np.random.default_rng(0).integers(256, size=40).tolist()
FUZZ_TRIAL_COUNT = 100


def compute_logits(path, weights="auto", backend="torch"):
    model = model_factories.load_bare_model(path, weights, backend, threads=1)
    cache = model.create_kv_cache()
    logits = model.project_logits_to_host(model.forward([SequenceInput(cache, TOKEN_IDS)])).copy()
    cache.release()
    return logits


def compute_median_divergence(logits, expected):
    """Rounding can change a random model's choice of experts, which would dominate a mean."""
    logprobs, expected = (torch.as_tensor(x).double().log_softmax(-1) for x in (logits, expected))
    return float((expected.exp() * (expected - logprobs)).sum(-1).median())


def convert_case(name):
    model = create_case_model(name)
    return model, *convert_model(model, CASES[name][0])


@pytest.fixture(scope="module")
def llama():
    return convert_case("llama_biased")


@pytest.fixture(scope="module")
def quantized_path(llama, tmp_path_factory):
    return write_file(tmp_path_factory.mktemp("gguf") / "tiny-Q8_0.gguf", *llama[1:], "Q8_0")


@pytest.mark.parametrize("name", CASES)
def test_logits_match_transformers(name, tmp_path):
    model, metadata, tensors = convert_case(name)
    expected = model(torch.tensor([TOKEN_IDS])).logits[0]
    path = write_file(tmp_path / "model.gguf", metadata, tensors)
    np.testing.assert_allclose(compute_logits(path), expected, atol=2e-4)


LINEAR_ROPE = {"rope_parameters": {"rope_type": "linear", "rope_theta": 5000.0, "factor": 2.0}}
ATTENTION_FACTOR = {"rope_parameters": YARN | {"attention_factor": 0.8}}
GRANITE_4_KEYS = {"ssm.conv_kernel": 4, "expert_shared_feed_forward_length": 128, "expert_count": 0}


@pytest.mark.parametrize(
    ("name", "overrides", "changes"),
    [
        ("llama_biased", LINEAR_ROPE, {"rope.scale_linear": 2.0}),
        ("llama_biased", LINEAR_ROPE, {"rope.scaling.factor": 2.0}),
        ("llama_biased", {}, {"rope.scaling.type": "none", "rope.scaling.factor": 2.0}),
        ("llama_biased", {}, {"rope.scaling.type": "linear", "rope.scaling.factor": 0.0}),
        ("llama_biased", {}, {"rope.scaling.finetuned": False}),
        ("qwen2", {}, {"rope.scaling.yarn_attn_factor": 0.8, "rope.scaling.yarn_ext_factor": 1.0}),
        ("olmo2", ATTENTION_FACTOR, {"rope.scaling.attn_factor": 0.8}),
        ("olmo3", {}, {"attention.sliding_window_pattern": 2}),
        ("granite", {}, GRANITE_4_KEYS),
    ],
)
def test_metadata_has_the_meaning_that_llama_cpp_gives_it(name, overrides, changes, tmp_path):
    architecture = CASES[name][0]
    model = create_case_model(name, **overrides)
    metadata, tensors = convert_model(model, architecture)
    metadata |= {f"{architecture}.{key}": value for key, value in changes.items()}
    path = write_file(tmp_path / "model.gguf", metadata, tensors)
    expected = model(torch.tensor([TOKEN_IDS])).logits[0]
    np.testing.assert_allclose(compute_logits(path), expected, atol=2e-4)


def test_gemma2_has_a_default_window_and_softcaps(tmp_path):
    _, metadata, tensors = convert_case("gemma2")
    metadata = {key: metadata[key] for key in metadata if not re.search("softcap|window", key)}
    path = write_file(tmp_path / "model.gguf", metadata, tensors)
    config = Checkpoint(path).read_json("config.json")
    assert config["sliding_window"] == 4096
    assert config["attn_logit_softcapping"] == 50
    assert config["final_logit_softcapping"] == 30


def test_rope_factors_are_read_without_torch(tmp_path):
    """A load from a packed file reads the config too."""
    path = write_file(tmp_path / "model.gguf", *convert_case("llama")[1:])
    script = f"""
import sys
from forerun.weights.checkpoint import Checkpoint
config = Checkpoint({str(path)!r}).read_json("config.json")
print(config["rope_parameters"]["rope_type"], "torch" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "llama3 False\n"


@pytest.mark.parametrize(
    ("tag", "expected", "other_names"),
    [
        ("Q8_0", "a-Q8_0.gguf", ["mtp-a-Q8_0.gguf", "eagle3-a-Q8_0.gguf", "MTP/mtp-a-Q8_0.gguf"]),
        ("Q8_0", "a-mtp-Q8_0.gguf", ["dflash-a-Q8_0.gguf"]),
        ("Q4_K", "a-Q4_K-imat.gguf", ["a-Q4_K_M.gguf"]),
        ("F16", "a-F16.gguf", ["a-BF16.gguf", "a-F16-Q4_0.gguf"]),
        ("mtp-a.gguf", "mtp-a.gguf", ["a.gguf"]),
    ],
)
def test_type_selects_one_file(tag, expected, other_names, tmp_path):
    (tmp_path / "MTP").mkdir()
    for name in (expected, *other_names):
        (tmp_path / name).touch()
    assert find_gguf_files(f"{tmp_path}:{tag}", None)[1] == [expected]


@pytest.mark.parametrize("name", ["mixtral", "qwen35", "phi3", "gpt2"])
def test_native_kernels_match_the_dequantized_file(name, tmp_path):
    """These slice, permute or transpose their quantized matrices."""
    path = write_file(tmp_path / "model.gguf", *convert_case(name)[1:], "Q8_0")
    assert (
        compute_median_divergence(compute_logits(path, backend="native"), compute_logits(path))
        < 0.01
    )


@pytest.mark.parametrize("type_name", ["BF16", "Q4_0", "MXFP4"])
def test_stored_values_are_not_rounded_again(llama, type_name, tmp_path):
    _, metadata, tensors = llama
    ggml_type = gguf.GGMLQuantizationType[type_name]
    rounded_tensors = {
        name: gguf.dequantize(gguf.quantize(array, ggml_type), ggml_type)
        if array.ndim > 1
        else array
        for name, array in tensors.items()
    }
    expected = compute_logits(write_file(tmp_path / "float.gguf", metadata, rounded_tensors))
    path = write_file(tmp_path / "quantized.gguf", metadata, tensors, type_name)
    np.testing.assert_allclose(compute_logits(path, "float32", "native"), expected, atol=2e-4)
    logits = compute_logits(path, backend="native")
    assert compute_median_divergence(logits, expected) < 0.01
    if type_name != "BF16":
        np.testing.assert_array_equal(compute_logits(path, "int4", "native"), logits)


def test_file_provides_the_tokenizer_template_and_stop_tokens(llama, tmp_path):
    _, metadata, tensors = llama
    (tmp_path / "generation_config.json").write_text("a neighbor that must not be read")
    head = np.zeros_like(tensors["output.weight"])
    head[258] = tensors["output_norm.weight"]
    tensors = tensors | {"output.weight": head, "blk.1.ffn_down.bias": np.full(64, 1e3, np.float32)}
    llm = model_factories.load_llm(write_file(tmp_path / "blob", metadata, tensors))
    assert llm.tokenizer.encode("hé") == [256, *"hé".encode()]
    result = llm.generate([{"role": "user", "content": "hi"}], max_tokens=4)
    assert result.stats.prompt_tokens == 1 + len("[user]hi[assistant]")
    assert (result.text, result.finish_reason) == ("", "stop")


def test_byte_order_mark_of_the_template_is_removed(llama, tmp_path):
    metadata = llama[1] | {"tokenizer.chat_template": "\ufeffa"}
    path = write_file(tmp_path / "model.gguf", metadata, llama[2])
    assert Checkpoint(path).gguf.create_tokenizer().chat_template == "a"


@pytest.mark.parametrize("draft", ["lookup", "layers:1", "itself"])
def test_drafters_leave_the_text_unchanged(quantized_path, draft):
    options = {"max_tokens": 24, "temperature": 0.5, "seed": 3}
    expected = model_factories.load_llm(quantized_path).generate("abcabcabc", **options)
    llm = model_factories.load_llm(quantized_path, quantized_path if draft == "itself" else draft)
    result = llm.generate("abcabcabc", tree=(6, 2, 2), **options)
    assert result.tokens == expected.tokens
    assert result.stats.accepted > 0 or draft != "itself"


def test_split_file_is_found_by_any_part_or_by_type(llama, quantized_path, tmp_path):
    write_file(tmp_path / "tiny-Q8_0.gguf", *llama[1:], "Q8_0", split_max_tensors=16)
    parts = sorted(tmp_path.iterdir())
    assert len(parts) == 3
    expected = compute_logits(quantized_path)
    for source in (parts[1], f"{tmp_path}:q8_0"):
        np.testing.assert_array_equal(compute_logits(source), expected)
    with pytest.raises(ModelError, match=r"append :TYPE.*tiny-Q8_0-00001-of-00003"):
        forerun.load(tmp_path)
    with pytest.raises(ModelError, match="no GGUF file of type 'Q4_0'"):
        forerun.load(f"{tmp_path}:Q4_0")
    digest = compute_model_digest(Checkpoint(parts[0]))
    parts[2].write_bytes(parts[2].read_bytes()[:-40] + bytes(40))
    assert compute_model_digest(Checkpoint(parts[0])) != digest
    parts[2].unlink()
    with pytest.raises(ModelError, match=parts[2].name):
        forerun.load(parts[0])


def test_shapes_may_be_padded_with_ones(llama, quantized_path, tmp_path):
    """llama.cpp's quantizer writes four dimensions for every tensor."""
    tensors = {
        name: array[None, None] if array.ndim > 1 else array for name, array in llama[2].items()
    }
    path = write_file(tmp_path / "padded.gguf", llama[1], tensors, "Q8_0")
    np.testing.assert_array_equal(compute_logits(path), compute_logits(quantized_path))


def test_fused_qkv_is_split(llama, quantized_path, tmp_path):
    _, metadata, tensors = llama
    tensors = dict(tensors)
    for template in [name.replace("_q.", "_{}.") for name in tensors if "attn_q." in name]:
        parts = [tensors.pop(template.format(role)) for role in "qkv"]
        tensors[template.format("qkv")] = np.concatenate(parts)
    path = write_file(tmp_path / "fused.gguf", metadata, tensors, "Q8_0")
    np.testing.assert_array_equal(compute_logits(path), compute_logits(quantized_path))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"general.architecture": "mamba"}, "architecture 'mamba'"),
        ({"llama.attention.clamp_kqv": 8.0}, "llama.attention.clamp_kqv"),
        ({"llama.attention.causal": False}, "llama.attention.causal"),
        ({"llama.rope.scaling.type": "ntk"}, "rope.scaling.type='ntk'"),
        ({"llama.embedding_length": "64"}, "embedding_length"),
        ({"llama.block_count": 10**6}, "block_count"),
        ({"llama.attention.key_length": 0}, "key_length=0"),
        ({"llama.rope.dimension_count": 1 << 24}, "dimension_count=16777216"),
        ({"llama.block_count": 1}, "no use for the tensor blk.1"),
        ({"llama.feed_forward_length": 96}, "has shape"),
        ({"tokenizer.ggml.pre": "viking"}, "tokenizer.ggml.pre='viking'"),
        ({"tokenizer.ggml.model": "bert"}, "tokenizer.ggml.model='bert'"),
        ({"tokenizer.ggml.merges": ["a b"]}, "merge of 'a' and 'b'"),
    ],
)
def test_unimplemented_or_invalid_metadata_is_refused(llama, changes, message, tmp_path):
    path = write_file(tmp_path / "model.gguf", llama[1] | changes, llama[2])
    with pytest.raises(ModelError, match=re.escape(message)):
        forerun.load(path, backend="torch")


def test_transformers_backend_is_refused(quantized_path):
    with pytest.raises(ModelError, match="don't run through transformers"):
        forerun.load(quantized_path, backend="transformers")


def test_every_truncation_is_refused(quantized_path, tmp_path):
    content = quantized_path.read_bytes()
    path = tmp_path / "truncated.gguf"
    for size in [*range(40), *np.geomspace(40, len(content) - 32, 60).astype(int)]:
        path.write_bytes(content[:size])
        with pytest.raises(ModelError, match="is not a readable GGUF file"):
            forerun.load(path)


@pytest.mark.parametrize("name", ["llama_biased", "qwen35moe"])
def test_corrupt_header_loads_or_raises_model_error(name, tmp_path):
    _, metadata, tensors = convert_case(name)
    # A small vocabulary leaves most of the header to the config and the tensor table.
    metadata |= {"tokenizer.ggml.tokens": ["a", "b", "ab"], "tokenizer.ggml.token_type": [1, 1, 1]}
    path = write_file(
        tmp_path / "model.gguf", metadata | {"tokenizer.ggml.merges": ["a b"]}, tensors, "Q8_0"
    )
    content = path.read_bytes()
    header = np.frombuffer(content, np.uint8)[: gguf.GGUFReader(path).data_offset]
    number_offsets = np.flatnonzero((header[:-1] != 0) & (header[1:] == 0))
    generator = np.random.default_rng(0)
    error_count = 0
    for trial in range(FUZZ_TRIAL_COUNT):
        corrupt_content = bytearray(content)
        offset = generator.choice(number_offsets if trial % 3 else len(header) - 1)
        corrupt_content[offset + trial % 2] = generator.choice([0, 1, 2, 3, 8, 9, 32, 127, 255])
        path.write_bytes(corrupt_content)
        try:
            forerun.load(path, draft=None, threads=1)
        except ModelError:
            error_count += 1
    assert error_count > FUZZ_TRIAL_COUNT / 2
