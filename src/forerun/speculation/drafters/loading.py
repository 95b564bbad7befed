"""Creates drafters from the `draft=` argument."""

import json
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

from forerun.backends.device_config import DeviceConfig
from forerun.chat.tokenizer import Tokenizer
from forerun.errors import ModelError
from forerun.models.assistant import AssistantHead, is_assistant_type
from forerun.models.base import CausalModel
from forerun.models.config import load_config
from forerun.models.dflash import load_dflash
from forerun.models.dflash_config import is_dflash_config
from forerun.models.eagle import load_eagle
from forerun.models.early_exit_runner import EarlyExitRunner
from forerun.models.exit_heads import create_shared_head, has_exit_heads, read_exit_heads
from forerun.models.loading import open_model
from forerun.models.model import Model
from forerun.models.mtp import has_mtp_head, load_mtp_head
from forerun.models.packed import map_packed_model
from forerun.models.pointer_loading import is_pointer_config, load_pointer_head
from forerun.speculation.drafters.assistant import AssistantDrafter
from forerun.speculation.drafters.base import Drafter
from forerun.speculation.drafters.custom import ContinuationProposer, CustomDrafter
from forerun.speculation.drafters.defaults import list_published_drafters
from forerun.speculation.drafters.dflash import DFlashDrafter
from forerun.speculation.drafters.draft_model import ModelDrafter
from forerun.speculation.drafters.eagle import EagleDrafter
from forerun.speculation.drafters.early_exit import EarlyExitDrafter
from forerun.speculation.drafters.lookup import LookupDrafter
from forerun.speculation.drafters.pointer import PointerDrafter
from forerun.speculation.drafters.text import TextDrafter
from forerun.speculation.drafters.text_codec import TextCodec
from forerun.speculation.drafters.trained_heads import find_trained_head
from forerun.weights.checkpoint import Checkpoint
from forerun.weights.tensors import InMemoryTensors

_DraftItem = str | Path | ContinuationProposer
DraftSpec = _DraftItem | Sequence[_DraftItem] | None

# Beside a target this many times its size, a draft model's accuracy outweighs its longer passes.
_MIN_TARGET_RATIO_FOR_INT8 = 12
_MAX_DRAFTERS = 8


def load_drafters(
    spec: DraftSpec,
    target_name: str,
    target: CausalModel,
    tokenizer: Tokenizer,
    device_config: DeviceConfig,
    feature_layers: Sequence[int] | None = None,
    target_checkpoint: Checkpoint | None = None,
) -> list[Drafter]:
    items = _parse_draft_spec(spec)
    if target.speculation_support == "nothing":
        items = []

    def select_device_config(checkpoint: Checkpoint) -> DeviceConfig:
        file_bytes = sum(path.stat().st_size for path in checkpoint.directory.glob("*.safetensors"))
        return get_draft_device_config(device_config, file_bytes, target)

    def load_mtp_drafter() -> Drafter:
        if target_checkpoint is None:
            raise ModelError("draft='mtp' needs a checkpoint, since transformers discards the head")
        model = _require_native_model(target, "mtp")
        return EagleDrafter(load_mtp_head(target_checkpoint, model), name="mtp")

    def load_drafter(name: str) -> Drafter:
        if name == "lookup":
            return LookupDrafter()
        if name.startswith("layers:"):
            model = _require_native_model(target, name)
            exit_head = create_shared_head(model, name.removeprefix("layers:"))
            return EarlyExitDrafter(EarlyExitRunner(model, [exit_head]))
        if is_mtp_name(name):
            return load_mtp_drafter()
        checkpoint = Checkpoint(name)
        if packed := map_packed_model(checkpoint, select_device_config(checkpoint), draft=True):
            return create_model_drafter(name, *packed, target, tokenizer)
        if has_exit_heads(checkpoint):
            return EarlyExitDrafter(add_exit_heads(checkpoint, target_name, target))
        settings = checkpoint.read_json("config.json")
        if is_assistant_type(settings.get("model_type")):
            _require_native_model(target, name)  # before the weights are downloaded
            config = load_config(checkpoint)
            return create_assistant_drafter(config, checkpoint.read_all_tensors(), target)
        if is_dflash_config(settings):
            model = _require_native_model(target, name)
            return DFlashDrafter(load_dflash(checkpoint, target_name, model))
        if is_pointer_config(settings):
            model = _require_native_model(target, name)
            head = load_pointer_head(checkpoint, target_name, model, device_config.threads)
            return PointerDrafter(head)
        if _is_eagle_head(checkpoint):
            model = _require_native_model(target, name)
            return EagleDrafter(load_eagle(checkpoint, target_name, model, feature_layers))
        draft_tokenizer = Tokenizer.from_checkpoint(checkpoint)
        draft_config = select_device_config(checkpoint)  # The weights are downloaded by now.
        config = load_config(checkpoint)
        draft_model = open_model(checkpoint, config, draft_config, draft_tokenizer, draft=True)
        return create_model_drafter(name, draft_model, draft_tokenizer, target, tokenizer)

    names = [str(item) for item in items if isinstance(item, str | Path)]
    unique_names = dict.fromkeys("lookup" if name == "auto" else name for name in names)
    # Set if the target was loaded from a checkpoint of exit heads.
    early_exit_runner = getattr(target, "early_exit_runner", None)
    drafters = {name: load_drafter(name) for name in unique_names}
    has_eagle = any(drafter.name == "eagle" for drafter in drafters.values())
    if feature_layers is not None and not has_eagle:
        raise ValueError("eagle_taps needs an EAGLE head as `draft`")
    if "auto" in names and early_exit_runner:
        drafters["exit heads"] = EarlyExitDrafter(early_exit_runner)
    if "auto" in names:
        published_names = list_published_drafters(target_name)
        loaders: dict[str, Callable[[], Drafter]] = {
            name: partial(load_drafter, name) for name in published_names
        }
        if target_checkpoint and has_mtp_head(target_checkpoint):
            loaders = {"mtp": load_mtp_drafter, **loaders}
        if target_checkpoint and (directory := find_trained_head(target_checkpoint)):
            loaders = {str(directory): partial(load_drafter, str(directory)), **loaders}
        if drafters.keys().isdisjoint(loaders):
            drafters |= _load_first_drafter(loaders)
    proposers = [item for item in items if not isinstance(item, str | Path)]
    # They go first, so that lookup extends their continuations.
    return [
        *(CustomDrafter(item, target.vocabulary_size) for item in proposers),
        *drafters.values(),
    ]


def _load_first_drafter(loaders: Mapping[str, Callable[[], Drafter]]) -> dict[str, Drafter]:
    """Return the first drafter that can be loaded, if any, by name."""
    for name, next_name in pairwise([*loaders, "lookup alone"]):
        try:
            return {name: loaders[name]()}
        except ModelError as error:
            logging.getLogger("forerun").warning("Drafting by %s: %s", next_name, error)
    return {}


def _parse_draft_spec(spec: DraftSpec) -> list[_DraftItem]:
    if spec is None:
        return []
    items: list[Any] = list(spec) if isinstance(spec, list | tuple) else [spec]
    if not all(isinstance(item, str | Path | ContinuationProposer) for item in items):
        expected = "None, a name, an object with propose_continuations, or a list of those"
        raise TypeError(f"draft must be {expected}, not {spec!r}")
    if len(items) > _MAX_DRAFTERS:
        raise ValueError(f"draft takes at most {_MAX_DRAFTERS} drafters, got {len(items)}")
    return items


def is_mtp_name(name: str) -> bool:
    return name == "mtp" and not Path(name).exists()


def add_exit_heads(
    checkpoint: Checkpoint, target_name: str, target: CausalModel
) -> EarlyExitRunner:
    model = _require_native_model(target, checkpoint.name)
    return EarlyExitRunner(model, *read_exit_heads(checkpoint, target_name, model))


def _is_eagle_head(checkpoint: Checkpoint) -> bool:
    """Decide by tensor names, because an EAGLE-1 config can be identical to a Llama config.

    The tensors are downloaded only if the config could describe a head or a supported model.
    """
    config = checkpoint.read_json("config.json")
    mentions_eagle = "eagle" in json.dumps(config).lower() or "draft_vocab_size" in config
    if not mentions_eagle and config.get("model_type") not in (None, "llama"):
        load_config(checkpoint)
    if checkpoint.is_gguf:
        return False
    if checkpoint.is_quantized:
        if "fc.weight" in checkpoint or "fc.qweight" in checkpoint:
            message = "quantization_config is not implemented for an EAGLE head"
            raise ModelError(f"{checkpoint.name}: config.json: {message}")
        return False
    return not checkpoint.has_safetensors or "fc.weight" in checkpoint


def _require_native_model(target: CausalModel, draft_name: str) -> Model:
    if not isinstance(target, Model):
        raise ModelError(
            f"{draft_name} reads hidden states, which requires a target on the native decoder"
        )
    return target


def get_draft_device_config(
    device_config: DeviceConfig, stored_bytes: int, target: CausalModel
) -> DeviceConfig:
    """Select the fastest weight format: a draft model's precision cannot affect the output.

    `stored_bytes` is the draft model's size before quantization, or 0 if that is unknown.
    """
    device_config = replace(device_config, kv_cache_dtype="auto")
    if device_config.backend == "transformers":
        device_config = replace(device_config, backend="auto")
    if device_config.backend == "triton":
        if device_config.weights == "auto":
            return replace(device_config, weights="int8")
        return device_config
    if not device_config.is_native:
        return replace(device_config, weights="auto")
    is_small = 0 < stored_bytes * _MIN_TARGET_RATIO_FOR_INT8 <= target.nbytes
    return replace(device_config, weights="int8" if is_small else "int4")


def create_model_drafter(
    name: str,
    model: CausalModel,
    draft_tokenizer: Tokenizer,
    target: CausalModel,
    tokenizer: Tokenizer,
) -> Drafter:
    if _have_same_ids(tokenizer, draft_tokenizer):
        return ModelDrafter(model, target)
    message = f"{name} can't draft for this model: their tokenizers differ"
    if model.speculation_support != "trees":
        raise ModelError(f"{message}, and it can't run a tree of tokens")
    try:
        codecs = TextCodec(tokenizer), TextCodec(draft_tokenizer)
    except ValueError as error:
        raise ModelError(f"{message}, and one can't be read as bytes: {error}") from error
    return TextDrafter(model, target, *codecs)


def create_assistant_drafter(config: Any, tensors: InMemoryTensors, target: CausalModel) -> Drafter:
    model = _require_native_model(target, tensors.name)
    return AssistantDrafter(AssistantHead(config, tensors, model))


def _have_same_ids(tokenizer: Tokenizer, draft_tokenizer: Tokenizer) -> bool:
    """Models of one family may each add a few special tokens, which is harmless."""
    if tokenizer.hf_tokenizer is None or draft_tokenizer.hf_tokenizer is None:
        return True
    sizes = [x.hf_tokenizer.vocab_size for x in (tokenizer, draft_tokenizer)]
    if min(sizes) < 0.9 * max(sizes):  # Listing a large vocabulary would slow a warm start.
        return False
    target_ids = tokenizer.vocabulary
    draft_ids = draft_tokenizer.vocabulary
    if any(target_ids.get(token, index) != index for token, index in draft_ids.items()):
        return False
    shared_count = len(target_ids.keys() & draft_ids.keys())
    return shared_count >= 0.98 * max(len(target_ids), len(draft_ids))
