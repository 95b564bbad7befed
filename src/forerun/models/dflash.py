"""DFlash and DSpark: one pass predicts a block of tokens from the target's hidden states.

c = rms_norm(fc(features)) for each earlier position, from which every layer takes keys and values
x = embedding([last token, mask, mask, ...])
x = x + attention(rms_norm(x)), over the context and the whole block
x = x + mlp(rms_norm(x))
logits = lm_head(rms_norm(x)), plus markov_w2(markov_w1[previous token]) in DSpark
"""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import cast

from forerun.backends.base import Array, Backend, Linear, Logits, Ops, Program, Rows
from forerun.errors import ModelError
from forerun.kv_cache.manager import KVCacheManager
from forerun.kv_cache.prefix_cache import PrefixCache
from forerun.kv_cache.sequence_cache import SequenceKVCache
from forerun.layers.attention import SelfAttentionConfig, read_attention
from forerun.layers.loader import WeightLoader
from forerun.layers.norms import load_norm
from forerun.models.architecture import LayerConfig
from forerun.models.base import split_into_passes
from forerun.models.dflash_config import DFlashConfig, check_dflash_variant, read_dflash_config
from forerun.models.head_config import translate_type_errors
from forerun.models.head_tensors import read_token_ids, reject_unused_head_tensors
from forerun.models.model import Model, split_rows
from forerun.weights.checkpoint import Checkpoint
from forerun.weights.tensors import InMemoryTensors

_MODULE_NAMES: dict[str, str | tuple[str, ...]] = {
    "fc": "fc",
    "context_norm": "hidden_norm",
    "query": "layers.{}.self_attn.q_proj",
    "key_value": ("layers.{}.self_attn.k_proj", "layers.{}.self_attn.v_proj"),
    "markov_output": "markov_head.markov_w2",
}


class _DecoderLayer:
    """Queries have their own matrix, since the context needs only keys and values."""

    def __init__(self, loader: WeightLoader, config: LayerConfig, is_causal: bool) -> None:
        shape = cast(SelfAttentionConfig, config.attention)
        query_size, *kv_sizes = shape.qkv_sizes
        self._attention_norm = load_norm(loader, "attention_norm", config.norm)
        self._query, self._key_value = (
            loader.load_linear(role, sizes, shape.hidden_size, has_bias=shape.has_qkv_bias)
            for role, sizes in (("query", [query_size]), ("key_value", kv_sizes))
        )
        attention = read_attention(loader, shape)
        load_attention = loader.backend.load_attention
        self._reader = load_attention(replace(attention, shares_kv=True, is_causal=is_causal))
        self._writer = load_attention(replace(attention, query_head_count=0))
        self._output = loader.load_linear(
            "attention_output", [shape.hidden_size], query_size, has_bias=shape.has_output_bias
        )
        self._mlp_norm = load_norm(loader, "mlp_norm", config.norm)
        self._mlp = config.mlp.load(loader)

    def write_cache(self, ops: Ops, rows: Rows) -> None:
        ops.write_kv_cache(ops.linear(rows, self._key_value), self._writer)

    def forward(self, ops: Ops, x: Rows) -> Rows:
        normalized = ops.norm(x, self._attention_norm)
        self.write_cache(ops, normalized)
        queries = ops.write_kv_cache(ops.linear(normalized, self._query), self._reader)
        x = ops.linear(ops.attention(queries, self._reader), self._output, residual=x)
        return self._mlp.forward(ops, x, input_norm=self._mlp_norm, residual=x)


class DFlashNetwork:
    """The equations between the embedding and the LM head, for drafting and for training."""

    def __init__(self, config: DFlashConfig, tensors: InMemoryTensors, backend: Backend) -> None:
        architecture = config.architecture
        hidden_size = architecture.hidden_size
        self.feature_size = hidden_size * len(config.feature_layers)
        names = replace(architecture.names, modules={**architecture.names.modules, **_MODULE_NAMES})
        self.loader = loader = WeightLoader(tensors, names, backend, sensitive=True)
        self._fc = loader.load_linear("fc", [hidden_size], self.feature_size, has_bias=False)
        self._context_norm = load_norm(loader, "context_norm", architecture.final_norm)
        self._layers = [
            _DecoderLayer(replace(loader, layer_index=index), layer, config.causal_layers[index])
            for index, layer in enumerate(architecture.layers)
        ]
        self.final_norm = load_norm(loader, "final_norm", architecture.final_norm)

    def write_context(self, ops: Ops, features: Rows) -> list[Rows]:
        context = ops.norm(ops.linear(features, self._fc), self._context_norm)
        for layer in self._layers:
            layer.write_cache(ops, context)
        return []

    def run_layers(self, ops: Ops, x: Rows) -> Rows:
        for layer in self._layers:
            x = layer.forward(ops, x)
        return x


class DFlashHead:
    def __init__(self, config: DFlashConfig, tensors: InMemoryTensors, target: Model) -> None:
        self.config = config
        backend = target.backend.create_head_backend(config.architecture.layer_states)
        self.backend = backend
        self._network = network = DFlashNetwork(config, tensors, backend)
        self._load_vocabulary_weights(network.loader, tensors, target)
        self.nbytes = backend.nbytes
        self.limits = backend.measure_capacity().limits
        self._context_program = backend.compile(network.write_context, network.feature_size)
        self._compile_block = functools.cache(self._compile_block_program)
        self.prefix_cache = PrefixCache(KVCacheManager(backend.create_kv_storage()))
        target.drafter_prefix_caches.append(self.prefix_cache)
        target.feature_layers |= set(config.feature_layers)

    def extend_contexts(
        self, batch: Sequence[tuple[SequenceKVCache, Sequence[int], Sequence[Array]]]
    ) -> None:
        """Commit each cache's next tokens, given the target's features at their positions."""
        row_counts = [len(tokens) for _, tokens, _ in batch]
        for pass_slice in split_into_passes(row_counts, self.limits.max_rows):
            caches, token_lists, feature_lists = zip(*batch[pass_slice], strict=True)
            batch_metadata = list(map(SequenceKVCache.allocate_slots, caches, token_lists))
            rows = [self.backend.concatenate(features, 1) for features in feature_lists]
            self._context_program(batch_metadata, self.backend.concatenate(rows))
            for cache, metadata in zip(caches, batch_metadata, strict=True):
                cache.mark_computed(metadata)
                cache.commit_chain()

    def compute_block_logits(
        self, batch: Sequence[tuple[SequenceKVCache, int]], depth: int, column_count: int
    ) -> list[Logits]:
        """Return [depth, column_count] logits for the positions after each cache's next token."""
        first_row = 0 if self.config.samples_from_anchor else 1
        row_counts = [first_row + depth] * len(batch)
        masks = [self.config.mask_token_id] * (first_row + depth - 1)
        results = []
        for pass_slice in split_into_passes(row_counts, self.limits.max_rows):
            # These slots are never marked as computed, so the next pass overwrites them.
            blocks = [cache.allocate_slots([token, *masks]) for cache, token in batch[pass_slice]]
            [logits] = self._compile_block(column_count)(blocks)
            logits = self.backend.as_logits(self.backend.concatenate([logits[:, :column_count]]))
            results += [part[first_row:] for part in split_rows(logits, row_counts[pass_slice])]
        return results

    def compute_markov_bias(
        self, cache: SequenceKVCache, tokens: Sequence[int], column_count: int
    ) -> Logits:
        """Return DSpark's [tokens, column_count] bias on the logits that follow `tokens`."""
        rows = cache.allocate_slots(tokens)
        [bias] = self._compile_block(column_count, is_markov=True)([rows])
        return self.backend.as_logits(bias[:, :column_count])

    def _load_vocabulary_weights(
        self, loader: WeightLoader, tensors: InMemoryTensors, target: Model
    ) -> None:
        """The embedding and the LM head are the target's, unless the drafter has its own."""
        config = self.config
        shape = target.vocabulary_size, config.architecture.hidden_size
        self._embedding = target.weights.embedding
        self._embedding_scale = target.architecture.embedding_scale
        if "embed_tokens.weight" in tensors:
            self._embedding = self.backend.load_embedding(
                tensors.read("embed_tokens.weight", *shape)
            )
        self._lm_head = target.weights.head
        self.token_map = None
        is_reduced = config.draft_vocabulary_size < target.vocabulary_size
        if is_reduced or "lm_head.weight" in tensors:
            weight = tensors.read("lm_head.weight", config.draft_vocabulary_size, shape[1])
            self._lm_head = self.backend.load_linear(Linear([weight]))
        if is_reduced:
            self.token_map = read_token_ids(
                tensors, "d2t", shape[0], offset_count=config.draft_vocabulary_size
            )
        if config.markov_rank:
            table = tensors.read("markov_head.markov_w1.weight", shape[0], config.markov_rank)
            self._markov_input = self.backend.load_embedding(table)
            self._markov_output = loader.load_linear(
                "markov_output", [config.draft_vocabulary_size], config.markov_rank, has_bias=False
            )

    def _compile_block_program(self, column_count: int, is_markov: bool = False) -> Program:
        def run_block(ops: Ops) -> list[Rows]:
            x = ops.embed(self._embedding, scale=self._embedding_scale)
            x = self._network.run_layers(ops, x)
            norm = self._network.final_norm
            return [ops.linear(x, self._lm_head, input_norm=norm, output_count=column_count)]

        def run_markov_head(ops: Ops) -> list[Rows]:
            x = ops.embed(self._markov_input)
            return [ops.linear(x, self._markov_output, output_count=column_count)]

        return self.backend.compile(run_markov_head if is_markov else run_block)


def load_dflash(checkpoint: Checkpoint, target_name: str, target: Model) -> DFlashHead:
    settings = checkpoint.read_json("config.json")
    check_dflash_variant(checkpoint.name, settings)
    if checkpoint.is_listed("mask_embedding.pt"):
        raise ModelError(f"{checkpoint.name}: mask_embedding.pt is not implemented")
    tensors = checkpoint.read_all_tensors()
    with translate_type_errors(checkpoint.name):
        config = read_dflash_config(
            checkpoint.name, settings, tensors.tensors, (target_name, target.architecture)
        )
    head = DFlashHead(config, tensors, target)
    # The planner, not DSpark's confidence head, sizes the trees.
    reject_unused_head_tensors(tensors, "confidence_head.")
    return head
