"""`load`: from a model's name to an `LLM`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from forerun.backends.device_config import DeviceConfig
from forerun.backends.out_of_memory import translate_out_of_memory
from forerun.chat.tokenizer import Tokenizer
from forerun.defaults import DEFAULT_MODEL
from forerun.engine.engine import Engine
from forerun.errors import ModelError
from forerun.jit import log_notice_if_cache_is_cold
from forerun.llm import LLM
from forerun.models.base import CausalModel
from forerun.models.config import load_config
from forerun.models.exit_heads import has_exit_heads, read_base_model
from forerun.models.loading import open_model
from forerun.models.packed import map_packed_model
from forerun.models.updating import WeightUpdater
from forerun.sampling.generation_config import read_generation_config
from forerun.sampling.settings import Settings
from forerun.speculation.drafters.base import Drafter
from forerun.speculation.drafters.loading import DraftSpec, add_exit_heads, load_drafters
from forerun.weights.checkpoint import Checkpoint


def load(
    model: str | Path = DEFAULT_MODEL,
    *,
    revision: str | None = None,
    lora: str | Path | None = None,
    draft: DraftSpec = "auto",
    weights: str = "auto",
    kv_cache_dtype: str = "auto",
    device: str = "auto",
    backend: str = "auto",
    threads: int | None = None,
    eagle_taps: Sequence[int] | None = None,
    tree: Sequence[int] | Sequence[Sequence[int]] | None = None,
    early_exit: float | bool | None = None,
) -> LLM:
    """Load a model from a Hub id, a directory, a GGUF file or "org/repo:Q4_K_M".

    `revision` is a Hub branch, tag or commit. `lora` is the id or directory of a PEFT adapter.

    `draft` is "auto", None, "lookup", "mtp", "layers:E", the id or directory of a draft model, an
    EAGLE, DFlash, pointer or exit head, or a list of those to merge. `weights` is "auto" (the
    checkpoint's dtype), "float32", or the lossy "int8" or "int4". `kv_cache_dtype` is "auto" or the
    lossy "int8". `tree` and `early_exit` are defaults for the settings.
    """
    device_config = DeviceConfig(weights, device, backend, threads, kv_cache_dtype)
    defaults = {"tree": tree, "early_exit": early_exit}
    Settings.from_options(defaults)  # validates them before the weights are loaded
    checkpoint = Checkpoint(model, revision, lora)
    exit_head_checkpoint = None
    if has_exit_heads(checkpoint):
        exit_head_checkpoint = checkpoint
        checkpoint = Checkpoint(read_base_model(exit_head_checkpoint), lora=lora)

    def create_drafters(target: CausalModel) -> list[Drafter]:
        if exit_head_checkpoint:
            add_exit_heads(exit_head_checkpoint, checkpoint.name, target)
        return load_drafters(
            draft, checkpoint.name, target, tokenizer, device_config, eagle_taps, checkpoint
        )

    def update_engine(engine: Engine, state_dict: Any) -> None:
        updater.update_model(
            engine.model, state_dict, lambda new: engine.replace_model(new, create_drafters(new))
        )

    with translate_out_of_memory(
        str(model), "try device='cpu', or weights='int8' with backend='triton'"
    ):
        target, tokenizer = _open_target(checkpoint, device_config)
        updater = WeightUpdater(checkpoint, device_config, tokenizer)
        drafters = create_drafters(target)
    config_name, config = read_generation_config(checkpoint)
    try:
        llm = LLM(Engine(target, drafters), tokenizer, config, update_engine)
    except (TypeError, ValueError) as error:
        raise ModelError(f"{model}: {config_name}: {error}") from error
    llm.set_defaults(**defaults)
    log_notice_if_cache_is_cold()
    return llm


def _open_target(
    checkpoint: Checkpoint, device_config: DeviceConfig
) -> tuple[CausalModel, Tokenizer]:
    if packed := map_packed_model(checkpoint, device_config):
        return packed
    # First, since the tokenizer also reads config.json, and would report its errors as its own.
    config = load_config(checkpoint)
    tokenizer = Tokenizer.from_checkpoint(checkpoint)
    return open_model(checkpoint, config, device_config, tokenizer), tokenizer
