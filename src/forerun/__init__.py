"""Fast text generation for Hugging Face models by tree speculation, with unchanged output."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from forerun.engine.results import Chunk, Result, Stats
    from forerun.engine.trace import TraceNode, TraceStep
    from forerun.errors import ModelError
    from forerun.llm import LLM
    from forerun.loading import load
    from forerun.sampling.sampler import Logprob

__all__ = [
    "LLM",
    "Chunk",
    "Logprob",
    "ModelError",
    "Result",
    "Stats",
    "TraceNode",
    "TraceStep",
    "load",
]

# Imported on first use, so that `forerun --help` needn't wait for torch.
_EXPORT_MODULES = {
    "LLM": "llm",
    "load": "loading",
    "Chunk": "engine.results",
    "Result": "engine.results",
    "Stats": "engine.results",
    "TraceNode": "engine.trace",
    "TraceStep": "engine.trace",
    "Logprob": "sampling.sampler",
    "ModelError": "errors",
}


def __getattr__(name: str) -> Any:
    if name in ("hf", "stepwise"):
        return importlib.import_module(f"forerun.{name}")
    if name not in _EXPORT_MODULES:
        raise AttributeError(f"module 'forerun' has no attribute {name!r}")
    return getattr(importlib.import_module(f"forerun.{_EXPORT_MODULES[name]}"), name)
