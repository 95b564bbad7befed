"""EAGLE heads, implemented over a backend's ops for both drafting and training.

A projection of two concatenated inputs is stored as two matrices, whose products are summed.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import NamedTuple, Protocol, cast

from forerun.backends.base import (
    Array,
    Backend,
    DeviceRows,
    Linear,
    Logits,
    Norm,
    Ops,
    Program,
    Rows,
    SequenceMetadata,
    Weight,
)
from forerun.errors import ModelError
from forerun.kv_cache.manager import KVCacheManager
from forerun.kv_cache.prefix_cache import PrefixCache
from forerun.kv_cache.sequence_cache import SequenceKVCache
from forerun.layers.attention import SelfAttention
from forerun.lazy import torch
from forerun.models.base import split_into_passes
from forerun.models.eagle_config import EagleConfig, read_config
from forerun.models.families import llama
from forerun.models.head_config import translate_type_errors
from forerun.models.head_tensors import read_token_ids, reject_unused_head_tensors
from forerun.models.model import Model, Weights, split_rows
from forerun.models.weight_reader import WeightReader
from forerun.weights.checkpoint import Checkpoint
from forerun.weights.tensors import InMemoryTensors, Tensors


class DraftNetwork(Protocol):
    """What `EagleHead` runs. See `EagleNetwork`."""

    head_norm: Weight | None
    shares_lm_head: bool

    def forward(self, ops: Ops, inputs: Sequence[Rows], is_committed: bool) -> Rows: ...

    def write_cache(self, ops: Ops, features: Sequence[Rows]) -> None: ...


class EagleNetwork:
    """A head's weights on a backend, and its forward computation."""

    def __init__(
        self, config: EagleConfig, tensors: InMemoryTensors, backend: Backend, target: Weights
    ) -> None:
        """`target` supplies the embedding if the head has none, and EAGLE-1's final norm."""
        self._config = config
        self._tensors = tensors
        self._backend = backend
        architecture = config.architecture
        hidden_size = architecture.hidden_size
        self._embedding = target.embedding
        if "embed_tokens.weight" in tensors or hidden_size != config.target_hidden_size:
            embedding = tensors.read(
                "embed_tokens.weight", architecture.vocabulary_size, hidden_size
            )
            self._embedding = backend.load_embedding(embedding)
        has_lm_head = "lm_head.weight" in tensors
        self.shares_lm_head = not has_lm_head and hidden_size == config.target_hidden_size
        self.head_norm: Weight | None = None  # The LM head's `input_norm`.
        # EAGLE-1's features are the target's last hidden states, after its final norm.
        self._feature_norm = None if config.is_eagle3 else target.final_norm
        replacements = (
            self._load_eagle3_weights() if config.is_eagle3 else self._load_eagle1_weights()
        )
        # With these replacements, the first layer loads as a standard decoder layer.
        layer_tensors = InMemoryTensors(tensors.name, tensors.tensors | replacements)
        reader = WeightReader(architecture, layer_tensors)
        self._layers = [
            reader.load_layer(index, backend, sensitive=True)
            for index in range(len(architecture.layers))
        ]
        self._first_layer = cast(llama.DecoderLayer, self._layers[0])
        self._first_attention = cast(SelfAttention, self._first_layer.self_attention)
        # Reading a replacement does not count as reading the original tensor.
        tensors.unread_names &= layer_tensors.unread_names | set(replacements)

    def forward(self, ops: Ops, inputs: Sequence[Rows], is_committed: bool) -> Rows:
        """Return the hidden states for the LM head and the next draft step.

        `inputs` are the target's features if `is_committed`, or else the parents' hidden states.
        """
        layer = self._first_layer
        x, queries = self._write_first_layer_cache(ops, inputs, is_committed)
        x = self._first_attention.attend(ops, queries, residual=x)
        x = layer.mlp.forward(ops, x, input_norm=layer.mlp_norm, residual=x)
        for later_layer in self._layers[1:]:
            x = later_layer.forward(ops, x)
        return ops.norm(x, self._final_norm) if self._config.norm_output else x

    def write_cache(self, ops: Ops, features: Sequence[Rows]) -> None:
        """Only write the rows' keys and values, which skips most of a single-layer head's work."""
        if len(self._layers) > 1:
            self.forward(ops, features, is_committed=True)
        else:
            self._write_first_layer_cache(ops, features, is_committed=True)

    def _write_first_layer_cache(
        self, ops: Ops, inputs: Sequence[Rows], is_committed: bool
    ) -> tuple[Rows, Rows]:
        """Return the first layer's residual input and its queries."""
        self_attention = self._first_attention
        tokens = ops.embed(self._embedding, None)
        if not self._config.is_eagle3:
            x = ops.linear(tokens, self._token_projection)
            input_norm = self._feature_norm if is_committed else None
            x = ops.linear(inputs[0], self._fc[0], input_norm=input_norm, residual=x)
            return x, self_attention.write_cache(ops, x, input_norm=None)
        x = self._fuse_features(ops, inputs) if is_committed else inputs[0]
        input_norm = self._first_layer.attention_norm
        if self._config.norm_before_residual:
            x = ops.norm(x, input_norm)
            input_norm = None
        token_qkv = ops.linear(tokens, self._token_projection, input_norm=self._token_norm)
        qkv = ops.linear(x, self_attention.qkv, input_norm=input_norm, residual=token_qkv)
        return x, ops.write_kv_cache(qkv, self_attention.attention)

    def _fuse_features(self, ops: Ops, features: Sequence[Rows]) -> Rows:
        hidden_states = None
        for x, norm, linear in zip(features, self._fc_norms, self._fc, strict=True):
            hidden_states = ops.linear(x, linear, input_norm=norm, residual=hidden_states)
        return hidden_states

    def _load_eagle1_weights(self) -> dict[str, torch.Tensor]:
        """Load EAGLE-1's input projection, and return replacement tensors for layer 0."""
        hidden_size = self._config.architecture.hidden_size
        fc_weight = self._tensors.read("fc.weight", hidden_size, 2 * hidden_size)
        token_weight, hidden_weight = fc_weight.chunk(2, dim=1)
        bias = [self._tensors.read("fc.bias", hidden_size)] if self._config.fc_bias else None
        self._token_projection = self._load_linear([token_weight])
        self._fc = [self._load_linear([hidden_weight], bias)]
        # EAGLE-1 has no input norm, so this placeholder is never used.
        return {"layers.0.input_layernorm.weight": torch.ones(hidden_size)}

    def _load_eagle3_weights(self) -> dict[str, torch.Tensor]:
        """Load the weights specific to EAGLE-3, and return replacement tensors for layer 0."""
        config = self._config
        attention_config = config.architecture.attention_configs[0]
        hidden_size = config.architecture.hidden_size
        feature_count = len(config.feature_layers)
        feature_size = config.target_hidden_size
        fc_weight = self._tensors.read("fc.weight", hidden_size, feature_count * feature_size)
        # Features are separate inputs if each has its own norm, and otherwise concatenated.
        if config.fc_norm:
            self._fc = [self._load_linear([part]) for part in fc_weight.chunk(feature_count, dim=1)]
            self._fc_norms = [
                self._load_norm(f"fc_norm.{index}", feature_size) for index in range(feature_count)
            ]
        else:
            input_norm = None
            if config.norm_before_fc:
                input_norm = self._load_norm("input_norm", feature_count * feature_size)
            self._fc = [self._load_linear([fc_weight])]
            self._fc_norms = [input_norm]
        self._token_norm = self._load_norm("layers.0.input_layernorm", hidden_size)
        self._final_norm = self._load_norm("norm", hidden_size)
        if not config.norm_output:  # Otherwise `forward` has applied it.
            self.head_norm = self._final_norm
        head_counts = {
            "layers.0.self_attn.q_proj.weight": attention_config.query_head_count,
            "layers.0.self_attn.k_proj.weight": attention_config.kv_head_count,
            "layers.0.self_attn.v_proj.weight": attention_config.kv_head_count,
        }
        token_weights = []
        replacements = {}
        for name, head_count in head_counts.items():
            weight = self._tensors.read(
                name, head_count * attention_config.head_dim, 2 * hidden_size
            )
            token_weight, hidden_weight = weight.chunk(2, dim=1)
            token_weights.append(token_weight)
            replacements[name] = hidden_weight
        self._token_projection = self._load_linear(token_weights)
        hidden_norm_weight = self._tensors.read("layers.0.hidden_norm.weight", hidden_size)
        return replacements | {"layers.0.input_layernorm.weight": hidden_norm_weight}

    def _load_linear(
        self, parts: list[torch.Tensor], bias: list[torch.Tensor] | None = None
    ) -> Weight:
        return self._backend.load_linear(Linear(parts, bias, sensitive=True))

    def _load_norm(self, name: str, size: int) -> Weight:
        weight = self._tensors.read(f"{name}.weight", size)
        return self._backend.load_norm(Norm(weight, self._config.architecture.final_norm.epsilon))


class EagleInput(NamedTuple):
    """New rows for one sequence. See `SequenceKVCache.allocate_slots`."""

    cache: SequenceKVCache
    tokens: Sequence[int]
    parents: Sequence[int] | None
    # The target's hidden states at each feature layer or, for draft rows, those of the parents.
    inputs: Sequence[Array]
    device_rows: DeviceRows | None = None


class EagleHead:
    def __init__(
        self,
        config: EagleConfig,
        tensors: Tensors,
        target: Model,
        create_network: Callable[..., DraftNetwork] = EagleNetwork,
    ) -> None:
        self.backend = backend = target.backend.create_head_backend(
            config.architecture.layer_states
        )
        self.feature_layers = config.feature_layers
        self._has_separate_features = config.fc_norm
        network = create_network(config, tensors, backend, target.weights)
        hidden_size = config.architecture.hidden_size
        self.token_map = None
        lm_head = target.weights.head
        shared_bytes = 0
        self._column_count = target.vocabulary_size
        if not network.shares_lm_head:
            head_weight = tensors.read("lm_head.weight", config.draft_vocabulary_size, hidden_size)
            lm_head = backend.load_linear(Linear([head_weight]))
            self._column_count = len(head_weight)
            if config.draft_vocabulary_size != target.vocabulary_size:
                assert isinstance(tensors, InMemoryTensors)
                self.token_map = read_token_ids(
                    tensors, "d2t", target.vocabulary_size, offset_count=len(head_weight)
                )
        else:
            shared_bytes = 2 * target.vocabulary_size * hidden_size
        self.nbytes = backend.nbytes + shared_bytes
        # Keyed by `token_ids[1:]`. A different first token can only lower the acceptance rate.
        self.prefix_cache = PrefixCache(KVCacheManager(backend.create_kv_storage()))
        target.drafter_prefix_caches.append(self.prefix_cache)

        def run_rows(is_committed: bool, column_count: int, ops: Ops, *inputs: Rows) -> list[Rows]:
            hidden_states = network.forward(ops, inputs, is_committed)
            norm = network.head_norm
            logits = ops.linear(hidden_states, lm_head, input_norm=norm, output_count=column_count)
            return [hidden_states, logits]

        def prefill_rows(ops: Ops, *features: Rows) -> list[Rows]:
            network.write_cache(ops, features)
            return []

        feature_size = config.target_hidden_size
        feature_count = len(config.feature_layers)
        input_sizes = (
            [feature_size] * feature_count
            if self._has_separate_features
            else [feature_size * feature_count]
        )

        def compile_rows(is_committed: bool, column_count: int) -> Program:
            sizes = input_sizes if is_committed else [hidden_size]
            return backend.compile(partial(run_rows, is_committed, column_count), *sizes)

        self._compile_rows = cache(compile_rows)
        self._prefill_program = backend.compile(prefill_rows, *input_sizes)
        target.feature_layers |= set(config.feature_layers)

    def prefill_chunk(self, eagle_input: EagleInput) -> None:
        """Compute and commit rows that need no logits."""
        metadata = eagle_input.cache.allocate_slots(eagle_input.tokens)
        self._prefill_program([metadata], *self._concatenate_inputs([eagle_input]))
        _record_computed_rows(eagle_input, metadata)

    def forward(
        self,
        eagle_inputs: Sequence[EagleInput],
        is_committed: bool,
        column_limit: int | None = None,
    ) -> list[tuple[Array, Logits]]:
        """Return each input's hidden states and logits.

        `is_committed` rows take the target's features and are committed. Others are draft tokens.
        `column_limit` selects the lowest ids, unless the head has its own draft vocabulary.
        """
        column_count = self._column_count
        if column_limit and self.token_map is None:
            column_count = min(column_count, column_limit)
        row_counts = [len(eagle_input.tokens) for eagle_input in eagle_inputs]
        results = []
        for pass_slice in split_into_passes(row_counts):
            batch = eagle_inputs[pass_slice]
            batch_metadata = [
                eagle_input.cache.allocate_slots(
                    eagle_input.tokens, eagle_input.parents, eagle_input.device_rows
                )
                for eagle_input in batch
            ]
            program = self._compile_rows(is_committed, column_count)
            outputs = program(batch_metadata, *self._concatenate_inputs(batch))
            hidden_states, logits = (self.backend.concatenate([rows]) for rows in outputs)
            logits = self.backend.as_logits(logits[:, :column_count])
            state_parts = split_rows(hidden_states, row_counts[pass_slice])
            logit_parts = split_rows(logits, row_counts[pass_slice])
            results += list(zip(state_parts, logit_parts, strict=True))
            for eagle_input, metadata in zip(batch, batch_metadata, strict=True):
                _record_computed_rows(eagle_input, metadata)
        return results

    def _concatenate_inputs(self, eagle_inputs: Sequence[EagleInput]) -> list[Array]:
        arrays_by_feature = zip(*(eagle_input.inputs for eagle_input in eagle_inputs), strict=True)
        features = [self.backend.concatenate(arrays) for arrays in arrays_by_feature]
        if self._has_separate_features or len(features) == 1:
            return features
        return [self.backend.concatenate(features, 1)]


def _record_computed_rows(eagle_input: EagleInput, metadata: SequenceMetadata) -> None:
    eagle_input.cache.mark_computed(metadata)
    if eagle_input.parents is None:
        eagle_input.cache.commit_chain()


def normalize_tensor_names(tensors: InMemoryTensors) -> InMemoryTensors:
    renamed = {
        name.replace("midlayer.", "layers.0."): tensor for name, tensor in tensors.tensors.items()
    }
    if len(renamed) != len(tensors.tensors):
        raise ModelError(f"{tensors.name} has tensors under both midlayer and layers.0")
    return InMemoryTensors(tensors.name, renamed)


def load_eagle(
    checkpoint: Checkpoint,
    target_name: str,
    target: Model,
    feature_layers: Sequence[int] | None = None,
) -> EagleHead:
    tensors = normalize_tensor_names(checkpoint.read_all_tensors())
    settings = checkpoint.read_json("config.json")
    if "fc.weight" not in tensors:
        raise ModelError(f"{checkpoint.name} has no model.safetensors; only a head may be a pickle")
    if "hidden_norm.weight" in tensors:
        reason = "config.json names DFlash in neither architectures nor speculators_model_type"
        raise ModelError(f"{checkpoint.name} has a DFlash head's tensors, but {reason}")
    with translate_type_errors(checkpoint.name):
        config = read_config(
            checkpoint.name,
            settings,
            tensors.tensors,
            (target_name, target.architecture),
            feature_layers,
        )
    head = EagleHead(config, tensors, target)
    reject_unused_head_tensors(tensors)
    return head
