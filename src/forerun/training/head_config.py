"""The config keys and tensors that several kinds of trained head share."""

import json
from typing import Any

import torch
from safetensors.torch import save

from forerun.layers.mlp import MLPConfig
from forerun.models.architecture import Architecture
from forerun.training.teacher import TensorDict
from forerun.weights.local_models import is_local_model

PUBLISHED_FILE_NAMES = ("model.safetensors", "config.json")


def describe_target(model_name: str, target: Architecture) -> dict[str, Any]:
    """The keys that a head is checked against when it is loaded. They hold no local path."""
    return {
        "base_model_name_or_path": None if is_local_model(model_name) else model_name,
        "num_target_layers": len(target.layers),
        "hidden_size": target.hidden_size,
        "vocab_size": target.vocabulary_size,
    }


def create_transformer_config(model_name: str, target: Architecture) -> dict[str, Any]:
    """The config of one Llama layer with the target's width."""
    hidden_size = target.hidden_size
    if hidden_size % 64 == 0 and hidden_size > 128:
        head_count = hidden_size // 64
    else:
        head_count = target.attention_configs[0].query_head_count
    mlp = target.layers[0].mlp
    intermediate_size = mlp.intermediate_size if isinstance(mlp, MLPConfig) else 3 * hidden_size
    return describe_target(model_name, target) | {
        "num_hidden_layers": 1,
        "intermediate_size": intermediate_size,
        "hidden_act": "silu",
        "num_attention_heads": head_count,
        "num_key_value_heads": head_count,
        "head_dim": hidden_size // head_count,
        "max_position_embeddings": target.context_length,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e6,
        "tie_word_embeddings": False,
        "torch_dtype": "bfloat16",
    }


def to_published_layout(weights: TensorDict) -> TensorDict:
    """Drop the frozen tensors, and fold the input normalization into fc.weight."""
    trainable = {name: tensor for name, tensor in weights.items() if not name.startswith("fixed.")}
    return trainable | {"fc.weight": weights["fc.weight"] / weights["fixed.sizes"]}


def export_published_files(
    weights: TensorDict, config_json: dict[str, Any], vocabulary_size: int
) -> dict[str, bytes]:
    """The files of an EAGLE-3 or DFlash head, by name."""
    tensors = to_published_layout(weights) | {"lm_head.weight": weights["fixed.head"]}
    tensors = {name: tensor.detach().bfloat16().contiguous() for name, tensor in tensors.items()}
    tensors |= _export_token_map(weights["fixed.ids"], vocabulary_size)
    weights_file, config_file = PUBLISHED_FILE_NAMES
    return {
        weights_file: save(tensors, {"format": "pt"}),
        config_file: json.dumps(config_json, indent=2).encode(),
    }


def _export_token_map(token_map: torch.Tensor, vocabulary_size: int) -> TensorDict:
    """The published tensors for a reduced vocabulary, from its ascending token ids."""
    device = token_map.device
    return {
        "d2t": token_map - torch.arange(len(token_map), device=device),
        "t2d": torch.isin(torch.arange(vocabulary_size, device=device), token_map),
    }
