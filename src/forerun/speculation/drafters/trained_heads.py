"""Records in the user's cache which trained head `draft="auto"` uses for a model."""

import json
import os
from pathlib import Path

from forerun.storage import read_cache_entry, write_cache_entry
from forerun.weights.checkpoint import Checkpoint

_CACHE_KIND = "trained-heads"


def register_trained_head(target: Checkpoint, head_directory: Path) -> None:
    write_cache_entry(_CACHE_KIND, _build_key(target), bytes(head_directory.resolve()))


def find_trained_head(target: Checkpoint) -> Path | None:
    """Return None if no head was registered, or if it has been moved or deleted."""
    entry = read_cache_entry(_CACHE_KIND, _build_key(target))
    if entry is None:
        return None
    directory = Path(os.fsdecode(entry))
    return directory if os.path.isfile(directory / "config.json") else None


def _build_key(target: Checkpoint) -> str:
    return json.dumps(target.describe_source())
