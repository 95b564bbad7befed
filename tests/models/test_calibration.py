"""The calibration of an int4 target: sensitivities, the size limit and determinism."""

import model_factories
import numpy as np
import pytest
import torch
from models.family_case import collect_cases

from forerun.backends.device_config import DeviceConfig
from forerun.kv_cache.sequence_cache import SequenceKVCache
from forerun.models import calibration
from forerun.models.base import SequenceInput
from forerun.models.calibration_ops import CalibrationBackend
from forerun.models.families import translate_config
from forerun.models.loading import load_model
from forerun.models.sensitivity import GradientOps
from forerun.models.weight_reader import WeightReader
from forerun.weights.tensors import InMemoryTensors

TOKEN_IDS = list(range(5, 125))


def create_reader(reference):
    tensors = InMemoryTensors(f"calibration of {reference.config}", reference.state_dict())
    return WeightReader(translate_config(reference.config), tensors)


def load_int4_model(state_dict, config, threads=1, draft=False):
    tensors = InMemoryTensors(f"calibration of {config}", state_dict)
    device_config = DeviceConfig("int4", "cpu", "native", threads)
    return load_model(translate_config(config), tensors, device_config, draft=draft)


def compute_logits(model):
    with model.create_kv_cache() as cache:
        return model.compute_logits([SequenceInput(cache, TOKEN_IDS, None, len(TOKEN_IDS))])[0]


@pytest.mark.parametrize(
    ("family", "module_name"),
    [("llama", "self_attn.v_proj"), ("qwen3_5_text", "linear_attn.in_proj_qkv")],
)
def test_gradients_match_transformers(family, module_name):
    reference = collect_cases()[family].create_model(family)
    reader = create_reader(reference)
    recorded = {}

    def record_output(module, arguments, output):
        recorded[module] = output[0] if isinstance(output, tuple) else output

    layer = reference.model.layers[0]
    module = layer.get_submodule(module_name)
    for entry in (layer, module):
        entry.register_forward_hook(record_output)
    x = reference.model.embed_tokens(torch.tensor([TOKEN_IDS])).requires_grad_()
    reference(inputs_embeds=x, use_cache=False)
    output_gradient = torch.randn_like(x)
    [gradient] = torch.autograd.grad(recorded[layer], recorded[module], output_gradient)
    expected = gradient[0, 1:].square().sum(0)

    backend = CalibrationBackend(reader.architecture)
    metadata = SequenceKVCache(backend.create_kv_storage()).allocate_slots(TOKEN_IDS)
    ops = GradientOps(reader.architecture, metadata)
    ops.hidden_gradient = output_gradient[0]
    energies = next(iter(ops.backpropagate_layer(reader.load_layer(0, backend), x[0]).values()))[0]
    energies = energies[-len(expected) :] if family == "llama" else energies[: len(expected)]
    np.testing.assert_allclose(energies, expected, rtol=0.01)


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_expert_gradients_match_transformers(family):
    """A routed expert's output gradient is the layer's, times the expert's routing weight."""
    reference = collect_cases()[family].create_model(family)
    reader = create_reader(reference)
    recorded = []
    experts = reference.model.layers[0].mlp.experts
    experts.register_forward_pre_hook(lambda _, arguments: recorded.extend(arguments))
    x = reference.model.embed_tokens(torch.tensor([TOKEN_IDS]))
    reference(inputs_embeds=x, use_cache=False)
    _, choices, routing_weights = recorded

    backend = CalibrationBackend(reader.architecture)
    metadata = SequenceKVCache(backend.create_kv_storage()).allocate_slots(TOKEN_IDS)
    ops = GradientOps(reader.architecture, metadata)
    ops.hidden_gradient = output_gradient = torch.randn_like(x[0])
    gradients = ops.backpropagate_layer(reader.load_layer(0, backend), x[0])
    for expert in range(reference.config.num_local_experts):
        token_weights = (routing_weights * (choices == expert)).sum(1, keepdim=True)
        expected = (token_weights * output_gradient)[1:].square().sum(0)
        _, down = (entry for matrix, entry in gradients.items() if matrix.expert == expert)
        np.testing.assert_allclose(down.energies, expected, rtol=0.01)


def test_head_gradient_has_the_fisher_information_as_covariance():
    reference = model_factories.create_random_model()
    reader = create_reader(reference)
    x = torch.randn(1, reference.config.hidden_size)

    def compute_logprobs(hidden_states):
        return reference.lm_head(reference.model.norm(hidden_states)).log_softmax(1)[0]

    jacobian = torch.autograd.functional.jacobian(compute_logprobs, x)[:, 0]
    expected = compute_logprobs(x).exp() @ jacobian.square()
    backend = CalibrationBackend(reader.architecture)
    metadata = SequenceKVCache(backend.create_kv_storage()).allocate_slots(TOKEN_IDS)
    ops = GradientOps(reader.architecture, metadata)
    norm = reader.load_final_norm(backend)
    ops.backpropagate_head(reader.architecture, x.repeat(4000, 1), norm, reference.lm_head.weight)
    np.testing.assert_allclose(ops.hidden_gradient.square().mean(0), expected, rtol=0.12)


def test_8_bits_go_to_the_layer_that_determines_the_logits():
    reference = model_factories.create_random_model(num_hidden_layers=3, num_attention_heads=4)
    for index in (0, 2):
        layer = reference.model.layers[index]
        layer.self_attn.o_proj.weight *= 1e-3
        layer.mlp.down_proj.weight *= 1e-3
    reader = create_reader(reference)
    profiles = calibration.measure_covariance_profiles(reader, [TOKEN_IDS], 1)
    names = [name for layer in profiles[:-1] for name in layer if layer[name].sensitive_parts]
    assert names and all(".layers.1." in name for name in names)


def test_8_bits_go_to_the_expert_that_determines_the_logits():
    reference = collect_cases()["mixtral"].create_model("mixtral")
    for layer in reference.model.layers:
        layer.self_attn.o_proj.weight *= 1e-3
    experts = reference.model.layers[0].mlp.experts
    experts.down_proj[1] *= 10
    experts.down_proj[2] = 0
    model = load_int4_model(reference.state_dict(), reference.config)
    packed = model.weights.layers[0].mlp._experts
    for matrices in (packed.ups, packed.downs):
        assert [matrix.format for matrix in matrices[:3]] == ["int4", "int8", "int4"]
    expected = reference(torch.tensor([TOKEN_IDS])).logits[0].numpy()
    errors = np.linalg.norm(compute_logits(model) - expected, axis=1)
    assert np.median(errors / np.linalg.norm(expected, axis=1)) < 0.15


@pytest.fixture(scope="module")
def tied_checkpoint():
    sizes = {"hidden_size": 256, "intermediate_size": 704, "head_dim": 64, "num_attention_heads": 4}
    reference = model_factories.create_random_model(tie_word_embeddings=True, **sizes).bfloat16()
    state_dict = reference.state_dict()
    del state_dict["lm_head.weight"]
    return state_dict, reference.config


@pytest.fixture(scope="module")
def tied_model(tied_checkpoint):
    return load_int4_model(*tied_checkpoint)


def test_weights_depend_on_no_thread_count(tied_checkpoint, tied_model):
    thread_count = torch.get_num_threads()
    torch.set_num_threads(thread_count + 2)
    try:
        with torch.inference_mode():
            model = load_int4_model(*tied_checkpoint, threads=3)
        assert torch.get_num_threads() == thread_count + 2
    finally:
        torch.set_num_threads(thread_count)
    np.testing.assert_array_equal(compute_logits(model), compute_logits(tied_model))


def test_a_target_reads_few_more_bytes_than_a_draft(tied_checkpoint, tied_model):
    draft = load_int4_model(*tied_checkpoint, draft=True)
    assert 1.04 < tied_model.nbytes / draft.nbytes < 1.15


def test_tied_embedding_is_read_from_the_head(tied_checkpoint, tied_model):
    weights = tied_model.weights
    assert weights.embedding.table is weights.head.packed
    backend = tied_model.backend
    token_ids = list(range(4, 260))
    with tied_model.create_kv_cache() as cache:
        program = backend.compile(lambda ops: [ops.embed(weights.embedding, scale=2.0)])
        [rows] = program([cache.allocate_slots(token_ids)])
    expected = 2 * tied_checkpoint[0]["model.embed_tokens.weight"][token_ids].float().numpy()
    errors = np.linalg.norm(rows - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert errors.max() < 0.02
