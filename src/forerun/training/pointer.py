"""Distills the target's top tokens into a pointer head; `models/pointer.py` has its equations."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from typing import NamedTuple

import torch
from safetensors.torch import save
from torch.nn import functional

from forerun.models import pointer
from forerun.models.architecture import Architecture
from forerun.training.corpus import TrainingSequence
from forerun.training.head_config import PUBLISHED_FILE_NAMES, describe_target
from forerun.training.linalg import compute_channel_rms, sample_matrix
from forerun.training.teacher import Teacher, TensorDict

_STEP_COUNT = 3  # Draft steps that are unrolled.
_LOSS_DECAY = 0.8  # Factor on the loss for each step after the first.
# A later step runs for this fraction of the paths: the most probable, as a tree would hold.
_CONTINUED_FRACTION = 0.6
_LABEL_TEMPERATURE = 0.6  # Between greedy decoding and sampling.
_RARE_TOKEN_SHARE = 1e-3  # Of the probability of the class for the tokens outside the vocabulary.
_FEATURE_DROPOUT = 0.2  # A corpus is small, and is seen several times.
_QUERY_SCALE = 0.25
_LOGIT_SCALE = 0.125
# By match pattern. Odd ones match the last token.
_INITIAL_PATTERN_BIASES = (
    *(-7.0, -3, -6, -1, -6, -2, -4, 0, -6, -2, -5, 0, -4, -1, -3, 1),
    *(1.5, 2, 2, 2.5, 3),
)


class _Context(NamedTuple):
    """What the draft steps of one batch share. All but `lm_head` have a row for each token."""

    states: torch.Tensor
    keys: torch.Tensor
    token_states: torch.Tensor
    lm_head: torch.Tensor


class PointerLearner:
    """Weights whose names start with "fixed." are frozen.

    The token table and the LM head are linear maps of the target's, so that they generalize to
    tokens that a small corpus seldom has.
    """

    file_names = PUBLISHED_FILE_NAMES
    learning_rate = 0.02
    generation_time_fraction = 0.7

    def __init__(self, model_name: str, target: Architecture) -> None:
        layer_count = len(target.layers)
        self.feature_layers = tuple(
            sorted({max(layer_count * quarters // 4, 1) for quarters in (2, 3, 4)})
        )
        self._target_json = describe_target(model_name, target)
        state_size = min(384, target.hidden_size)
        self._config = pointer.PointerConfig(
            feature_layers=self.feature_layers,
            draft_vocab_size=min(4096, target.vocabulary_size - 1),
            state_size=state_size,
            intermediate_size=2 * state_size,
            num_hidden_layers=2,
            output_size=min(256, state_size),
            key_size=64,
        )

    def initialize_weights(self, teacher: Teacher, batch: Sequence[TrainingSequence]) -> TensorDict:
        config = self._config
        state_size = config.state_size
        hidden_size = teacher.architecture.hidden_size
        context_size = state_size + config.key_size
        token_map = teacher.tokens_by_frequency[: config.draft_vocab_size]
        features = torch.cat([x.hidden_states[x.completion_start :] for x in batch]).flatten(1)
        embeddings = teacher.embedding[token_map]
        lm_head = teacher.compute_centered_head(token_map)
        counts = teacher.token_counts + 0.1
        class_counts = torch.cat(
            [counts[token_map], (counts.sum() - counts[token_map].sum())[None]]
        )
        weights = {
            "fixed.ids": token_map,
            "fixed.feature_mean": features.mean(0),
            "fixed.feature_scale": 1 / compute_channel_rms(features - features.mean(0)),
            "fixed.embedding_mean": embeddings.mean(0),
            "fixed.embedding_scale": 1 / (embeddings - embeddings.mean(0)).std(),
            "fixed.head": functional.pad(lm_head / lm_head.std(), (0, 0, 0, 1)),
            "context": 0.7 * sample_matrix(context_size, features.shape[1]),
            "token_map": sample_matrix(context_size, hidden_size),
            "head_map": sample_matrix(config.output_size, hidden_size),
            "output": 0.3 * sample_matrix(sum(self._output_sizes), state_size),
            "next_state": 0.7 * sample_matrix(state_size, state_size),
            "logit_bias": (class_counts / class_counts.sum()).log(),
            "pattern_bias": torch.tensor(_INITIAL_PATTERN_BIASES),
        }
        for index in range(config.num_hidden_layers):
            size = config.intermediate_size
            weights[f"layers.{index}.gate_up.weight"] = sample_matrix(2 * size, state_size)
            weights[f"layers.{index}.down.weight"] = 0.3 * sample_matrix(state_size, size)
        return {name: tensor.to(token_map.device) for name, tensor in weights.items()}

    def compute_loss(
        self,
        teacher: Teacher,
        weights: TensorDict,
        batch: Sequence[TrainingSequence],
        progress: float,
    ) -> torch.Tensor:
        rows = _FlatBatch(batch, weights["fixed.ids"], len(teacher.lm_head))
        labels = functional.normalize(rows.label_probabilities ** (1 / _LABEL_TEMPERATURE), 1)
        context = self._encode_context(teacher, weights, rows)
        roots = (rows.has_label & (rows.positions > 0)).nonzero()[:, 0]
        loss_scale = 1 / max(len(roots), 1)
        states = context.states[roots - 1]
        path_logprobs = labels.new_zeros(len(roots))
        total_loss = labels.new_zeros(())
        for step in range(_STEP_COUNT):
            indices = roots + step
            states, probabilities = self._run_step(weights, context, rows, roots, step, states)
            tokens = torch.cat([rows.label_tokens[indices], rows.next_tokens[indices, None]], 1)
            logprobs = (rows.gather_probabilities(probabilities, tokens) + 1e-9).log()
            total_loss = total_loss - loss_scale * (logprobs[:, :-1] * labels[indices]).sum()
            loss_scale *= _LOSS_DECAY
            path_logprobs = path_logprobs + logprobs[:, -1].detach()
            kept = rows.has_next_label[indices].nonzero()[:, 0]
            order = path_logprobs[kept].argsort(descending=True)
            kept = kept[order[: int(_CONTINUED_FRACTION * len(roots))]]
            roots = roots[kept]
            path_logprobs = path_logprobs[kept]
            states = states[kept]
        return total_loss

    def compute_matches(
        self, teacher: Teacher, weights: TensorDict, batch: Sequence[TrainingSequence]
    ) -> torch.Tensor:
        """Whether the first and second draft tokens are the target's argmax: bool [tokens, 2]."""
        rows = _FlatBatch(batch, weights["fixed.ids"], len(teacher.lm_head))
        context = self._encode_context(teacher, weights, rows)
        roots = (rows.is_completion & rows.has_label & rows.has_next_label).nonzero()[:, 0]
        states = context.states[roots - 1]
        candidates = torch.cat([weights["fixed.ids"], rows.unique_tokens]).expand(len(roots), -1)
        matches = []
        for step in range(2):
            states, probabilities = self._run_step(weights, context, rows, roots, step, states)
            best_columns = rows.gather_probabilities(probabilities, candidates).argmax(1)
            matches.append(
                candidates[:1, best_columns].flatten() == rows.label_tokens[roots + step, 0]
            )
        return torch.stack(matches, 1)

    def export_files(
        self, teacher: Teacher, weights: TensorDict, _: Sequence[TrainingSequence]
    ) -> dict[str, bytes]:
        config = self._config
        output, query, patterns = weights["output"].split(self._output_sizes)
        projection_bias = (config.key_size, config.state_size)
        tensors = {name: tensor for name, tensor in weights.items() if name.startswith("layers.")}
        tensors |= {
            "feature_mean": weights["fixed.feature_mean"],
            "feature_scale": weights["fixed.feature_scale"],
            "context.weight": weights["context"],
            "token_table": _embed_tokens(weights, teacher.embedding),
            "output.weight": output,
            "projection.weight": torch.cat([_QUERY_SCALE * query, patterns, weights["next_state"]]),
            "projection.bias": functional.pad(weights["pattern_bias"], projection_bias),
            "lm_head.weight": _compute_lm_head(weights),
            "lm_head.bias": weights["logit_bias"],
        }
        # Vectors keep float32: a channel's mean may be far larger than its deviation.
        tensors = {name: x.bfloat16() if x.ndim == 2 else x for name, x in tensors.items()}
        tensors["ids"] = weights["fixed.ids"].clone()
        settings = {
            "architectures": [pointer.ARCHITECTURE_NAME],
            "format_version": pointer.FORMAT_VERSION,
        }
        settings |= self._target_json | asdict(config)
        weights_file, config_file = self.file_names
        return {weights_file: save(tensors), config_file: json.dumps(settings, indent=2).encode()}

    @property
    def _output_sizes(self) -> list[int]:
        return [self._config.output_size, self._config.key_size, pointer.PATTERN_COUNT]

    def _encode_context(
        self, teacher: Teacher, weights: TensorDict, rows: "_FlatBatch"
    ) -> _Context:
        sizes = [self._config.state_size, self._config.key_size]
        features = (rows.features - weights["fixed.feature_mean"]) * weights["fixed.feature_scale"]
        features = features.clamp(-pointer.FEATURE_LIMIT, pointer.FEATURE_LIMIT)
        features = functional.dropout(features, _FEATURE_DROPOUT, torch.is_grad_enabled())
        states, keys = (features @ weights["context"].T).split(sizes, 1)
        table = _embed_tokens(weights, teacher.embedding[rows.unique_tokens])
        token_states, token_keys = table[rows.unique_indices].split(sizes, 1)
        return _Context(
            states, keys + token_keys.roll(-1, 0), token_states, _compute_lm_head(weights)
        )

    def _run_step(
        self,
        weights: TensorDict,
        context: _Context,
        rows: "_FlatBatch",
        roots: torch.Tensor,
        step: int,
        states: torch.Tensor,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the normalized states, and the probabilities of the classes and positions."""
        if step:
            root_states = pointer.ROOT_STATE_GAIN * context.states[roots - 1]
            states = states @ weights["next_state"].T + root_states
        x = states + context.token_states[roots + step]
        for index in range(self._config.num_hidden_layers):
            gate, up = (_normalize(x) @ weights[f"layers.{index}.gate_up.weight"].T).chunk(2, 1)
            x = x + (functional.silu(gate) * up) @ weights[f"layers.{index}.down.weight"].T
        x = _normalize(x)
        outputs, queries, pattern_biases = (x @ weights["output"].T).split(self._output_sizes, 1)
        logits = functional.linear(outputs, context.lm_head, weights["logit_bias"])
        biases = (pattern_biases + weights["pattern_bias"]).gather(1, rows.patterns[roots + step])
        scores = _QUERY_SCALE * queries @ context.keys.T + biases
        indices = torch.arange(len(rows.positions), device=roots.device)
        sequence_starts = roots - rows.positions[roots]
        is_visible = (sequence_starts[:, None] <= indices) & (indices < roots[:, None])
        return x, torch.cat([logits, scores.where(is_visible, -torch.inf)], 1).softmax(1)


class _FlatBatch:
    """The sequences of a batch, concatenated. Tensors have a row for each token."""

    def __init__(
        self, batch: Sequence[TrainingSequence], token_map: torch.Tensor, vocabulary_size: int
    ) -> None:
        token_ids = torch.cat([sequence.token_ids for sequence in batch])
        create_range = partial(torch.arange, device=token_ids.device)
        self.features = torch.cat([sequence.hidden_states for sequence in batch]).flatten(1)
        self.label_tokens = torch.cat([sequence.label_tokens for sequence in batch])
        self.label_probabilities = torch.cat([sequence.label_probabilities for sequence in batch])
        self.positions = torch.cat([create_range(len(sequence.token_ids)) for sequence in batch])
        self.is_completion = torch.cat(
            [create_range(len(x.token_ids)) >= max(x.completion_start, 1) for x in batch]
        )
        self.next_tokens = token_ids.roll(-1)
        self.has_label = self.label_probabilities[:, 0] > 0
        self.has_next_label = (self.has_label & (self.positions > 0)).roll(-1)
        self.patterns = classify_matches(token_ids)
        self.unique_tokens, self.unique_indices = token_ids.unique(return_inverse=True)
        self._class_count = len(token_map) + 1
        # By token id, its index in `token_map` and in `unique_tokens`, or else their lengths.
        self._class_by_token = token_ids.new_full((vocabulary_size,), len(token_map))
        self._class_by_token[token_map] = create_range(len(token_map))
        self._unique_by_token = token_ids.new_full((vocabulary_size,), len(self.unique_tokens))
        self._unique_by_token[self.unique_tokens] = create_range(len(self.unique_tokens))

    def gather_probabilities(
        self, probabilities: torch.Tensor, tokens: torch.Tensor
    ) -> torch.Tensor:
        """For each of `tokens`, sum the probabilities of its class and of its predecessors."""
        by_class, by_position = probabilities.split([self._class_count, len(self.positions)], 1)
        by_token = by_position.new_zeros(len(tokens), len(self.unique_tokens) + 1).scatter_add(
            1, self.unique_indices.roll(-1).expand(len(tokens), -1), by_position
        )
        classes = self._class_by_token[tokens]
        shares = torch.where(classes == self._class_count - 1, _RARE_TOKEN_SHARE, 1.0)
        copied: torch.Tensor = by_token.gather(1, self._unique_by_token[tokens])
        return copied.addcmul(shares, by_class.gather(1, classes))


def classify_matches(token_ids: torch.Tensor) -> torch.Tensor:
    """Return [tokens, tokens]: the match pattern of each pair of positions."""
    padding = pointer.LONG_MATCH_LENGTHS[-1]
    is_equal = functional.pad((token_ids[:, None] == token_ids).byte(), (padding, 0, padding, 0))
    patterns = is_equal.new_zeros(len(token_ids), len(token_ids))
    is_full_match = torch.ones_like(patterns)
    for offset in range(padding):
        window = slice(padding - offset, len(is_equal) - offset)
        is_full_match &= is_equal[window, window]
        if offset < pointer.PATTERN_BIT_COUNT:
            patterns += is_equal[window, window] * 2**offset
        elif offset + 1 in pointer.LONG_MATCH_LENGTHS:
            patterns += is_full_match
    return patterns.long()


def _embed_tokens(weights: TensorDict, embeddings: torch.Tensor) -> torch.Tensor:
    centered = embeddings - weights["fixed.embedding_mean"]
    return centered @ weights["token_map"].T * weights["fixed.embedding_scale"]


def _compute_lm_head(weights: TensorDict) -> torch.Tensor:
    return weights["fixed.head"] @ weights["head_map"].T * _LOGIT_SCALE


def _normalize(x: torch.Tensor) -> torch.Tensor:
    return functional.rms_norm(x, x.shape[1:], eps=pointer.NORM_EPSILON)
