"""Loads a checkpoint into a backend."""

import logging
from dataclasses import replace
from typing import Any

from forerun.backends.base import InputProfile
from forerun.backends.cpu.pool import get_shared_pool
from forerun.backends.cpu.weights import PackedLinear
from forerun.backends.device_config import DeviceConfig
from forerun.backends.memory import check_weights_fit
from forerun.chat.tokenizer import Tokenizer
from forerun.errors import ModelError, UnsupportedModelError
from forerun.models.architecture import Architecture
from forerun.models.base import CausalModel
from forerun.models.config import has_dynamic_rope
from forerun.models.families import build_architecture
from forerun.models.heap import trim_heap
from forerun.models.model import Model, Weights
from forerun.models.packed import load_and_pack_model
from forerun.models.weight_reader import LM_HEAD_NAME, WeightReader
from forerun.weights.checkpoint import Checkpoint
from forerun.weights.progress import track_progress
from forerun.weights.tensors import Tensors
from forerun.weights.unused_tensors import check_unused_model_tensors

_WEIGHT_BITS = {"float32": 32, "int8": 8, "int4": 4}
_NATIVE_ONLY_REASON = "GGUF, quantized checkpoints and `lora` don't run through transformers"
_SPECULATION_DESCRIPTIONS = {
    "trees": "trees of draft tokens",
    "chains": "chains of draft tokens",
    "nothing": "no speculation",
}


def open_model(
    checkpoint: Checkpoint,
    config: Any,
    device_config: DeviceConfig,
    tokenizer: Tokenizer,
    draft: bool = False,
) -> CausalModel:
    """Load on the native decoder if it supports the model, and otherwise through transformers.

    `config` is the result of `load_config`.
    """
    architecture = _select_architecture(checkpoint, config, device_config, draft)
    if architecture is None:
        from forerun.models.adapter import load_adapter  # transformers' models are slow to import

        adapter = load_adapter(checkpoint, config, device_config, draft)
        log_adapter_use(checkpoint.name, adapter)
        return adapter
    arguments = architecture, checkpoint, device_config, tokenizer, draft

    def load_every_tensor() -> Model:
        model = _load_on_any_backend(*arguments)
        shared_kv_names = _list_shared_kv_tensors(architecture, checkpoint)
        unread_names = checkpoint.unread_names - shared_kv_names
        check_unused_model_tensors(checkpoint.name, unread_names, config)
        return model

    return load_and_pack_model(*arguments, load_every_tensor)


def _select_architecture(
    checkpoint: Checkpoint, config: Any, device_config: DeviceConfig, draft: bool
) -> Architecture | None:
    """Return None if the model should run through transformers, and raise if neither path can."""
    # transformers would read the stored tensors as they are.
    is_transformed = checkpoint.is_gguf or checkpoint.is_quantized or bool(checkpoint.lora)
    if is_transformed and device_config.backend == "transformers":
        raise _create_options_error(checkpoint.name, device_config, _NATIVE_ONLY_REASON)
    requires_native_decoder = (
        is_transformed
        or device_config.is_quantized
        or device_config.kv_cache_dtype != "auto"
        or device_config.backend in ("native", "torch", "triton")
    )
    try:
        architecture = build_architecture(checkpoint.name, config)
    except UnsupportedModelError as reason:
        if is_transformed:
            raise ModelError(f"{checkpoint.name}: {reason}, and {_NATIVE_ONLY_REASON}") from None
        if requires_native_decoder and not draft:
            raise _create_options_error(checkpoint.name, device_config, reason) from None
        return None
    if device_config.backend == "transformers":
        return None
    # Only transformers runs dynamic RoPE past max_position_embeddings.
    if has_dynamic_rope(config) and not draft and not requires_native_decoder:
        logging.getLogger("forerun").warning(
            "%s has dynamic RoPE. backend='native' or 'torch' is faster, up to %d tokens.",
            checkpoint.name,
            architecture.context_length,
        )
        return None
    return architecture


def _load_on_any_backend(
    architecture: Architecture,
    checkpoint: Checkpoint,
    device_config: DeviceConfig,
    tokenizer: Tokenizer,
    draft: bool,
) -> Model:
    """Fall back to the torch back end if the requested one lacks a kernel."""
    try:
        return load_model(architecture, checkpoint, device_config, tokenizer, draft)
    except UnsupportedModelError as error:
        reason = str(error)  # The traceback would keep the partly loaded weights.
    if device_config.is_quantized and not draft:  # The torch back end has no quantized formats.
        raise _create_options_error(checkpoint.name, device_config, reason)
    weights = "auto" if device_config.is_quantized else device_config.weights
    device = str(device_config.torch_device)
    torch_config = replace(device_config, backend="torch", weights=weights, device=device)
    model = load_model(architecture, checkpoint, torch_config, tokenizer, draft)
    logging.getLogger("forerun").warning(
        "%s runs on the torch back end: %s.", checkpoint.name, reason
    )
    return model


def _list_shared_kv_tensors(architecture: Architecture, checkpoint: Checkpoint) -> set[str]:
    """Gemma 4 stores key and value weights even for the layers that read another layer's KV."""
    modules = [
        f"layers.{index}.self_attn.{name}."
        for index, spec in enumerate(architecture.layer_states.specs)
        if spec is None
        for name in ("k_proj", "v_proj", "k_norm")
    ]
    return {name for name in checkpoint.unread_names if any(module in name for module in modules)}


def _create_options_error(name: str, device_config: DeviceConfig, reason: object) -> ModelError:
    options = f"weights={device_config.weights!r}, backend={device_config.backend!r}"
    if device_config.kv_cache_dtype != "auto":
        options += f", kv_cache_dtype={device_config.kv_cache_dtype!r}"
    return ModelError(f"{name} can't run with {options}: {reason}")


def log_adapter_use(name: str, model: CausalModel) -> None:
    description = _SPECULATION_DESCRIPTIONS[model.speculation_support]
    logging.getLogger("forerun").warning(
        "%s runs through transformers, with %s.", name, description
    )


def load_model(
    architecture: Architecture,
    tensors: Tensors,
    device_config: DeviceConfig,
    tokenizer: Tokenizer | None = None,
    draft: bool = False,
) -> Model:
    """`tokenizer` calibrates quantization on real text. `draft` allows a low-precision LM head."""
    reader = float_reader = WeightReader(architecture, tensors)
    stored_bytes = 0  # Nonzero if quantized weights stay as they are stored.
    is_quantized = isinstance(tensors, Checkpoint) and tensors.is_quantized
    if is_quantized and device_config.has_quantized_kernels and device_config.weights != "float32":
        assert isinstance(tensors, Checkpoint)
        reader = WeightReader(architecture, tensors.view_quantized(draft))
        stored_bytes = sum(path.stat().st_size for path in tensors.list_shard_paths())
    dtype = reader.read_dtype()
    if device_config.is_on_cpu:
        bit_count = _WEIGHT_BITS.get(device_config.weights, 8 * dtype.itemsize)
        embedding_bytes = architecture.vocabulary_size * architecture.hidden_size * dtype.itemsize
        matrix_bytes = architecture.count_matrix_weights() * bit_count // 8
        check_weights_fit(stored_bytes or embedding_bytes + matrix_bytes)
    # It may refuse the model, so it precedes calibration.
    backend = device_config.create_backend(architecture.layer_states, dtype)
    minimizes_error = device_config.weights == "int4" and not (draft or is_quantized)
    profiles = _calibrate(float_reader, device_config, tokenizer, minimizes_error)
    trim_heap()
    # These are the largest tensors, so their mapped pages are read while little else is resident.
    head = reader.load_head(backend, profiles.pop().get(LM_HEAD_NAME), sensitive=not draft)
    shares_head = minimizes_error and isinstance(head, PackedLinear) and reader.has_tied_head
    embedding, positions = reader.load_embeddings(backend, head if shares_head else None)
    layers = []
    description = "Quantizing" if device_config.is_quantized else "Loading weights"
    for index in track_progress(range(len(architecture.layers)), description):
        layers.append(reader.load_layer(index, backend, profiles.pop(0), token_embedding=embedding))
        trim_heap()
    final_norm = reader.load_final_norm(backend)
    return Model(architecture, backend, Weights(embedding, positions, layers, final_norm, head))


def _calibrate(
    reader: WeightReader,
    device_config: DeviceConfig,
    tokenizer: Tokenizer | None,
    minimizes_error: bool,
) -> list[dict[str, InputProfile]]:
    """Return each layer's profiles, and then the LM head's."""
    if not device_config.is_quantized:
        return [{} for _ in range(len(reader.architecture.layers) + 1)]
    from forerun.models import calibration

    sequences = calibration.create_calibration_sequences(reader.architecture, tokenizer)
    if not minimizes_error:
        return calibration.measure_input_profiles(reader, sequences[0])
    thread_count = get_shared_pool(device_config.threads).thread_count
    return calibration.measure_covariance_profiles(reader, sequences, thread_count)
