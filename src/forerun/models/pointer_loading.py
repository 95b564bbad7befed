"""Validates a pointer head's files, and packs its weights."""

from dataclasses import fields
from functools import partial
from typing import Any

from forerun.backends.base import Linear, Norm, Weight
from forerun.backends.cpu.backend import CpuBackend
from forerun.backends.cpu.isa import select_default_isa
from forerun.backends.state import StateLayout
from forerun.errors import ModelError
from forerun.lazy import torch
from forerun.models.architecture import Architecture
from forerun.models.head_config import check_target_sizes, translate_type_errors
from forerun.models.head_tensors import read_token_ids
from forerun.models.model import Model
from forerun.models.packed import compute_source_key
from forerun.models.pointer import (
    ARCHITECTURE_NAME,
    FORMAT_VERSION,
    NORM_EPSILON,
    PATTERN_COUNT,
    PointerConfig,
    PointerHead,
    PointerWeights,
)
from forerun.weights.checkpoint import Checkpoint
from forerun.weights.packed_cache import PackedModelCache
from forerun.weights.unused_tensors import reject_unused_tensors

_WEIGHT_FORMAT = "int8"
_MIN_PACKED_TABLE_SIZE = 1_000_000  # A smaller head's target has no packed file either.


def is_pointer_config(settings: dict[str, Any]) -> bool:
    return settings.get("architectures") == [ARCHITECTURE_NAME]


def load_pointer_head(
    checkpoint: Checkpoint, target_name: str, target: Model, threads: int | None
) -> PointerHead:
    """The head may be the default drafter, so it is packed: a later start imports no torch."""
    architecture = target.architecture
    with translate_type_errors(checkpoint.name):
        config = _read_config(checkpoint, target_name, architecture)
    backend = CpuBackend(StateLayout(()), _WEIGHT_FORMAT, "float32", threads)
    read_weights = partial(_read_weights, checkpoint, config, architecture, backend)
    if architecture.vocabulary_size * config.state_size < _MIN_PACKED_TABLE_SIZE:
        return PointerHead(config, read_weights(), backend, target)
    description = checkpoint.describe_source()
    description |= {"weights": _WEIGHT_FORMAT, "role": "head", "isa": select_default_isa().name}
    with PackedModelCache(
        description, partial(compute_source_key, checkpoint)
    ).lock_entry() as entry:
        weights = entry.content
        if weights is None:
            weights = read_weights()
            entry.write(weights)
    return PointerHead(config, weights, backend, target)


def _read_config(checkpoint: Checkpoint, target_name: str, target: Architecture) -> PointerConfig:
    settings = checkpoint.read_json("config.json")
    label = f"{checkpoint.name}: config.json"
    if settings.get("format_version") != FORMAT_VERSION:
        version = settings.get("format_version")
        supported = f"this release reads only {FORMAT_VERSION}"
        raise ModelError(f"{label}: format_version={version!r:.40} is unsupported; {supported}")
    sizes: dict[str, Any] = {
        field.name: settings.get(field.name) for field in fields(PointerConfig)
    }
    layers = sizes.pop("feature_layers")
    for key, size in sizes.items():
        if type(size) is not int or size < 1:
            raise ModelError(f"{label}: {key} must be a positive integer, not {size!r:.40}")
    check_target_sizes(
        checkpoint.name,
        settings,
        settings.get("vocab_size"),
        settings.get("hidden_size"),
        (target_name, target),
    )
    is_list = isinstance(layers, list) and len(layers) > 0
    if not is_list or not all(type(x) is int and 0 <= x <= len(target.layers) for x in layers):
        expected = f"a list of integers from 0 to {len(target.layers)}"
        raise ModelError(f"{label}: feature_layers must be {expected}, not {layers!r:.40}")
    return PointerConfig(feature_layers=layers, **sizes)


def _read_weights(
    checkpoint: Checkpoint, config: PointerConfig, target: Architecture, backend: CpuBackend
) -> PointerWeights:
    tensors = checkpoint.read_all_tensors()
    feature_size = target.hidden_size * len(config.feature_layers)
    state_size = config.state_size
    context_size = state_size + config.key_size
    projection_size = config.key_size + PATTERN_COUNT + state_size

    def read_tensor(name: str, *shape: int) -> "torch.Tensor":
        tensor = tensors.read(name, *shape)
        if not tensor.sum(dtype=torch.float32).isfinite():
            raise ModelError(f"{tensors.name}: {name} has values that are not finite")
        return tensor

    def load_linear(name: str, *shape: int, has_bias: bool = False) -> Weight:
        biases = [read_tensor(f"{name}.bias", shape[0])] if has_bias else None
        return backend.load_linear(Linear([read_tensor(f"{name}.weight", *shape)], biases))

    def load_mlp(name: str) -> tuple[Weight, Weight]:
        size = config.intermediate_size
        parts = read_tensor(f"{name}.gate_up.weight", 2 * size, state_size).chunk(2)
        gate_up = backend.load_linear(Linear(parts, activation="silu", gated=True))
        return gate_up, load_linear(f"{name}.down", state_size, size)

    token_map = read_token_ids(tensors, "ids", target.vocabulary_size)
    if len(token_map) != config.draft_vocab_size:
        raise ModelError(f"{tensors.name}: ids must have draft_vocab_size entries")
    weights = PointerWeights(
        token_map=token_map,
        token_table=read_tensor("token_table", target.vocabulary_size, context_size).half().numpy(),
        feature_mean=read_tensor("feature_mean", feature_size).float().numpy(),
        feature_scale=read_tensor("feature_scale", feature_size).float().numpy(),
        norm=backend.load_norm(Norm(torch.ones(state_size), NORM_EPSILON)),
        mlps=[load_mlp(f"layers.{index}") for index in range(config.num_hidden_layers)],
        output=load_linear("output", config.output_size, state_size),
        projection=load_linear("projection", projection_size, state_size, has_bias=True),
        lm_head=load_linear("lm_head", len(token_map) + 1, config.output_size, has_bias=True),
        step_bytes=backend.nbytes,  # Evaluated before `context` is loaded.
        context=load_linear("context", context_size, feature_size),
    )
    reject_unused_tensors(checkpoint.name, tensors.unread_names)
    return weights
