"""Identifies a model in stored files, by content or by an opaque id and never by its path."""

import hashlib
import secrets
from pathlib import Path

import xxhash

from forerun.errors import ModelError
from forerun.storage import get_or_create_cached
from forerun.weights.checkpoint import Checkpoint

_LOCAL_PREFIX = "local:"
_CACHE_KIND = "model-directories"
# The files besides the shards that determine a model's output. Stored digests depend on this list.
_DIGESTED_FILES = (
    "adapter_model.safetensors",
    "exit_heads.safetensors",
    "early_exit_heads.safetensors",
    "config.json",
    "generation_config.json",
    "adapter_config.json",
    "hf_quant_config.json",
    "exit_heads.json",
    "early_exit_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "chat_template.jinja",
    "chat_template.json",
)


def compute_model_digest(checkpoint: Checkpoint) -> str:
    """Hash every byte of the weights, configs and tokenizer, so that any edit changes it.

    Exit heads from the Hub must have been loaded, which downloads them.
    """
    paths: set[Path] = set()
    if not checkpoint.is_gguf:
        paths.update(filter(Path.is_file, map(checkpoint.directory.joinpath, _DIGESTED_FILES)))
        paths.update(checkpoint.directory.glob("additional_chat_templates/*.jinja"))
    if checkpoint.is_gguf or checkpoint.has_safetensors:
        paths.update(checkpoint.list_shard_paths())
    digest = xxhash.xxh3_64()
    for path in [*sorted(paths), *(checkpoint.lora.list_paths() if checkpoint.lora else ())]:
        digest.update(f"{path.name}:{compute_file_digest(path)}\n".encode())
    return digest.hexdigest()


def compute_file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def is_local_model(name: str) -> bool:
    """Whether `name` is a directory, a GGUF file, or "directory:TYPE"."""
    return any(Path(path).expanduser().exists() for path in (name, name.rpartition(":")[0] or name))


def register_base_model(name: str) -> str:
    """Return what a head may publish as its base model: a Hub id, or an opaque id for a directory.

    The directory's path is kept in the user's cache, for `resolve_base_model`.
    """
    if not is_local_model(name):
        return name
    opaque_id = _LOCAL_PREFIX + secrets.token_hex(8)
    get_or_create_cached(_CACHE_KIND, opaque_id, lambda: bytes(Path(name).expanduser().resolve()))
    return opaque_id


def resolve_base_model(name: str) -> str:
    """The Hub id or directory that `register_base_model` returned `name` for."""
    if not name.startswith(_LOCAL_PREFIX):
        return name
    error = ModelError(
        f"these heads were trained on a local model (base_model={name!r}) that can't be located; "
        "load the model itself, and pass the heads as `draft`"
    )

    def raise_not_found() -> bytes:
        raise error

    directory = get_or_create_cached(_CACHE_KIND, name, raise_not_found).decode(
        errors="surrogateescape"
    )
    if not is_local_model(directory):
        raise error
    return directory
