"""Heads that predict the next token from an early layer, and the two formats that store them.

The two-file format has a head over the whole vocabulary after each of the first N layers. The
compact one has heads after selected layers, over a token subset plus one class for the remainder.
"""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from forerun.backends.base import Array, Linear, Ops, Program, Rows
from forerun.errors import ModelError
from forerun.lazy import torch
from forerun.models.head_config import check_target
from forerun.models.head_tensors import read_token_ids
from forerun.models.model import Model
from forerun.numerics import compute_clipped_exp
from forerun.weights.checkpoint import (
    COMPACT_EXIT_HEAD_FILES,
    TWO_FILE_EXIT_HEAD_FILES,
    Checkpoint,
)
from forerun.weights.local_models import resolve_base_model
from forerun.weights.unused_tensors import reject_unused_tensors

COMPACT_VERSION = 1
_HEAD_TENSOR = re.compile(r"\d+\.linear\.(weight|bias)")


@dataclass(frozen=True)
class ExitHead:
    layer: int  # Number of layers that run before the head.
    compute_logits: Callable[[Array], np.ndarray]  # Takes hidden states, [rows, hidden_size].
    # The token id of each logit. The last entry is -1, the class of all other tokens.
    token_map: np.ndarray | None = None

    def compute_confidence(self, logits: np.ndarray) -> float:
        """Return the highest probability of any single token."""
        weights = compute_clipped_exp(logits - logits.max())
        return float((weights if self.token_map is None else weights[:-1]).max() / weights.sum())

    def expand_to_vocabulary(self, logits: np.ndarray, vocabulary_size: int) -> np.ndarray:
        """Return a logit for every token. Unmapped tokens share the last class's mass equally."""
        if self.token_map is None:
            return logits.copy()
        unmapped_count = vocabulary_size - len(logits) + 1
        expanded_logits = np.full(vocabulary_size, logits[-1] - math.log(unmapped_count), "f")
        expanded_logits[self.token_map[:-1]] = logits[:-1]
        return expanded_logits


def has_exit_heads(checkpoint: Checkpoint) -> bool:
    return checkpoint.has_file(COMPACT_EXIT_HEAD_FILES[0]) or checkpoint.has_file(
        TWO_FILE_EXIT_HEAD_FILES[0]
    )


def read_base_model(checkpoint: Checkpoint) -> str:
    return resolve_base_model(_read_base_model_name(checkpoint))


def _read_base_model_name(checkpoint: Checkpoint) -> str:
    return str(_read_setting(checkpoint, "base_model", "a Hub id or a directory", str, bool))


def create_shared_head(model: Model, layers: str) -> ExitHead:
    """Create an exit head from the model's final norm and LM head, as in LayerSkip."""
    if not layers.isdecimal() or not 0 < int(layers) < len(model.layers):
        raise ValueError(f"layers:E needs E from 1 to {len(model.layers) - 1}, not {layers!r}")
    return ExitHead(int(layers), model.project_logits_to_host)


def read_exit_heads(
    checkpoint: Checkpoint, target_name: str, model: Model
) -> tuple[list[ExitHead], float]:
    """Return the heads, sorted by layer, and their confidence threshold."""
    check_target(checkpoint.name, _read_base_model_name(checkpoint), target_name)
    valid_layers = range(1, len(model.layers) + 1)
    hidden_size = model.architecture.hidden_size
    threshold = _read_setting(
        checkpoint,
        "confidence_threshold",
        "a number above 0 and at most 1",
        Real,
        lambda x: 0 < x <= 1,
    )
    layer_requirement = f"within the model's {len(valid_layers)} layers"
    token_map = None
    if checkpoint.has_file(COMPACT_EXIT_HEAD_FILES[0]):
        version_requirement = f"{COMPACT_VERSION} for this release of Forerun"
        _read_setting(
            checkpoint, "format_version", version_requirement, int, COMPACT_VERSION.__eq__
        )
        layers = _read_setting(
            checkpoint,
            "layers",
            f"a list of integers {layer_requirement}",
            list,
            lambda x: all(type(layer) is int and layer in valid_layers for layer in x),
        )
        _read_setting(
            checkpoint, "vocab_size", f"{model.vocabulary_size}", int, model.vocabulary_size.__eq__
        )
        tensors = checkpoint.read_all_tensors(COMPACT_EXIT_HEAD_FILES[1])
        token_map = np.append(read_token_ids(tensors, "ids", model.vocabulary_size), np.int32(-1))
    else:
        head_count = _read_setting(
            checkpoint,
            "num_layers_to_check",
            f"an integer {layer_requirement}",
            int,
            valid_layers.count,
        )
        layers = valid_layers[:head_count]
        tensors = checkpoint.read_all_tensors(TWO_FILE_EXIT_HEAD_FILES[1])
    # A config may select only some of the stored heads.
    unused_names = [name for name in tensors.unread_names if not _HEAD_TENSOR.fullmatch(name)]
    reject_unused_tensors(checkpoint.name, unused_names)
    class_count = model.vocabulary_size if token_map is None else len(token_map)
    heads = []
    for layer in sorted(set(layers)):
        weight = tensors.read(f"{layer - 1}.linear.weight", class_count, hidden_size)
        bias = tensors.read(f"{layer - 1}.linear.bias", class_count)
        # An all-zero head is a placeholder, which is never confident.
        if bias.any() or weight.any():
            heads.append(
                ExitHead(layer, _create_logits_function(model, layer, weight, bias), token_map)
            )
    if not heads:
        raise ModelError(f"{checkpoint.name} has no exit head that isn't all zeros")
    return heads, float(threshold)


def _create_logits_function(
    model: Model, layer: int, weight: torch.Tensor, bias: torch.Tensor
) -> Callable[[Array], np.ndarray]:
    """Return a function that loads the head on first use, since drafting uses only one head."""

    @functools.cache
    def compile_program() -> Program:
        linear = model.backend.load_linear(Linear([weight], [bias], sensitive=True))
        input_norm = model.weights.final_norm if layer == len(model.layers) else None

        def run_head(ops: Ops, x: Rows) -> list[Rows]:
            return [ops.linear(x, linear, input_norm=input_norm)]

        return model.backend.compile(run_head, model.architecture.hidden_size)

    return lambda hidden_states: model.backend.to_numpy(compile_program()((), hidden_states)[0])


def _read_setting(
    checkpoint: Checkpoint,
    key: str,
    requirement: str,
    expected_type: Any,
    is_valid: Callable[[Any], object],
) -> Any:
    filename = (
        COMPACT_EXIT_HEAD_FILES[0]
        if checkpoint.has_file(COMPACT_EXIT_HEAD_FILES[0])
        else TWO_FILE_EXIT_HEAD_FILES[0]
    )
    value = checkpoint.read_json(filename).get(key)
    if not isinstance(value, expected_type) or isinstance(value, bool) or not is_valid(value):
        raise ModelError(
            f"{checkpoint.name}: {filename}: {key} must be {requirement}, not {value!r}"
        )
    return value
