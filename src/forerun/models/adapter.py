"""Runs any transformers causal model, one sequence at a time.

The model's cache type determines which kinds of speculation are supported.
"""

import copy
import inspect
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    DynamicCache,
    PreTrainedConfig,
)
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from forerun.backends.base import DeviceCapacity, SequenceMetadata
from forerun.backends.device_config import DeviceConfig
from forerun.backends.state import SequenceStorage, StateLayout
from forerun.backends.torch.attention import build_attention_mask
from forerun.backends.torch.backend import measure_device_capacity
from forerun.errors import ModelError
from forerun.kv_cache.prefix_index import count_common_prefix
from forerun.models.base import CausalModel, SequenceInput
from forerun.models.config import (
    check_causal,
    compute_context_length,
    get_longrope_threshold,
    has_dynamic_rope,
)
from forerun.weights.byte_order_marks import open_unmarked_directory
from forerun.weights.checkpoint import Checkpoint
from forerun.weights.files import get_first_line
from forerun.weights.unused_tensors import check_unused_model_tensors

# The name of `forward`'s cache argument depends on the model and on the release.
CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")
_DEFAULT_CONTEXT_LENGTH = 1 << 20  # for a model whose config states no limit
_FLOAT_DTYPES = ("BF16", "F16", "F32", "F64")


@dataclass
class _TransformersKVStorage:
    """Wraps a transformers cache.

    With `supports_trees`, it has one entry per slot. Otherwise it holds the single sequence
    `cached_token_ids`, and each pass first updates it to the sequence that the pass needs.
    """

    supports_trees: bool
    cache: Any = None
    cached_token_ids: list[int] = field(default_factory=list)
    min_restorable_length = 0

    @property
    def nbytes(self) -> int:
        return _count_tensor_bytes(self.cache)

    def list_layers(self) -> list[Any]:
        layers = getattr(self.cache, "layers", ())
        return [layer for layer in layers if getattr(layer, "keys", None) is not None]

    def reserve_slots(self, slot_count: int) -> None:
        """A no-op: a transformers cache grows on demand."""

    def commit_slots(self, kept_slots: Sequence[int], first_slot: int) -> None:
        end_slot = first_slot + len(kept_slots)
        if self.supports_trees and kept_slots and kept_slots[-1] != end_slot - 1:
            for layer in self.list_layers():
                for tensor in (layer.keys, layer.values):
                    tensor[..., first_slot:end_slot, :] = tensor[..., list(kept_slots), :]

    def release(self) -> None:
        self.cached_token_ids = []
        self.cache = None

    def crop(self, slot_count: int) -> None:
        for layer in self.list_layers():
            layer.keys = layer.keys[..., :slot_count, :]
            layer.values = layer.values[..., :slot_count, :]

    def fork(self, slot_count: int) -> "_TransformersKVStorage":
        if not slot_count:
            return _TransformersKVStorage(self.supports_trees)
        # A pass replaces these tensors and never writes to them, so the copy shares them.
        layers = [layer for layer in self.list_layers() if type(layer) is DynamicLayer]
        shared = {id(tensor): tensor for layer in layers for tensor in (layer.keys, layer.values)}
        return copy.deepcopy(self, shared)


class TransformersAdapter(CausalModel):
    def __init__(self, model: Any, use_dynamic_rope: bool = True) -> None:
        """Without `use_dynamic_rope`, a dynamic RoPE model supports speculation, but only within
        its unscaled context length."""
        check_causal(model.config)
        self._model = model
        config = model.config.get_text_config(decoder=True)
        self._forward_parameters = inspect.signature(model.__class__.forward).parameters
        self._cache_name = next(
            (name for name in CACHE_NAMES if name in self._forward_parameters), None
        )
        if config.model_type == "recurrent_gemma":
            # Its recurrent state is stored in its modules, so sequences would share it.
            self._cache_name = None
        self.vocabulary_size = config.vocab_size
        self.context_length = (
            compute_context_length(config, use_dynamic_rope) or _DEFAULT_CONTEXT_LENGTH
        )
        self._has_dynamic_rope = has_dynamic_rope(config)
        self._longrope_threshold = get_longrope_threshold(config)
        self.nbytes = sum(parameter.nbytes for parameter in model.parameters())

        first_layer_type, *layer_types = map(
            type, DynamicCache(config=config).layers or [DynamicLayer()]
        )
        # A layer that reads an earlier layer's KV has a placeholder, which holds no state.
        cache_layer_types = {first_layer_type} | {
            layer_type for layer_type in layer_types if layer_type.__name__ != "DummyLayer"
        }
        supports_dynamic_cache = self._cache_name and model._supports_default_dynamic_cache()
        if (
            getattr(model, "_is_stateful", False)
            or not supports_dynamic_cache
            # Cached keys depend on the length of the pass that computed them, so only one pass
            # over the whole prompt and then one per token reproduce transformers' output.
            or (self._has_dynamic_rope and use_dynamic_rope)
            or cache_layer_types - {DynamicLayer, DynamicSlidingWindowLayer}
        ):
            self.speculation_support = "nothing"
        elif (
            # These models accept a 4D attention mask and explicit position ids.
            model._supports_attention_backend
            and "position_ids" in self._forward_parameters
            and config._attn_implementation in ("eager", "sdpa")
            and cache_layer_types == {DynamicLayer}
            and self._longrope_threshold is None
        ):
            self.speculation_support = "trees"
        else:
            self.speculation_support = "chains"

    def measure_capacity(self) -> DeviceCapacity:
        return measure_device_capacity(self._model.device)

    def create_kv_storage(self) -> SequenceStorage:
        state = _TransformersKVStorage(self.speculation_support == "trees")
        return SequenceStorage(StateLayout([]), [state])

    @torch.no_grad()
    def compute_logits(
        self, sequence_inputs: Sequence[SequenceInput], vocabulary_size: int | None = None
    ) -> list[np.ndarray]:
        results = []
        for sequence_input in sequence_inputs:
            metadata = self.allocate_slots(sequence_input)
            run_rows = self._run_tree if self.speculation_support == "trees" else self._run_paths
            results.append(
                run_rows(sequence_input, metadata)[:, : vocabulary_size or self.vocabulary_size]
            )
            sequence_input.cache.mark_computed(metadata)
        return results

    def _run_tree(self, sequence_input: SequenceInput, metadata: SequenceMetadata) -> np.ndarray:
        storage = _get_storage(sequence_input)
        device = self._model.device
        model_kwargs = {}
        storage.crop(metadata.first_slot)
        last_slot = metadata.first_slot + len(sequence_input.tokens) - 1
        if metadata.positions[-1] != last_slot:  # A tree needs an explicit mask.
            is_masked = torch.from_numpy(~build_attention_mask(metadata, None)).to(device)
            mask = is_masked.to(self._model.dtype) * torch.finfo(self._model.dtype).min
            model_kwargs["attention_mask"] = mask[None, None]
        model_kwargs["position_ids"] = torch.tensor([metadata.positions], device=device)
        return self._forward(
            storage, sequence_input.tokens, sequence_input.logit_count, model_kwargs
        )

    def _run_paths(self, sequence_input: SequenceInput, metadata: SequenceMetadata) -> np.ndarray:
        """Run each branch as a separate sequence. Where possible, the engine sends only one."""
        storage = _get_storage(sequence_input)
        end_slot = metadata.first_slot + len(sequence_input.tokens)
        logits_by_slot: dict[int, np.ndarray] = {}
        remaining_slots = set(range(end_slot - sequence_input.logit_count, end_slot))
        if not remaining_slots and self.speculation_support == "chains":
            token_ids, _ = sequence_input.cache.trace_path(metadata, end_slot - 1)
            self._run_sequence(storage, token_ids, 0)
        while remaining_slots:
            token_ids, path = sequence_input.cache.trace_path(metadata, max(remaining_slots))
            path = [slot for slot in path if slot in remaining_slots]
            path_logits = self._run_sequence(storage, token_ids, len(path))
            logits_by_slot |= dict(zip(path, path_logits, strict=True))
            remaining_slots -= set(path)
        logits = np.array([logits_by_slot[slot] for slot in sorted(logits_by_slot)])
        return logits.reshape(-1, self.vocabulary_size)

    def _run_sequence(
        self, storage: _TransformersKVStorage, token_ids: list[int], logit_count: int
    ) -> np.ndarray:
        """Update `storage` to hold `token_ids`, and return the last `logit_count` rows' logits."""
        threshold = self._longrope_threshold or self.context_length
        if len(token_ids) - logit_count < threshold < len(token_ids):
            # These rows cross the LongRoPE threshold, and a pass uses one set of frequencies.
            long_count = len(token_ids) - threshold
            short_logits = self._run_sequence(
                storage, token_ids[:threshold], logit_count - long_count
            )
            return np.concatenate(
                [short_logits, self._run_sequence(storage, token_ids, long_count)]
            )
        cached_token_ids = storage.cached_token_ids
        storage.cached_token_ids = []  # If the pass fails, the next one recomputes everything.
        if (len(cached_token_ids) > threshold) != (len(token_ids) > threshold):
            cached_token_ids = []  # The cached keys use the other LongRoPE frequencies.
        prefix_length = min(
            count_common_prefix(cached_token_ids, token_ids), len(token_ids) - max(logit_count, 1)
        )
        if self.speculation_support == "chains":
            storage.crop(prefix_length)
        elif not (
            prefix_length == len(cached_token_ids) == len(token_ids) - 1 and self._cache_name
        ):
            # A recurrent state cannot be rolled back, and many advance by only one token.
            storage.cache = None
            prefix_length = 0
        logits = self._forward(storage, token_ids[prefix_length:], logit_count, {})
        storage.cached_token_ids = token_ids
        return logits

    def _forward(
        self,
        storage: _TransformersKVStorage,
        tokens: Sequence[int],
        logit_count: int,
        model_kwargs: dict[str, Any],
    ) -> np.ndarray:
        if storage.cache is None and self.speculation_support != "nothing":
            storage.cache = DynamicCache()  # Keeps slots outside a sliding window too.
        model_kwargs["use_cache"] = bool(self._cache_name)
        if self._cache_name:
            model_kwargs[self._cache_name] = storage.cache
        if "logits_to_keep" in self._forward_parameters:
            model_kwargs["logits_to_keep"] = max(logit_count, 1)
        if self._has_dynamic_rope:
            _reset_dynamic_rope(self._model)
        input_ids = torch.tensor([tokens], device=self._model.device)
        output = self._model(input_ids=input_ids, return_dict=True, **model_kwargs)
        storage.cache = output.get(self._cache_name, storage.cache)
        logits = output.logits[0, output.logits.shape[1] - logit_count :, : self.vocabulary_size]
        return np.asarray(logits.float().cpu())


def _get_storage(sequence_input: SequenceInput) -> _TransformersKVStorage:
    state: _TransformersKVStorage = sequence_input.cache.storage.states[0]
    return state


def _count_tensor_bytes(value: Any) -> int:
    """Count every tensor that a cache holds, since each kind of state has its own attributes."""
    if isinstance(value, torch.Tensor):
        return value.nbytes
    if isinstance(value, list | tuple):
        return sum(map(_count_tensor_bytes, value))
    if isinstance(value, type | PreTrainedConfig):
        return 0
    attributes = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    return sum(map(_count_tensor_bytes, attributes.values()))


def _reset_dynamic_rope(model: Any) -> None:
    """Make the next pass recompute its RoPE frequencies.

    transformers caches those of the longest sequence so far, which would leak between requests.
    """
    for module in model.modules():
        for name in vars(module):
            if name.endswith("max_seq_len_cached"):
                setattr(module, name, 0)


def load_adapter(
    checkpoint: Checkpoint, config: PreTrainedConfig, device_config: DeviceConfig, draft: bool
) -> TransformersAdapter:
    for name, dtype in sorted(checkpoint.read_dtypes().items()):
        # transformers would cast the stored codes to floats, without their scales.
        if dtype not in _FLOAT_DTYPES and (dtype.startswith("F") or name.endswith("weight")):
            reason = f"{name} holds {dtype}, but config.json has no quantization_config"
            raise ModelError(f"{checkpoint.name}: {reason}")
    try:
        is_causal_lm = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING
        auto_class: Any = AutoModelForCausalLM if is_causal_lm else AutoModelForImageTextToText
        # A config may name a kernel to download and run, so the attention kernel is fixed.
        # SDPA would ignore a softcap.
        softcap = getattr(config.get_text_config(decoder=True), "attn_logit_softcapping", None)
        uses_sdpa = auto_class._model_mapping[type(config)]._supports_sdpa and not softcap
        with open_unmarked_directory(checkpoint.directory) as directory:
            loaded: Any = auto_class.from_pretrained(
                directory,
                dtype=torch.float32 if device_config.weights == "float32" else "auto",
                attn_implementation="sdpa" if uses_sdpa else "eager",
                use_safetensors=True,
                trust_remote_code=False,
                ignore_mismatched_sizes=True,  # Rejected below, with the tensor's name.
                output_loading_info=True,
            )
    except KeyError as error:
        message = f"{checkpoint.name}: config.json: transformers doesn't recognize {error}"
        raise ModelError(message) from error
    except Exception as error:  # Exception types vary by model.
        raise ModelError(f"{checkpoint.name}: {get_first_line(error)}") from error
    model, loading_info = loaded
    if missing_keys := loading_info["missing_keys"]:
        raise ModelError(f"{checkpoint.name}: the weights lack the tensor {min(missing_keys)}")
    if mismatched_keys := loading_info["mismatched_keys"]:
        name, shape, expected_shape = min(mismatched_keys)
        reason = f"{name} has shape {list(shape)}; the config needs {list(expected_shape)}"
        raise ModelError(f"{checkpoint.name}: {reason}")
    check_unused_model_tensors(checkpoint.name, loading_info["unexpected_keys"], config)
    return TransformersAdapter(model.to(device_config.torch_device), use_dynamic_rope=not draft)
