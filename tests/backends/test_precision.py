"""Default weights are at least as exact as transformers in the checkpoint's dtype."""

import copy

import model_factories
import numpy as np
import pytest
import torch
from model_factories import ALL_ISAS

import forerun
from forerun.backends.base import Linear
from forerun.backends.cpu.backend import CpuBackend
from forerun.backends.state import StateLayout
from forerun.models.base import SequenceInput

TOKEN_IDS = list(range(3, 243, 3))


def compute_logits(directory, isa=None, weights="auto"):
    model = model_factories.load_bare_model(directory, weights, isa=isa)
    hidden_states = model.forward([SequenceInput(model.create_kv_cache(), TOKEN_IDS)])
    return torch.tensor(model.project_logits_to_host(hidden_states))


def compile_linear(isa, weight):
    backend = CpuBackend(StateLayout([]), "auto", weight.dtype, isa=isa)
    packed = backend.load_linear(Linear([weight]))
    program = backend.compile(lambda ops, rows: [ops.linear(rows, packed)], weight.shape[1])
    return lambda x: torch.tensor(program((), x.numpy())[0])


# Each rescaling is by powers of two that cancel, so it leaves the model's function unchanged.
def rescale_values(layer, factors):
    """`factors` has one entry per channel of a head."""
    layer.self_attn.v_proj.weight.view(2, 16, -1).mul_(factors[:, None])
    layer.self_attn.o_proj.weight.view(-1, 6, 16).div_(factors)


def rescale_keys(layer, factors):
    paired_factors = factors[:8].repeat(2)[:, None]  # RoPE mixes channels i and i + 8.
    layer.self_attn.k_proj.weight.view(2, 16, -1).mul_(paired_factors)
    layer.self_attn.q_proj.weight.view(6, 16, -1).div_(paired_factors)


def rescale_inputs(layer, factors):
    """Scale every 32nd input of the attention and MLP projections."""
    attention = layer.self_attn
    layer.input_layernorm.weight[::32] *= factors[:3]
    for projection in (attention.q_proj, attention.k_proj, attention.v_proj):
        projection.weight[:, ::32] /= factors[:3]
    layer.mlp.up_proj.weight[::32] *= factors[:11, None]
    layer.mlp.down_proj.weight[:, ::32] /= factors[:11]


EXPONENTS = {
    "large": [17] * 16,
    "small": [-22] * 16,
    "mixed": [10, 25, -25, 0, 5, -12, 19, -3] * 2,
}


@pytest.fixture(scope="module", params=EXPONENTS)
def factors(request):
    return 2.0 ** torch.tensor(EXPONENTS[request.param])


@pytest.mark.parametrize("rescale", [rescale_values, rescale_keys, rescale_inputs])
def test_rescaled_model_is_within_bfloat16_error(rescale, factors, tmp_path):
    model = model_factories.create_random_model()
    for layer in model.model.layers:
        rescale(layer, factors)
    model_factories.save_model(model.bfloat16(), tmp_path)
    exact, reference = (
        model.from_pretrained(tmp_path, dtype=dtype)(torch.tensor([TOKEN_IDS])).logits[0].detach()
        for dtype in (torch.float64, torch.bfloat16)
    )
    for name, isa in ALL_ISAS.items():
        error = compute_logits(tmp_path, isa) - exact
        assert error.norm() < (reference - exact).norm(), name
        assert error.abs().max() < (reference - exact).abs().max(), name


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_quantized_weights_keep_the_range_of_the_kv_cache(dtype, tmp_path):
    model = model_factories.create_random_model().to(dtype)
    expected = compute_logits(model_factories.save_model(model, tmp_path / "original"))
    for layer in model.model.layers:
        rescale_values(layer, torch.full((16,), 2.0**17))
    logits = compute_logits(
        model_factories.save_model(model, tmp_path / "rescaled"), weights="int8"
    )
    assert (logits - expected).norm() < 0.1 * expected.norm()


def test_float16_overflow_is_not_clamped(tmp_path):
    model = model_factories.create_random_model().half()
    rescale_values(model.model.layers[0], torch.full((16,), 2.0**16))
    assert model(torch.tensor([TOKEN_IDS])).logits[0, -1].isnan().all()
    assert compute_logits(model_factories.save_model(model, tmp_path))[-1].isnan().all()


@pytest.mark.parametrize("seed", range(12))
def test_fixed_point_rows_with_outliers_are_exact_and_batch_invariant(seed):
    """The weights cancel the outliers, which are only in some rows."""
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    input_count = int(rng.choice([96, 576, 2048]))
    outlier_columns = rng.choice(input_count, rng.choice([1, 3, input_count // 20]), replace=False)
    weight = torch.randn(256, input_count)
    weight[:, outlier_columns] *= rng.choice([0.0, 2.0**-30])
    weight = (weight * 2.0 ** torch.randint(-8, 8, (256, 1))).bfloat16()
    x = torch.randn(31, input_count)
    x[:, outlier_columns] *= 2.0 ** torch.randperm(31)[:, None]
    x *= 2.0 ** rng.integers(-40, 20)

    multiply = compile_linear(ALL_ISAS["avx2"], weight)
    result = multiply(x)
    exact = x.double() @ weight.double().T
    reference = (x.bfloat16().double() @ weight.double().T).bfloat16()
    output_scales = weight.double().norm(dim=1)
    error, tolerance = (((y - exact) / output_scales).norm(dim=1) for y in (result, reference))
    assert (error < tolerance).all()
    assert torch.equal(torch.cat([multiply(row[None]) for row in x]), result)


def test_float32_sums_are_blocked():
    torch.manual_seed(0)
    weight = torch.randn(64, 8192)
    x = torch.randn(16, 8192)
    exact = x.double() @ weight.double().T
    # One running sum of 8192 terms has a relative error of 1.6e-6.
    assert (compile_linear(None, weight)(x) - exact).norm() < 5e-7 * exact.norm()


@pytest.mark.parametrize("weights", ["auto", "float32", "int8", "int4"])
@pytest.mark.parametrize("family", ["qwen3", "gpt2"])
def test_nan_in_any_parameter_reaches_the_logits(family, weights, tmp_path):
    overrides = {"n_layer": 1, "activation_function": "relu"}
    if family != "gpt2":
        overrides = {"num_hidden_layers": 1}
    original = model_factories.create_random_model(family, **overrides).bfloat16()
    for name, _ in original.named_parameters():
        if ".0." in name:
            model = copy.deepcopy(original)
            model.get_parameter(name).view(-1)[5] = torch.nan
            logits = compute_logits(
                model_factories.save_model(model, tmp_path / name), weights=weights
            )
            assert logits.isnan().all(), name


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("projection", ["q_proj", "k_proj", "v_proj"])
def test_non_finite_attention_weight_raises_value_error(projection, value, tmp_path):
    model = model_factories.create_random_model().bfloat16()
    model.model.layers[0].self_attn.get_submodule(projection).weight[3, 5] = value
    llm = forerun.load(model_factories.save_model(model, tmp_path), draft=None, device="cpu")
    with pytest.raises(ValueError, match="NaN"):
        llm.generate([1, 2, 3], max_tokens=2)
