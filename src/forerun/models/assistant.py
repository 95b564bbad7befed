"""Gemma 4's assistant: a few Gemma 4 layers that read the target's KV cache, and have none.

x = pre_projection([the target's embedding of the token, s])
y = rms_norm(layers(x)); each layer attends to the target's last KV of its layer type
logits = lm_head(y), for the tokens of the top clusters if the embeddings are ordered

s is the target's last state after its final norm, or post_projection(y) of a draft token's parent.
Every query has the position of the target's last cached token.
"""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np

from forerun.backends.base import Array, Linear, Logits, Ops, Rows, SequenceMetadata
from forerun.errors import ModelError
from forerun.layers.attention import SelfAttentionConfig
from forerun.models.architecture import Architecture
from forerun.models.families import build_architecture, gemma4
from forerun.models.head_tensors import reject_unused_head_tensors
from forerun.models.model import Model
from forerun.models.weight_reader import WeightReader
from forerun.weights.tensors import InMemoryTensors

_ORDERING_TENSOR = "masked_embedding.token_ordering"


def is_assistant_type(model_type: object) -> bool:
    return model_type in ("gemma4_assistant", "gemma4_unified_assistant")


class AssistantHead:
    def __init__(self, config: Any, tensors: InMemoryTensors, target: Model) -> None:
        """`config` is transformers' `Gemma4AssistantConfig`."""
        architecture = _translate_config(tensors.name, config, target.architecture)
        hidden_size = architecture.hidden_size
        target_size = target.architecture.hidden_size
        self.backend = backend = target.backend.create_head_backend(target.backend.layout)
        self._target = target

        def load_matrix(name: str, *shape: int, part_count: int = 1) -> list[Any]:
            parts = tensors.read(f"{name}.weight", *shape).chunk(part_count, dim=1)
            return [backend.load_linear(Linear([part], sensitive=True)) for part in parts]

        self._token_projection, self._state_projection = load_matrix(
            "pre_projection", hidden_size, 2 * target_size, part_count=2
        )
        [self._post_projection] = load_matrix("post_projection", target_size, hidden_size)
        reader = WeightReader(architecture, tensors)
        self._layers = [
            reader.load_layer(index, backend, sensitive=True)
            for index in range(len(architecture.layers))
        ]
        self._final_norm = reader.load_final_norm(backend)
        self._lm_head = reader.load_head(backend, None, sensitive=False)
        self._clusters = None  # [clusters, tokens in each]
        if config.use_ordered_embeddings:
            self._clusters = _read_clusters(tensors, config, architecture.vocabulary_size)
            self._top_cluster_count = config.centroid_intermediate_top_k
            shape = config.num_centroids, hidden_size
            [self._centroids] = load_matrix("masked_embedding.centroids", *shape)
        reject_unused_head_tensors(tensors)
        self.nbytes = backend.nbytes
        self._program = backend.compile(self._run_rows, target_size)
        self._norm_program = backend.compile(self._normalize_features, target_size)
        self.feature_layer = len(target.layers)
        target.feature_layers.add(self.feature_layer)

    def compute_root_state(self, features: Array) -> Array:
        """Return s from one row of the target's hidden states at `feature_layer`."""
        return self.backend.concatenate(self._norm_program((), features))

    def forward(
        self, rows: Sequence[SequenceMetadata], states: Sequence[Array]
    ) -> tuple[Array, Logits]:
        """Run one pass over `rows`, each with its s. Returns their children's s, and the logits."""
        backend = self.backend
        next_states, logits, *cluster_logits = self._program(rows, backend.concatenate(states))
        logits = logits[:, : self._target.vocabulary_size]
        if cluster_logits:
            logits = self._mask_logits(*map(backend.to_numpy, (logits, *cluster_logits)))
        else:
            logits = backend.as_logits(backend.concatenate([logits]))
        return backend.concatenate([next_states]), logits

    def _mask_logits(self, logits: np.ndarray, cluster_logits: np.ndarray) -> np.ndarray:
        assert self._clusters is not None
        count = self._top_cluster_count
        top_clusters = np.argpartition(cluster_logits, -count)[:, -count:]
        tokens = self._clusters[top_clusters].reshape(len(logits), -1)
        masked_logits = np.full(logits.shape, -np.inf, np.float32)
        np.put_along_axis(masked_logits, tokens, np.take_along_axis(logits, tokens, 1), 1)
        return masked_logits

    def _normalize_features(self, ops: Ops, features: Rows) -> list[Rows]:
        return [ops.norm(features, self._target.weights.final_norm)]

    def _run_rows(self, ops: Ops, states: Rows) -> list[Rows]:
        target = self._target
        tokens = ops.embed(target.weights.embedding, scale=target.architecture.embedding_scale)
        x = ops.linear(tokens, self._token_projection)
        x = ops.linear(states, self._state_projection, residual=x)
        for layer in self._layers:
            x = layer.forward(ops, x)
        y = ops.norm(x, self._final_norm)
        outputs = [ops.linear(y, self._post_projection), ops.linear(y, self._lm_head)]
        return outputs if self._clusters is None else [*outputs, ops.linear(y, self._centroids)]


def _translate_config(name: str, config: Any, target: Architecture) -> Architecture:
    if config.model_type != "gemma4_assistant":
        raise ModelError(f"{name}: the model type {config.model_type!r} is not implemented")
    if target.layer_class is not gemma4.DecoderLayer:
        raise ModelError(f"{name} is a Gemma 4 assistant, but the target is of another family")
    if config.text_config is None:
        raise ModelError(f"{name}: config.json has no text_config")
    text_config = copy.deepcopy(config.text_config)
    text_config.num_kv_shared_layers = 0  # The owners are the target's layers, found below.
    architecture = build_architecture(name, text_config)
    sizes = {
        "backbone_hidden_size": (config.backbone_hidden_size, target.hidden_size),
        "vocab_size": (architecture.vocabulary_size, target.vocabulary_size),
    }
    for key, (size, target_size) in sizes.items():
        if size != target_size:
            raise ModelError(f"{name} has {key}={size}, but the target needs {target_size}")
    owners = {spec: index for index, spec in enumerate(target.layer_states.specs)}
    layers = []
    for layer in architecture.layers:
        attention = cast(SelfAttentionConfig, layer.attention)
        if attention.kv_spec not in owners:
            raise ModelError(f"{name} reads {attention.kv_spec}, which the target doesn't have")
        attention = replace(attention, kv_layer_index=owners[attention.kv_spec])
        layers.append(replace(layer, attention=attention))
    return replace(architecture, layers=tuple(layers), tied=config.tie_word_embeddings)


def _read_clusters(tensors: InMemoryTensors, config: Any, vocabulary_size: int) -> np.ndarray:
    cluster_count = config.num_centroids
    if not 0 < config.centroid_intermediate_top_k <= cluster_count:
        expected = f"from 1 to num_centroids={cluster_count}"
        raise ModelError(f"{tensors.name}: centroid_intermediate_top_k must be {expected}")
    tensors.unread_names.discard(_ORDERING_TENSOR)
    stored = tensors.tensors.get(_ORDERING_TENSOR)
    token_ids = np.zeros(0) if stored is None else stored.long().cpu().numpy()
    is_in_range = ((token_ids >= 0) & (token_ids < vocabulary_size)).all()
    if token_ids.shape != (vocabulary_size,) or vocabulary_size % cluster_count or not is_in_range:
        expected = f"{vocabulary_size} token ids in {cluster_count} equal clusters"
        raise ModelError(f"{tensors.name}: {_ORDERING_TENSOR} must hold {expected}")
    return token_ids.reshape(cluster_count, -1).copy()
