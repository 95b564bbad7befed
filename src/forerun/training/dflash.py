"""Distills the target's distributions into a DFlash head of one layer."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from forerun.backends.base import Attention, SequenceMetadata
from forerun.backends.torch.backend import TorchBackend
from forerun.backends.torch.ops import TorchOps
from forerun.models.architecture import Architecture
from forerun.models.dflash import DFlashNetwork
from forerun.models.dflash_config import read_dflash_config
from forerun.training.corpus import TrainingSequence
from forerun.training.head_config import (
    PUBLISHED_FILE_NAMES,
    create_transformer_config,
    export_published_files,
    to_published_layout,
)
from forerun.training.linalg import compute_channel_rms, sample_matrix
from forerun.training.teacher import Teacher, TensorDict
from forerun.weights.tensors import InMemoryTensors

_BLOCK_SIZE = 8
_DRAFT_VOCABULARY_SIZE = 8192
_TOKENS_PER_ANCHOR = 6
_LOSS_DECAY = 0.7  # Factor on the loss for each row of a block after the first.
_INITIAL_LOGIT_RMS = 2.0


class DFlashLearner:
    """Weights have their published names. Those that start with "fixed." are frozen."""

    file_names = PUBLISHED_FILE_NAMES
    learning_rate = 0.02
    generation_time_fraction = 0.45

    def __init__(self, model_name: str, target: Architecture) -> None:
        layer_count = len(target.layers)
        self.feature_layers: tuple[int, ...] = (max(layer_count * 3 // 4, 1), layer_count)
        self._config_json: dict[str, Any] = create_transformer_config(model_name, target) | {
            "architectures": ["DFlashDraftModel"],
            "model_type": "qwen3",
            "block_size": _BLOCK_SIZE,
            "dflash_config": {
                "mask_token_id": target.vocabulary_size - 1,
                "target_layer_ids": [layer - 1 for layer in self.feature_layers],
            },
            "draft_vocab_size": min(_DRAFT_VOCABULARY_SIZE, target.vocabulary_size),
        }
        tensor_names = ["layers.0.self_attn.q_norm.weight"]
        self._config = read_dflash_config(
            model_name, self._config_json, tensor_names, (model_name, target)
        )

    def initialize_weights(self, teacher: Teacher, batch: Sequence[TrainingSequence]) -> TensorDict:
        hidden_size = self._config_json["hidden_size"]
        head_dim = self._config_json["head_dim"]
        attention_size = self._config_json["num_attention_heads"] * head_dim
        intermediate_size = self._config_json["intermediate_size"]
        features = torch.cat([sequence.hidden_states for sequence in batch]).flatten(1)
        weights = {"fc.weight": sample_matrix(hidden_size, features.shape[1])}
        for name, matrix in {
            **{f"self_attn.{x}_proj": sample_matrix(attention_size, hidden_size) for x in "qkv"},
            "self_attn.o_proj": 0.1 * sample_matrix(hidden_size, attention_size),
            "self_attn.q_norm": torch.ones(head_dim),
            "self_attn.k_norm": torch.ones(head_dim),
            "mlp.gate_proj": sample_matrix(intermediate_size, hidden_size),
            "mlp.up_proj": sample_matrix(intermediate_size, hidden_size),
            "mlp.down_proj": 0.1 * sample_matrix(hidden_size, intermediate_size),
            "input_layernorm": torch.ones(hidden_size),
            "post_attention_layernorm": torch.ones(hidden_size),
        }.items():
            weights[f"layers.0.{name}.weight"] = matrix
        for name in ("hidden_norm", "norm"):
            weights[f"{name}.weight"] = torch.ones(hidden_size)
        token_map = teacher.tokens_by_frequency[: self._config.draft_vocabulary_size].sort().values
        lm_head = teacher.compute_centered_head(token_map)
        weights["fixed.ids"] = token_map
        weights["fixed.head"] = lm_head * _INITIAL_LOGIT_RMS / lm_head.norm(dim=1).mean()
        weights["fixed.sizes"] = compute_channel_rms(features)
        return {name: tensor.to(token_map.device) for name, tensor in weights.items()}

    def compute_loss(
        self,
        teacher: Teacher,
        weights: TensorDict,
        batch: Sequence[TrainingSequence],
        progress: float,
    ) -> torch.Tensor:
        logits, label_indices, is_valid = self._compute_blocks(teacher, weights, batch)
        tokens = torch.cat([sequence.label_tokens for sequence in batch])[label_indices]
        probabilities = torch.cat([sequence.label_probabilities for sequence in batch])
        token_map = weights["fixed.ids"]
        columns = torch.searchsorted(token_map, tokens).clamp(max=len(token_map) - 1)
        labels = probabilities[label_indices] * (token_map[columns] == tokens)
        losses = -(labels * logits.log_softmax(2).gather(2, columns)).sum(2)
        row_weights = _LOSS_DECAY ** torch.arange(_BLOCK_SIZE - 1, device=logits.device)
        return (losses * is_valid * row_weights).sum(1).mean()

    def compute_matches(
        self, teacher: Teacher, weights: TensorDict, batch: Sequence[TrainingSequence]
    ) -> torch.Tensor:
        """Whether a block's first and second tokens are the target's argmax: bool [blocks, 2]."""
        logits, label_indices, is_valid = self._compute_blocks(teacher, weights, batch)
        target_tokens = torch.cat([sequence.label_tokens[:, 0] for sequence in batch])
        matches = weights["fixed.ids"][logits.argmax(2)] == target_tokens[label_indices]
        return matches[is_valid[:, :2].all(1), :2]

    def export_files(
        self, teacher: Teacher, weights: TensorDict, _: Sequence[TrainingSequence]
    ) -> dict[str, bytes]:
        return export_published_files(weights, self._config_json, len(teacher.lm_head))

    def _compute_blocks(
        self, teacher: Teacher, weights: TensorDict, batch: Sequence[TrainingSequence]
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Run blocks from random anchors. Each result starts with [anchors, block size - 1].

        They are the logits, the index in `batch` of each row's label, and whether it has one.
        """
        device = teacher.lm_head.device
        backend = TorchBackend(self._config.architecture.layer_states, torch.float32, device)
        tensors = InMemoryTensors("", to_published_layout(weights))
        network = DFlashNetwork(self._config, tensors, backend)
        token_ids = torch.cat([sequence.token_ids for sequence in batch])
        has_label = torch.cat([sequence.label_probabilities[:, 0] > 0 for sequence in batch])
        positions = torch.cat([torch.arange(len(x.token_ids), device=device) for x in batch])
        indices = torch.arange(len(positions), device=device)
        anchors = indices[has_label][torch.randperm(int(has_label.sum()))]
        anchors = anchors[: 1 + len(anchors) // _TOKENS_PER_ANCHOR]
        block_offsets = torch.arange(_BLOCK_SIZE, device=device)
        block_tokens = token_ids[anchors, None].where(
            block_offsets == 0, self._config.mask_token_id
        )
        block_positions = positions[anchors, None] + block_offsets

        # A block sees its sequence before the anchor, and itself.
        sequence_starts = (indices - positions)[anchors, None]
        sees_context = (sequence_starts <= indices) & (indices < anchors[:, None])
        sees_block = (anchors[:, None] == anchors).repeat_interleave(_BLOCK_SIZE, 1)
        mask = torch.cat([sees_context, sees_block], 1).repeat_interleave(_BLOCK_SIZE, 0)
        kv_parts: list[tuple[torch.Tensor, torch.Tensor]] = []
        features = torch.cat([sequence.hidden_states for sequence in batch]).flatten(1)
        network.write_context(_BlockOps(token_ids, positions, kv_parts, mask), features)
        ops = _BlockOps(block_tokens.flatten(), block_positions.flatten(), kv_parts, mask)
        x = ops.embed(teacher.embedding, scale=teacher.architecture.embedding_scale)
        x = ops.norm(network.run_layers(ops, x), network.final_norm)
        logits = x.unflatten(0, (-1, _BLOCK_SIZE))[:, 1:] @ weights["fixed.head"].T

        label_indices = (anchors[:, None] + block_offsets[:-1]).clamp(max=len(indices) - 1)
        is_in_sequence = positions[label_indices] == block_positions[:, :-1]
        return logits, label_indices, is_in_sequence & has_label[label_indices]


class _BlockOps(TorchOps):
    """Appends keys and values to `kv_parts`, and attends to all of them under `mask`."""

    def __init__(
        self,
        tokens: torch.Tensor,
        positions: torch.Tensor,
        kv_parts: list[tuple[torch.Tensor, torch.Tensor]],
        mask: torch.Tensor,
    ) -> None:
        metadata = SequenceMetadata(None, 0, tokens.tolist(), positions.tolist(), np.empty(0))  # type: ignore[arg-type]
        super().__init__([metadata], mask.device)
        self._kv_parts = kv_parts
        self._mask = mask

    def write_kv_cache(self, qkv: torch.Tensor, attention: Attention) -> torch.Tensor:
        if attention.shares_kv:
            return self.extract_queries(qkv, attention)
        self._kv_parts.append(self.extract_keys_and_values(qkv, attention))
        return qkv

    def attention(self, queries: torch.Tensor, attention: Attention) -> torch.Tensor:
        keys, values = map(torch.cat, zip(*self._kv_parts, strict=True))
        q, k, v = (tensor.transpose(0, 1)[None] for tensor in (queries, keys, values))
        output = functional.scaled_dot_product_attention(q, k, v, self._mask, scale=attention.scale)
        return output[0].transpose(0, 1).flatten(1)
