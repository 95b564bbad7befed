"""Distills the target's distributions into an EAGLE-3 head, unrolled over its own hidden states."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from forerun.backends.base import Attention, SequenceMetadata
from forerun.backends.torch.backend import TorchBackend
from forerun.backends.torch.ops import TorchOps
from forerun.models.architecture import Architecture
from forerun.models.eagle import EagleNetwork, normalize_tensor_names
from forerun.models.eagle_config import get_default_feature_layers, read_config
from forerun.models.model import Weights
from forerun.training.corpus import TrainingSequence
from forerun.training.eagle_initialization import create_initial_weights
from forerun.training.head_config import (
    PUBLISHED_FILE_NAMES,
    create_transformer_config,
    export_published_files,
    to_published_layout,
)
from forerun.training.teacher import Teacher, TensorDict
from forerun.weights.tensors import InMemoryTensors

_LOSS_DECAY = 0.8  # Factor on the loss for each unrolled step after the first.
_FREQUENT_TOKEN_COUNT = 1024  # The most frequent tokens, scored in every batch.
_RANDOM_TOKEN_COUNT = 384  # Further tokens, sampled for each batch.
_MAX_POSITION_GAP = 1024  # Positions skipped before a completion, to simulate long prompts.


class EagleLearner:
    """Weights have their published names. Those that start with "fixed." are frozen."""

    file_names = PUBLISHED_FILE_NAMES
    learning_rate = 0.02
    generation_time_fraction = 0.45

    def __init__(self, model_name: str, target: Architecture) -> None:
        layer_count = len(target.layers)
        if layer_count < 3:
            raise ValueError(f"EAGLE-3 needs a model with at least 3 layers, not {layer_count}")
        self.feature_layers = (*get_default_feature_layers(layer_count), layer_count)
        self._config_json: dict[str, Any] = create_transformer_config(model_name, target) | {
            "architectures": ["LlamaForCausalLMEagle3"],
            "model_type": "llama",
            "draft_vocab_size": min(
                max(target.vocabulary_size // 3, 8192), 32000, target.vocabulary_size
            ),
        }
        tensor_names = ["layers.0.hidden_norm.weight"]
        self._config = read_config(
            model_name, self._config_json, tensor_names, (model_name, target)
        )

    def initialize_weights(self, teacher: Teacher, batch: Sequence[TrainingSequence]) -> TensorDict:
        return create_initial_weights(self._config, teacher, batch)

    def compute_loss(
        self,
        teacher: Teacher,
        weights: TensorDict,
        batch: Sequence[TrainingSequence],
        progress: float,
    ) -> torch.Tensor:
        """Sampled softmax over the frequent tokens, the batch's tokens and some random ones.

        Matching the target on every subset of the vocabulary implies matching it on the whole.
        """
        token_map = weights["fixed.ids"]
        token_ids = torch.cat([sequence.token_ids for sequence in batch])
        frequent_tokens = teacher.tokens_by_frequency[:_FREQUENT_TOKEN_COUNT]
        is_scored = torch.isin(token_map, torch.cat([token_ids, frequent_tokens]))
        is_scored[torch.randint(len(token_map), (_RANDOM_TOKEN_COUNT,))] = True
        target_inputs = teacher.compute_head_inputs(batch)
        labels = teacher.compute_logits(target_inputs, token_map[is_scored]).softmax(1)
        lm_head = weights["fixed.head"][is_scored]
        total_loss = torch.zeros((), device=token_ids.device)
        # Later steps cost as much as the first and learn little until it is accurate.
        step_count = 1 + int(min(progress, 0.99) * (3 if token_ids.is_cpu else 7))
        steps = self._unroll_steps(teacher, weights, batch, step_count)
        for step, (head_inputs, label_indices, is_valid) in enumerate(steps):
            losses = functional.cross_entropy(
                head_inputs @ lm_head.T, labels[label_indices], reduction="none"
            )
            total_loss = total_loss + _LOSS_DECAY**step * (losses * is_valid).mean()
        return total_loss

    def compute_matches(
        self, teacher: Teacher, weights: TensorDict, batch: Sequence[TrainingSequence]
    ) -> torch.Tensor:
        """Whether the first and second draft tokens are the target's argmax: bool [tokens, 2]."""
        target_tokens = teacher.compute_argmax_tokens(batch)
        completion_masks = [
            torch.arange(len(sequence.token_ids)) >= sequence.completion_start for sequence in batch
        ]
        mask = torch.cat(completion_masks).to(target_tokens.device)
        matches = []
        for head_inputs, label_indices, is_valid in self._unroll_steps(teacher, weights, batch, 2):
            draft_tokens = weights["fixed.ids"][(head_inputs @ weights["fixed.head"].T).argmax(1)]
            matches.append(draft_tokens == target_tokens[label_indices])
            mask = mask & is_valid
        return torch.stack(matches, 1)[mask]

    def export_files(
        self, teacher: Teacher, weights: TensorDict, _: Sequence[TrainingSequence]
    ) -> dict[str, bytes]:
        return export_published_files(weights, self._config_json, len(teacher.lm_head))

    def _unroll_steps(
        self,
        teacher: Teacher,
        weights: TensorDict,
        batch: Sequence[TrainingSequence],
        step_count: int,
    ) -> Iterator[tuple[torch.Tensor, ...]]:
        """Yield three tensors for each draft step, each with a row per token of `batch`.

        They are the LM head's input, the index of the token whose target distribution is the label,
        and whether that label is valid, which needs the sequence to extend that far.
        """
        device = teacher.lm_head.device
        backend = TorchBackend(self._config.architecture.layer_states, torch.float32, device)
        target_weights = Weights(teacher.embedding, None, (), None, None)
        tensors = normalize_tensor_names(InMemoryTensors("", to_published_layout(weights)))
        network = EagleNetwork(self._config, tensors, backend, target_weights)

        lengths = [len(sequence.token_ids) for sequence in batch]
        token_ids = torch.cat([sequence.token_ids for sequence in batch])
        offsets = np.concatenate([np.arange(length) for length in lengths])
        remaining_counts = np.repeat(lengths, lengths) - 1 - offsets
        gaps = torch.randint(-_MAX_POSITION_GAP, _MAX_POSITION_GAP, (len(batch),)).clamp(min=0)
        gaps = gaps * torch.is_grad_enabled()  # Evaluation uses the true positions.
        gap_offsets = [sequence.completion_start - 8 for sequence in batch]
        is_after_gap = offsets >= np.repeat(gap_offsets, lengths)
        positions = offsets + is_after_gap * np.repeat(gaps.numpy(), lengths)

        kv_by_step: list[tuple[torch.Tensor, torch.Tensor]] = []
        hidden_states = torch.cat([sequence.hidden_states[:, :-1] for sequence in batch]).flatten(1)
        for step in range(step_count):
            shifts = np.minimum(remaining_counts, step + 1)
            label_indices = torch.from_numpy(np.arange(len(offsets)) + shifts).to(device)
            input_ids = token_ids[label_indices].tolist()
            metadata = SequenceMetadata(None, 0, input_ids, (positions + step).tolist(), offsets)  # type: ignore[arg-type]
            ops = _UnrolledOps(metadata, device, lengths, kv_by_step)
            hidden_states = network.forward(ops, [hidden_states], is_committed=step == 0)
            assert network.head_norm
            head_inputs = ops.norm(hidden_states, network.head_norm)
            is_valid = torch.from_numpy((remaining_counts > step) & (offsets > 0)).to(device)
            yield head_inputs, label_indices, is_valid


class _UnrolledOps(TorchOps):
    """Runs one draft step from every position in parallel.

    A position attends causally to the first step's keys, and to its own key from each later step.
    """

    def __init__(
        self,
        metadata: SequenceMetadata,
        device: torch.device,
        sequence_lengths: list[int],
        kv_by_step: list[tuple[torch.Tensor, torch.Tensor]],
    ) -> None:
        super().__init__([metadata], device)
        self._sequence_lengths = sequence_lengths
        self._kv_by_step = kv_by_step

    def write_kv_cache(self, qkv: torch.Tensor, attention: Attention) -> torch.Tensor:
        self._kv_by_step.append(self.extract_keys_and_values(qkv, attention))
        return self.extract_queries(qkv, attention)

    def attention(self, queries: torch.Tensor, attention: Attention) -> torch.Tensor:
        # [steps, tokens, heads, head_dim]
        all_keys, all_values = (torch.stack(parts) for parts in zip(*self._kv_by_step, strict=True))
        qkv_splits = [
            tensor.split(self._sequence_lengths, 1)
            for tensor in (queries[None], all_keys, all_values)
        ]
        later_step_count = len(self._kv_by_step) - 1
        outputs = []
        for sequence_qkv in zip(*qkv_splits, strict=True):
            q, k, v = (tensor.flatten(0, 1).transpose(0, 1)[None] for tensor in sequence_qkv)
            diagonal_mask = torch.eye(q.shape[2], dtype=torch.bool, device=q.device)
            causal_mask = torch.ones_like(diagonal_mask).tril()
            mask = torch.cat([causal_mask] + [diagonal_mask] * later_step_count, 1)
            output = functional.scaled_dot_product_attention(q, k, v, mask, scale=attention.scale)
            outputs.append(output[0].transpose(0, 1).flatten(1))
        return torch.cat(outputs)
