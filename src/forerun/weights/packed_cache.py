"""The directory of packed files: one writer for each, and eviction of the least recently used."""

import contextlib
import hashlib
import logging
import math
import os
import pickle
import shutil
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock, Timeout

from forerun.storage import CACHE_ERRORS, get_cache_directory
from forerun.weights.packed_file import (
    CorruptFileError,
    SerializedObject,
    map_packed_file,
    read_description,
)

_DEFAULT_LIMIT_GB = 40
_MIN_FREE_BYTES = 2 << 30  # left on the disk for others

_logger = logging.getLogger("forerun")


class PackedEntry(NamedTuple):
    path: Path
    nbytes: int
    last_use_time: float

    def read_description(self) -> dict[str, str]:
        """Empty if the file is unfinished or corrupt."""
        with contextlib.suppress(CorruptFileError, OSError):
            return read_description(self.path)
        return {}


class LockedEntry(NamedTuple):
    content: Any | None  # what another process stored while this one waited for the lock
    write: Callable[[object], None]


class PackedModelCache:
    """One model's entry. A cache that can't be read or written costs only time."""

    def __init__(self, description: Mapping[str, str], compute_key: Callable[[], str]) -> None:
        """`description` names the entry. A changed key makes it stale, and it is then replaced."""
        self._description = description
        self._compute_key = lambda: hashlib.sha256(compute_key().encode()).digest()
        self._size_limit = read_size_limit()

    def read(self) -> Any | None:
        with contextlib.suppress(*CACHE_ERRORS):
            path = self._get_path()
            if not self._size_limit or not path.exists():
                return None
            try:
                content = map_packed_file(path, self._compute_key())
            except CorruptFileError as error:
                _logger.warning("Replacing the packed file %s, since %s.", path, error)
                path.unlink()
                return None
            with contextlib.suppress(OSError):
                os.utime(path)
            return content
        return None

    @contextlib.contextmanager
    def lock_entry(self) -> Iterator[LockedEntry]:
        """Concurrent processes wait for the first, and then map its file."""
        with contextlib.ExitStack() as stack:
            is_writable = False
            with contextlib.suppress(*CACHE_ERRORS):
                if self._size_limit:
                    _get_directory().mkdir(mode=0o700, parents=True, exist_ok=True)
                    stack.enter_context(_create_lock(self._get_path()))
                    is_writable = True
            if is_writable:
                yield LockedEntry(self.read(), partial(self._write, self._compute_key()))
            else:
                yield LockedEntry(None, lambda _: None)

    def _get_path(self) -> Path:
        name = hashlib.sha256(ascii(sorted(self._description.items())).encode()).hexdigest()[:32]
        return _get_directory() / f"{name}.packed"

    def _write(self, key: bytes, content: object) -> None:
        path = self._get_path()
        partial_path = path.with_suffix(".partial")
        try:
            serialized = SerializedObject(content)
            # A checkpoint that changed while it was read may have given a mixture of two versions.
            if serialized.nbytes > self._size_limit or key != self._compute_key():
                return
            path.unlink(missing_ok=True)
            partial_path.unlink(missing_ok=True)
            evict_entries(self._size_limit - serialized.nbytes)
            if shutil.disk_usage(path.parent).free < serialized.nbytes + _MIN_FREE_BYTES:
                raise OSError("the disk is nearly full")
            serialized.write_file(partial_path, key, self._description)
            partial_path.replace(path)
        except (OSError, TypeError, pickle.PicklingError) as error:
            _logger.warning("The packed model was not cached in %s: %s", path.parent, error)
        finally:
            with contextlib.suppress(OSError):
                partial_path.unlink()


def read_size_limit() -> float:
    """In bytes. Zero disables the cache."""
    text = os.environ.get("FORERUN_CACHE_GB") or str(_DEFAULT_LIMIT_GB)
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text) * 1e9
    raise ValueError(f"FORERUN_CACHE_GB must be a number from 0, not {text!r:.40}")


def list_entries() -> list[PackedEntry]:
    """Most recently used first, including files that a killed process left unfinished."""
    entries = []
    for path in (*_get_directory().glob("*.packed"), *_get_directory().glob("*.partial")):
        with contextlib.suppress(FileNotFoundError):
            status = path.stat()
            entries.append(PackedEntry(path, status.st_size, status.st_mtime))
    return sorted(entries, key=lambda entry: -entry.last_use_time)


def evict_entries(max_bytes: float) -> int:
    """Return the bytes freed. A process that has mapped a file keeps its pages."""
    entries = list_entries()
    excess_bytes = sum(entry.nbytes for entry in entries) - max_bytes
    freed_bytes = 0
    for entry in reversed(entries):
        if freed_bytes < excess_bytes or entry.path.suffix == ".partial":
            with contextlib.suppress(Timeout), _create_lock(entry.path).acquire(blocking=False):
                entry.path.unlink(missing_ok=True)
                freed_bytes += entry.nbytes
    return freed_bytes


def _get_directory() -> Path:
    return get_cache_directory() / "packed"


def _create_lock(path: Path) -> FileLock:
    return FileLock(path.with_suffix(".lock"))
