"""Selects the fastest execution path that preserves a loaded transformers model's output."""

import functools
import json
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch.nn.modules import module as torch_modules
from transformers import (
    CONFIG_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
)

from forerun.backends.cpu.memory import view_as_bytes
from forerun.backends.device_config import DeviceConfig
from forerun.chat.tokenizer import Tokenizer
from forerun.engine.engine import Engine
from forerun.errors import ModelError
from forerun.llm import LLM
from forerun.models.adapter import TransformersAdapter
from forerun.models.architecture import Architecture
from forerun.models.assistant import is_assistant_type
from forerun.models.base import CausalModel
from forerun.models.config import MULTIMODAL_TYPES, has_dynamic_rope
from forerun.models.families import translate_config
from forerun.models.loading import load_model, log_adapter_use
from forerun.speculation.drafters.base import Drafter
from forerun.speculation.drafters.loading import (
    create_assistant_drafter,
    create_model_drafter,
    get_draft_device_config,
    load_drafters,
)
from forerun.weights.checkpoint import Checkpoint
from forerun.weights.tensors import InMemoryTensors, check_tensor

_ModelStructure = tuple[object, set[tuple[str, str, float]]]
_MODE_ATTRIBUTES = ("training", "gradient_checkpointing")
# Maps a model to (cache key, LLM). An entry is released when its model is garbage collected.
_engines: weakref.WeakKeyDictionary[Any, tuple[object, LLM]] = weakref.WeakKeyDictionary()


class _ModelSnapshot:
    """The current state of a loaded model. Implements the checkpoint `Tensors` protocol."""

    def __init__(self, model: Any, max_length: int = 0) -> None:
        self.model = model
        # Dynamic RoPE disables speculation, so enable it only if max_length can trigger it.
        text_config = model.config.get_text_config(decoder=True)
        self._use_dynamic_rope = (
            has_dynamic_rope(text_config) and max_length > text_config.max_position_embeddings
        )
        self.architecture = None if self._use_dynamic_rope else _detect_architecture(model)
        self._tensors = model.state_dict() if self.architecture else {}
        # Version counters miss writes through `.data`, so hash every byte. This costs about as
        # much as one forward pass.
        unique_tensors = {tensor.data_ptr(): tensor for tensor in self._tensors.values()}
        with ThreadPoolExecutor() as pool:
            hashes = pool.map(_hash_tensor, unique_tensors.values())
            digests = dict(zip(unique_tensors, hashes, strict=True))
        content = [
            (name, tensor.dtype, digests[tensor.data_ptr()])
            for name, tensor in self._tensors.items()
        ]
        config = (model.config.to_json_string(), model.config._attn_implementation, model.device)
        state = (content, config, self._use_dynamic_rope)
        self._fingerprint = xxhash.xxh3_128_hexdigest(repr(state).encode())

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def read(self, name: str, *shape: int) -> torch.Tensor:
        tensor: torch.Tensor = check_tensor(self._tensors[name], name, shape)
        return tensor

    def compute_fingerprint(self) -> str:
        return self._fingerprint

    def create_causal_model(
        self, device_config: DeviceConfig, tokenizer: Tokenizer, is_draft: bool
    ) -> CausalModel:
        if self.architecture:
            return load_model(self.architecture, self, device_config, tokenizer, is_draft)
        # A cached engine must not hold a strong reference to its key, the target model.
        adapter = TransformersAdapter(
            self.model if is_draft else weakref.proxy(self.model), self._use_dynamic_rope
        )
        log_adapter_use(type(self.model).__name__, adapter)
        return adapter


def wrap_model(model: Any, draft: Any, max_length: int = 0, use_mtp: bool = False) -> LLM:
    """Return the cached LLM for `model`, rebuilding it if `model` or `draft` has changed.

    `draft` is a transformers model, or any `draft` value of `load`. Lookup is always enabled.
    """
    snapshot = _ModelSnapshot(model, max_length)
    draft_module = _unwrap_draft_module(draft)
    # A stale copy of a draft model can't change the output, so its weights aren't hashed per call.
    draft_pointers = []
    if draft_module is not None:
        draft_pointers = [parameter.data_ptr() for parameter in draft_module.parameters()]
    draft_key = (id(draft_module), draft_pointers) if draft_pointers else draft
    cache_key = (snapshot.compute_fingerprint(), draft_key, use_mtp)
    if model not in _engines or _engines[model][0] != cache_key:
        _engines.pop(model, None)  # Free the stale weights before allocating new ones.
        device_type = model.device.type
        device_config = DeviceConfig(
            device=device_type if device_type in ("cpu", "mps") else "auto"
        )
        tokenizer = _load_local_tokenizer(model)
        target = snapshot.create_causal_model(device_config, tokenizer, is_draft=False)
        drafter_names = ["lookup", "mtp"] if use_mtp else ["lookup"]
        if not draft_pointers and draft is not None:
            drafter_names += draft if isinstance(draft, list) else [draft]
        checkpoint = _open_mtp_checkpoint(model) if "mtp" in drafter_names else None
        drafters = load_drafters(
            drafter_names, model.name_or_path, target, tokenizer, device_config, None, checkpoint
        )
        if draft_pointers and drafters:
            drafters.append(_create_module_drafter(draft_module, target, tokenizer))
        _engines[model] = cache_key, LLM(Engine(target, drafters), tokenizer, {})
    llm = _engines[model][1]
    if not snapshot.architecture:  # Its weights and hooks aren't hashed, so prefixes may be stale.
        llm.forget(clear_learned_state=False)
    return llm


def _open_mtp_checkpoint(model: Any) -> Checkpoint:
    """transformers discards an MTP head, so it is read from the files that `model` came from."""
    name = model.name_or_path
    if not name:
        raise ModelError("use_mtp reads the head from the checkpoint, but name_or_path is empty")
    revision = None if Path(name).is_dir() else getattr(model.config, "_commit_hash", None)
    return Checkpoint(name, revision)


def _create_module_drafter(module: Any, target: CausalModel, tokenizer: Tokenizer) -> Drafter:
    name = module.name_or_path or type(module).__name__
    if is_assistant_type(module.config.model_type):
        tensors = {key: tensor.cpu() for key, tensor in module.state_dict().items()}
        return create_assistant_drafter(module.config, InMemoryTensors(name, tensors), target)
    draft_tokenizer = _load_local_tokenizer(module)
    if draft_tokenizer.hf_tokenizer is None:
        draft_tokenizer = tokenizer
    stored_bytes = sum(parameter.nbytes for parameter in module.parameters())
    device_config = get_draft_device_config(DeviceConfig(device="cpu"), stored_bytes, target)
    model = _ModelSnapshot(module).create_causal_model(device_config, draft_tokenizer, True)
    return create_model_drafter(name, model, draft_tokenizer, target, tokenizer)


def _hash_tensor(tensor: torch.Tensor) -> str:
    return xxhash.xxh3_64_hexdigest(view_as_bytes(tensor).data)


def _unwrap_draft_module(draft: Any) -> Any:
    """Return `draft` without its PEFT wrapper, or None if it isn't a torch module."""
    if not isinstance(draft, torch.nn.Module):
        return None
    return getattr(draft, "get_base_model", lambda: draft)()


def _load_local_tokenizer(model: Any) -> Tokenizer:
    """Best effort: only drafters use it, to calibrate their quantization and to map tokens."""
    name = model.name_or_path
    with suppress(Exception):
        options = {"local_files_only": True, "trust_remote_code": False}
        hf_tokenizer = AutoTokenizer.from_pretrained(name, **options)
        if len(hf_tokenizer) > len(hf_tokenizer.all_special_ids):
            return Tokenizer(name, hf_tokenizer)
    return Tokenizer(name)


def _detect_architecture(model: Any) -> Architecture | None:
    """Return None unless `model` is on the CPU and differs from a new instance only in weights."""
    config = model.config
    if torch.is_autocast_enabled("cpu"):
        return None
    if config._attn_implementation not in ("eager", "sdpa"):
        return None
    if torch_modules._global_forward_hooks or torch_modules._global_forward_pre_hooks:
        return None
    has_supported_parameters = all(
        type(parameter) is torch.nn.Parameter
        and parameter.is_cpu
        and parameter.dtype.itemsize in (2, 4)
        for parameter in model.parameters()
    )
    if not has_supported_parameters or not all(map(_is_unmodified, model.modules())):
        return None
    try:
        architecture = translate_config(config)
    except ModelError:
        return None
    has_softcap = any(attention.softcap for attention in architecture.attention_configs)
    if has_softcap and config._attn_implementation == "sdpa":  # which ignores it
        return None
    layout, attributes = _describe_structure(model)
    reference_layout, reference_attributes = _describe_reference_structure(
        config.model_type, config.to_json_string(use_diff=False)
    )
    # Test for a superset, because loading a checkpoint adds attributes.
    if layout != reference_layout or not attributes >= reference_attributes:
        return None
    return architecture if _has_original_rope(model, architecture) else None


def _has_original_rope(model: Any, architecture: Architecture) -> bool:
    """Whether every frequency buffer of `model` is one that its config gives."""
    ropes = list(filter(None, (attention.rope for attention in architecture.attention_configs)))
    expected = {x for rope in ropes for x in (rope.frequencies, rope.long_frequencies) if x}
    return all(
        any(
            len(buffer) == len(frequencies)
            and torch.allclose(buffer, buffer.new_tensor(frequencies), rtol=1e-6, atol=0)
            for frequencies in expected
        )
        for name, buffer in model.get_decoder().named_buffers()
        if name.endswith("inv_freq") and ropes
    )


def _is_unmodified(module: torch.nn.Module) -> bool:
    hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
    # transformers registers hooks to collect hidden states; they don't affect the output.
    functions = [*hooks, type(module).forward]
    is_library_code = all(
        str(getattr(function, "__module__", "")).startswith(("transformers.", "torch.nn.modules."))
        for function in functions
    )
    has_active_dropout = module.training and any(
        vars(module).get(name) for name in ("p", "attention_dropout")
    )
    return is_library_code and not has_active_dropout and "forward" not in vars(module)


def _describe_structure(model: Any) -> _ModelStructure:
    """Return (module types, parameter shapes), and the modules' public scalar attributes."""
    modules = list(model.named_modules())
    module_types = [(name, type(module)) for name, module in modules]
    parameter_shapes = [
        (name, parameter.shape)
        for name, parameter in model.named_parameters(remove_duplicate=False)
    ]
    attributes = {
        (name, key, value)
        for name, module in modules
        for key, value in vars(module).items()
        if type(value) in (int, float, bool) and key[0] != "_" and key not in _MODE_ATTRIBUTES
    }
    return (module_types, parameter_shapes), attributes


@functools.lru_cache(maxsize=8)
def _describe_reference_structure(model_type: str, config_json: str) -> _ModelStructure:
    config = CONFIG_MAPPING[model_type].from_dict(json.loads(config_json))
    is_multimodal = model_type in MULTIMODAL_TYPES
    auto_class: Any = AutoModelForImageTextToText if is_multimodal else AutoModelForCausalLM
    with torch.device("meta"):
        return _describe_structure(auto_class.from_config(config))
