"""The packed file: a pickled object whose NumPy arrays are memory-mapped, not read.

    header | description (JSON) | arrays, each aligned | pickle | array offsets and sizes (int64)

Only this module writes the files, in the user's own cache. No byte of one is interpreted before
its checksum has been verified.
"""

import contextlib
import json
import mmap
import pickle
import struct
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from forerun.weights.progress import track_progress

_MAGIC = b"FORERUN1"
_HEADER_FORMAT = struct.Struct("<8s32sQQQQ")
_HEADER_SIZE = 4096  # with the description
_ALIGNMENT = 128
_PAGE_SIZE = 4096
_CHECKSUM_CHUNK_SIZE = 32 << 20


class CorruptFileError(Exception):
    pass


class _Header(NamedTuple):
    magic: bytes
    key: bytes  # a digest of everything that determined the content
    checksum: int  # of the file after this field
    file_size: int
    pickle_offset: int
    table_offset: int


_CHECKSUM_END = struct.calcsize("<8s32sQ")


class SerializedObject:
    """An object's pickle, and references to its arrays."""

    def __init__(self, content: object) -> None:
        buffers: list[pickle.PickleBuffer] = []
        self._pickle = pickle.dumps(content, protocol=5, buffer_callback=buffers.append)
        self._arrays = [buffer.raw() for buffer in buffers]
        self.nbytes = len(self._pickle) + sum(map(len, self._arrays))

    def write_file(self, path: Path, key: bytes, description: Mapping[str, str]) -> None:
        with path.open("w+b") as file:
            file.seek(_HEADER_SIZE)
            table = []
            for array in track_progress(self._arrays, "Packing"):
                # The kernels choose a large array's cache sets by its offset in a page.
                alignment = _PAGE_SIZE if len(array) >= 16 * _PAGE_SIZE else _ALIGNMENT
                table.append((file.seek(-file.tell() % alignment, 1), len(array)))
                file.write(array)
            pickle_offset = file.tell()
            file.write(self._pickle)
            table_offset = file.tell()
            file.write(np.array(table, "<i8").tobytes())
            header = _Header(_MAGIC, key, 0, file.tell(), pickle_offset, table_offset)
            file.seek(0)
            file.write(_HEADER_FORMAT.pack(*header))
            text = json.dumps({name: value[-300:] for name, value in description.items()})
            file.write(text.encode()[: _HEADER_SIZE - _HEADER_FORMAT.size])
            file.flush()
            checksum = _compute_file_checksum(path)
            file.seek(0)
            file.write(_HEADER_FORMAT.pack(*header._replace(checksum=checksum)))


def map_packed_file(path: Path, key: bytes) -> Any | None:
    """Return the stored object, with read-only arrays, or None if it has another `key`."""
    with path.open("rb") as file:
        header = _parse_header(file.read(_HEADER_FORMAT.size))
        if header.key != key:
            return None
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    if len(mapping) != header.file_size:
        raise CorruptFileError(f"it has {len(mapping)} bytes instead of {header.file_size}")
    # Only Linux has transparent huge pages, and they may be disabled.
    with contextlib.suppress(AttributeError, OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE)
    content = memoryview(mapping)
    # This also maps every page, which the first pass would otherwise do.
    starts = range(_CHECKSUM_END, len(content), _CHECKSUM_CHUNK_SIZE)
    with ThreadPoolExecutor(4) as executor:
        chunks = (content[start : start + _CHECKSUM_CHUNK_SIZE] for start in starts)
        checksum = _combine_digests(executor.map(xxhash.xxh3_64_digest, chunks))
    if checksum != header.checksum:
        raise CorruptFileError("its checksum doesn't match")
    table = np.frombuffer(content[header.table_offset :], "<i8").reshape(-1, 2).tolist()
    arrays = [content[offset : offset + size] for offset, size in table]
    return pickle.loads(content[header.pickle_offset : header.table_offset], buffers=arrays)


def read_description(path: Path) -> dict[str, str]:
    with path.open("rb") as file:
        header = file.read(_HEADER_SIZE)
    _parse_header(header)
    try:
        description = json.loads(header[_HEADER_FORMAT.size :].rstrip(b"\0"))
        return {name: str(value) for name, value in description.items()}
    except (ValueError, AttributeError) as error:
        raise CorruptFileError("its description is not a JSON object") from error


def _parse_header(data: bytes) -> _Header:
    if len(data) < _HEADER_FORMAT.size or not data.startswith(_MAGIC):
        raise CorruptFileError("it has no valid header")
    return _Header(*_HEADER_FORMAT.unpack_from(data))


def _compute_file_checksum(path: Path) -> int:
    """By reading, since mapped pages would count twice toward the process's peak memory."""
    with path.open("rb") as file:
        file.seek(_CHECKSUM_END)
        chunks = iter(lambda: file.read(_CHECKSUM_CHUNK_SIZE), b"")
        return _combine_digests(map(xxhash.xxh3_64_digest, chunks))


def _combine_digests(digests: Iterator[bytes]) -> int:
    return xxhash.xxh3_64_intdigest(b"".join(digests))
