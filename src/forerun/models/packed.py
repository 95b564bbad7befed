"""Stores a loaded CPU model and its tokenizer in a packed file, and maps them at later starts."""

import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tokenizers
import transformers

from forerun.backends.cpu.backend import CpuBackend, WeightSummary
from forerun.backends.cpu.isa import select_default_isa
from forerun.backends.device_config import DeviceConfig
from forerun.chat.tokenizer import Tokenizer
from forerun.jit import hash_sources
from forerun.models.architecture import Architecture
from forerun.models.model import Model, Weights
from forerun.weights.checkpoint import Checkpoint
from forerun.weights.packed_cache import PackedModelCache

MIN_WEIGHT_COUNT = 16_000_000  # a smaller model packs in a moment


class _Content(NamedTuple):
    architecture: Architecture
    weights: Weights
    summary: WeightSummary
    hf_tokenizer: Any


class PackedModel(NamedTuple):
    model: Model
    tokenizer: Tokenizer


def map_packed_model(
    checkpoint: Checkpoint, device_config: DeviceConfig, draft: bool = False
) -> PackedModel | None:
    """Return None unless an up-to-date packed file exists. This imports no torch."""
    if not device_config.is_native:
        return None
    content = _open_cache(checkpoint, device_config, draft).read()
    if content is None:
        return None
    tokenizer = Tokenizer(checkpoint.name, content.hf_tokenizer)
    return PackedModel(_restore_model(content, device_config), tokenizer)


def load_and_pack_model(
    architecture: Architecture,
    checkpoint: Checkpoint,
    device_config: DeviceConfig,
    tokenizer: Tokenizer,
    draft: bool,
    load_model: Callable[[], Model],
) -> Model:
    """Call `load_model` and store its result, unless another process has just done so."""
    if not device_config.is_native or architecture.count_matrix_weights() < MIN_WEIGHT_COUNT:
        return load_model()
    with _open_cache(checkpoint, device_config, draft).lock_entry() as entry:
        if entry.content is not None:
            return _restore_model(entry.content, device_config)
        model = load_model()
        if isinstance(model.backend, CpuBackend):
            summary = model.backend.summarize_weights()
            entry.write(_Content(architecture, model.weights, summary, tokenizer.hf_tokenizer))
        return model


def _restore_model(content: _Content, device_config: DeviceConfig) -> Model:
    architecture = content.architecture
    backend = CpuBackend.restore(
        architecture.layer_states,
        content.summary,
        device_config.threads,
        device_config.kv_cache_dtype,
    )
    return Model(architecture, backend, content.weights)


def _open_cache(
    checkpoint: Checkpoint, device_config: DeviceConfig, draft: bool
) -> PackedModelCache:
    description = {
        **checkpoint.describe_source(),
        "weights": device_config.weights,
        "role": "draft" if draft else "target",
        "backend": device_config.backend,
        "isa": select_default_isa().name,
    }
    return PackedModelCache(description, functools.partial(compute_source_key, checkpoint))


def compute_source_key(checkpoint: Checkpoint) -> str:
    """Any write to a file changes its ctime, which no program can set back."""
    statuses = {str(path): path.stat() for path in checkpoint.list_source_paths()}
    files = [
        (name, status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)
        for name, status in statuses.items()
    ]
    return ascii((files, _describe_software()))


@functools.cache
def _describe_software() -> tuple[object, ...]:
    """The code that reads, quantizes and packs a model, and whose classes the pickle refers to."""
    directory = Path(__file__).parent
    sources = sorted([*directory.rglob("*.py"), *directory.glob("*.toml")])
    versions = [library.__version__ for library in (np, tokenizers, transformers)]
    return hash_sources(*sources), sys.version_info[:2], versions
