"""Atomic file writes, and a disk cache for data that Forerun can recompute."""

import contextlib
import hashlib
import os
import secrets
import tempfile
from collections.abc import Callable
from pathlib import Path

from platformdirs import user_cache_path

CACHE_ERRORS = (OSError, RuntimeError)  # The latter if the user has no home directory.


def get_or_create_cached(kind: str, key: str, create_value: Callable[[], bytes]) -> bytes:
    """Return the entry for `key`; on a miss, store and return `create_value()`."""
    data = read_cache_entry(kind, key)
    if data is None:
        data = create_value()
        write_cache_entry(kind, key, data)
    return data


def read_cache_entry(kind: str, key: str) -> bytes | None:
    """None if the entry is missing or corrupt. A file is a SHA-256 digest, then the data."""
    with contextlib.suppress(*CACHE_ERRORS):
        stored = _get_entry_path(kind, key).read_bytes()
        if stored[:32] == hashlib.sha256(stored[32:]).digest():
            return stored[32:]
    return None


def write_cache_entry(kind: str, key: str, data: bytes) -> None:
    """Does nothing if the cache directory is unwritable; the value is then recomputed."""
    with contextlib.suppress(*CACHE_ERRORS):
        path = _get_entry_path(kind, key)
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, hashlib.sha256(data).digest() + data, durable=False)


def is_cache_writable(kind: str) -> bool:
    """Whether `write_cache_entry` can create an entry of this `kind`."""
    with contextlib.suppress(*CACHE_ERRORS):
        directory = get_cache_directory() / kind
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
        return True
    return False


def get_cache_directory() -> Path:
    return Path(os.environ.get("FORERUN_CACHE") or user_cache_path("forerun")).expanduser()


def _get_entry_path(kind: str, key: str) -> Path:
    return get_cache_directory() / kind / hashlib.sha256(key.encode()).hexdigest()[:40]


def write_atomically(path: Path, content: bytes, durable: bool = True) -> None:
    """Readers see the old file or the new one. If `durable`, even after a power failure."""
    temporary_path = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        with temporary_path.open("xb") as file:
            file.write(content)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
