"""Trains compact exit heads.

Each head maps a layer's hidden states linearly to the target's final ones, and computes the logits
of the frequent tokens. One extra "other" logit represents the rest of the vocabulary.
"""

import json
import math
from collections.abc import Sequence

import torch
from safetensors.torch import save
from torch.nn import functional

from forerun.errors import UnsupportedModelError
from forerun.models.architecture import Architecture
from forerun.models.exit_heads import COMPACT_VERSION
from forerun.training.corpus import TrainingSequence, split_into_batches
from forerun.training.linalg import (
    compute_channel_rms,
    compute_principal_axes,
    fit_inlier_regression,
)
from forerun.training.teacher import Teacher, TensorDict
from forerun.weights.checkpoint import COMPACT_EXIT_HEAD_FILES, TWO_FILE_EXIT_HEAD_FILES
from forerun.weights.local_models import register_base_model

CONFIDENCE_THRESHOLD = 0.9
_HEAD_VOCABULARY_SIZE = 4096
_RARE_SAMPLE_COUNT = 1024  # Tokens sampled from the rest, to estimate their probability mass.

_HeadsByLayer = dict[int, tuple[torch.Tensor, torch.Tensor]]  # (weight, bias)


class ExitLearner:
    """Weights whose names start with "fixed." are frozen."""

    learning_rate = 0.004
    generation_time_fraction = 0.6

    def __init__(
        self, model_name: str, target: Architecture, layers: Sequence[int] | None, two_files: bool
    ) -> None:
        if target.layer_states.recurrent_bytes:
            raise UnsupportedModelError("early exit is not implemented for recurrent layers")
        layer_count = len(target.layers)
        default_layers = (max(layer_count * sixths // 6, 1) for sixths in (2, 4, 5))
        self._model_name = model_name
        self._layers = sorted(set(layers or default_layers))
        if not 0 < self._layers[0] <= self._layers[-1] < layer_count:
            raise ValueError(f"exit layers must be from 1 to {layer_count - 1}, not {self._layers}")
        self.feature_layers = (*self._layers, layer_count)
        self.file_names = (TWO_FILE_EXIT_HEAD_FILES if two_files else COMPACT_EXIT_HEAD_FILES)[::-1]

    def initialize_weights(self, teacher: Teacher, batch: Sequence[TrainingSequence]) -> TensorDict:
        ranked_tokens = teacher.tokens_by_frequency
        head_size = min(_HEAD_VOCABULARY_SIZE, len(ranked_tokens) - 1)
        token_map = ranked_tokens[:head_size].sort().values
        lm_head = teacher.compute_centered_head(token_map)
        axis_rms, axes = compute_principal_axes(lm_head)
        labels = teacher.compute_head_inputs(batch) @ axes * axis_rms
        scale = labels.square().mean().sqrt()
        hidden_states = torch.cat([sequence.hidden_states for sequence in batch])
        weights = {"fixed.ids": token_map, "fixed.head": lm_head @ axes / axis_rms * scale}
        for head_index, layer in enumerate(self._layers):
            channel_rms = compute_channel_rms(hidden_states[:, head_index])
            weights[f"fixed.{layer}.sizes"] = channel_rms
            inputs = hidden_states[:, head_index] / channel_rms
            weights[f"{layer}.map"] = fit_inlier_regression(inputs, labels / scale)
            weights[f"{layer}.other"] = torch.zeros_like(channel_rms)
            weights[f"{layer}.bias"] = torch.zeros(len(token_map) + 1, device=token_map.device)
        return weights

    def compute_loss(
        self,
        teacher: Teacher,
        weights: TensorDict,
        batch: Sequence[TrainingSequence],
        progress: float,
    ) -> torch.Tensor:
        token_map = weights["fixed.ids"]
        head_inputs = teacher.compute_head_inputs(batch)
        # The rare tokens in the batch hold much of the "other" mass, so they are scored exactly.
        # The remainder is estimated from a uniform sample.
        rare_tokens = teacher.tokens_by_frequency[len(token_map) :]
        is_seen = torch.isin(rare_tokens, torch.cat([sequence.token_ids for sequence in batch]))
        unseen_tokens = rare_tokens[~is_seen]
        sampled_tokens = unseen_tokens[torch.randperm(len(unseen_tokens))[:_RARE_SAMPLE_COUNT]]
        log_sample_weight = math.log(max(len(unseen_tokens), 1) / max(len(sampled_tokens), 1))
        seen_logits = teacher.compute_logits(head_inputs, rare_tokens[is_seen])
        sampled_logits = teacher.compute_logits(head_inputs, sampled_tokens) + log_sample_weight
        other_logit = torch.cat([seen_logits, sampled_logits], 1).logsumexp(1, keepdim=True)
        frequent_logits = teacher.compute_logits(head_inputs, token_map)
        labels = torch.cat([frequent_logits, other_logit], 1).softmax(1)
        total_loss = torch.zeros((), device=token_map.device)
        mask = _build_completion_mask(batch)
        for logits in self._compute_logits(weights, batch):
            total_loss = total_loss + functional.cross_entropy(logits[mask], labels[mask])
        return total_loss

    def compute_matches(
        self, teacher: Teacher, weights: TensorDict, batch: Sequence[TrainingSequence]
    ) -> torch.Tensor:
        """Whether each head's argmax is the target's: bool [completion tokens, heads]."""
        target_tokens = teacher.compute_argmax_tokens(batch)
        draft_tokens = [
            weights["fixed.ids"][logits[:, :-1].argmax(1)]
            for logits in self._compute_logits(weights, batch)
        ]
        matches = torch.stack(draft_tokens, 1) == target_tokens[:, None]
        return matches[_build_completion_mask(batch)]

    def export_files(
        self, teacher: Teacher, weights: TensorDict, sequences: Sequence[TrainingSequence]
    ) -> dict[str, bytes]:
        token_map = weights["fixed.ids"]
        vocabulary_size = len(teacher.lm_head)
        heads = {}
        logit_scales = self._calibrate_logit_scales(teacher, weights, sequences)
        for layer, logit_scale in zip(self._layers, logit_scales, strict=True):
            frequent_rows = weights["fixed.head"] @ weights[f"{layer}.map"]
            rows = torch.cat([frequent_rows, weights[f"{layer}.other"][None]])
            rows = rows / weights[f"fixed.{layer}.sizes"]
            heads[layer] = (logit_scale * rows, logit_scale * weights[f"{layer}.bias"])
        config = {
            "base_model": register_base_model(self._model_name),
            "confidence_threshold": CONFIDENCE_THRESHOLD,
        }
        weights_file, config_file = self.file_names
        if config_file == COMPACT_EXIT_HEAD_FILES[0]:
            config |= {"format_version": COMPACT_VERSION, "layers": self._layers}
            config |= {"vocab_size": vocabulary_size}
            tensors = _build_state_dict(heads) | {"ids": token_map}
        else:
            config |= {"num_layers_to_check": self._layers[-1], "dtype": "float32"}
            tensors = _build_state_dict(_expand_heads(heads, token_map, vocabulary_size))
        return {weights_file: save(tensors), config_file: json.dumps(config, indent=2).encode()}

    def _compute_logits(
        self, weights: TensorDict, batch: Sequence[TrainingSequence]
    ) -> list[torch.Tensor]:
        """For each head, [tokens, head vocabulary + 1]. The last column is the "other" logit."""
        hidden_states = torch.cat([sequence.hidden_states for sequence in batch])
        logits = []
        for head_index, layer in enumerate(self._layers):
            x = hidden_states[:, head_index] / weights[f"fixed.{layer}.sizes"]
            frequent_logits = x @ weights[f"{layer}.map"].T @ weights["fixed.head"].T
            other_logit = x @ weights[f"{layer}.other"][:, None]
            logits.append(torch.cat([frequent_logits, other_logit], 1) + weights[f"{layer}.bias"])
        return logits

    def _calibrate_logit_scales(
        self, teacher: Teacher, weights: TensorDict, sequences: Sequence[TrainingSequence]
    ) -> torch.Tensor:
        """Temperature scaling: for each head, the logit scale that minimizes the squared error of
        its confidence as a predictor of agreement with the target."""
        scales = torch.logspace(-0.3, 0.5, 17)
        errors = torch.zeros(len(self._layers), len(scales))
        for batch in split_into_batches(sequences, 1024):
            matches = self.compute_matches(teacher, weights, batch).float()
            mask = _build_completion_mask(batch)
            for head_index, logits in enumerate(self._compute_logits(weights, batch)):
                for scale_index, scale in enumerate(scales.tolist()):
                    confidence = (scale * logits[mask]).softmax(1)[:, :-1].amax(1)
                    error = (confidence - matches[:, head_index]).square().sum()
                    errors[head_index, scale_index] += float(error)
        return scales[errors.argmin(1)].to(teacher.lm_head.device)


def _expand_heads(
    heads: _HeadsByLayer, token_map: torch.Tensor, vocabulary_size: int
) -> _HeadsByLayer:
    """Expand `heads` to the full vocabulary, and add all-zero heads for the layers in between."""
    other_index = len(token_map)
    row_indices = torch.full((vocabulary_size,), other_index, device=token_map.device)
    row_indices[token_map] = torch.arange(len(token_map), device=token_map.device)
    # The rare tokens share the "other" probability equally.
    bias_offsets = (row_indices == other_index) * math.log(vocabulary_size - len(token_map))
    expanded = {
        layer: (weight[row_indices], bias[row_indices] - bias_offsets)
        for layer, (weight, bias) in heads.items()
    }
    last_layer = max(expanded)
    weight, bias = expanded[last_layer]
    zero_head = (torch.zeros_like(weight), torch.zeros_like(bias))
    return dict.fromkeys(range(1, last_layer), zero_head) | expanded


def _build_state_dict(heads: _HeadsByLayer) -> TensorDict:
    """Weights are stored in bfloat16, which halves the time to read them."""
    tensors = {}
    for layer, (weight, bias) in heads.items():
        tensors[f"{layer - 1}.linear.weight"] = weight.detach().bfloat16().contiguous()
        tensors[f"{layer - 1}.linear.bias"] = bias.detach().clone()
    return tensors


def _build_completion_mask(batch: Sequence[TrainingSequence]) -> torch.Tensor:
    """The positions that predict completion tokens, except position 0, which is an outlier."""
    masks = [
        torch.arange(len(sequence.token_ids)) >= max(sequence.completion_start - 1, 1)
        for sequence in batch
    ]
    return torch.cat(masks).to(batch[0].token_ids.device)
