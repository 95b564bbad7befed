"""Pointer heads with random weights."""

import json

import torch
from safetensors.torch import save_file

STATE_SIZE = 64
KEY_SIZE = 16


def save_pointer_head(directory, target, **overrides):
    """`target` is a transformers config. Returns the tensors."""
    generator = torch.Generator().manual_seed(0)
    feature_layers = sorted({1, target.num_hidden_layers})
    feature_size = len(feature_layers) * target.hidden_size
    draft_size = target.vocab_size // 2
    projection_size = KEY_SIZE + 21 + STATE_SIZE
    shapes = {
        "context.weight": (STATE_SIZE + KEY_SIZE, feature_size),
        "layers.0.gate_up.weight": (256, STATE_SIZE),
        "layers.0.down.weight": (STATE_SIZE, 128),
        "output.weight": (32, STATE_SIZE),
        "projection.weight": (projection_size, STATE_SIZE),
        "lm_head.weight": (draft_size + 1, 32),
    }
    tensors = {
        name: 0.5 * torch.randn(shape, generator=generator) / shape[1] ** 0.5
        for name, shape in shapes.items()
    }
    for name, shape in {
        "token_table": (target.vocab_size, STATE_SIZE + KEY_SIZE),
        "feature_mean": (feature_size,),
        "feature_scale": (feature_size,),
        "projection.bias": (projection_size,),
        "lm_head.bias": (draft_size + 1,),
    }.items():
        tensors[name] = 0.5 * torch.randn(shape, generator=generator)
    tensors["ids"] = torch.randperm(target.vocab_size, generator=generator)[:draft_size]
    config = {
        "architectures": ["ForerunPointerHead"],
        "format_version": 1,
        "hidden_size": target.hidden_size,
        "vocab_size": target.vocab_size,
        "feature_layers": feature_layers,
        "draft_vocab_size": draft_size,
        "state_size": STATE_SIZE,
        "intermediate_size": 128,
        "num_hidden_layers": 1,
        "output_size": 32,
        "key_size": KEY_SIZE,
    }
    directory.mkdir(parents=True)
    (directory / "config.json").write_text(json.dumps(config | overrides))
    save_file(tensors, directory / "model.safetensors")
    return tensors
