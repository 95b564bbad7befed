"""A model's files, in a directory or a Hub repository, and the tensors of its safetensors."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub.errors import HFValidationError
from safetensors import SafetensorError, safe_open

from forerun.errors import ModelError
from forerun.weights.hub import HubSnapshot, describe_error

_MAPPED_BYTES_PER_TENSOR = 8192


def get_first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


class ModelFiles:
    """A repository's small files are downloaded at once, and the others by `fetch_file`."""

    def __init__(
        self,
        source: str,
        has_weights: Callable[[Path], bool],
        revision: str | None = None,
        needs_metadata: bool = True,
    ) -> None:
        """See `HubSnapshot` for the other arguments."""
        self.name = source
        self.directory = Path(source).expanduser()
        self._snapshot: HubSnapshot | None = None
        if self.directory.is_file():
            raise ModelError(f"{source} is a file, and not GGUF; give its directory or its Hub id")
        if not source or not self.directory.is_dir():
            with _translate_hub_errors(source):
                self._snapshot = HubSnapshot(source, has_weights, revision, needs_metadata)
            self.directory = self._snapshot.directory
        elif revision is not None:
            raise ModelError(f"revision={revision!r} needs a Hub id, but {source} is local")

    @property
    def location(self) -> str:
        """The Hub id, or the absolute path."""
        return self.name if self._snapshot else str(self.directory.resolve())

    def has_file(self, name: str) -> bool:
        return (self.directory / name).is_file()

    def is_listed(self, filename: str) -> bool:
        """Whether the model has the file, downloaded or not."""
        listing = self._snapshot.filenames if self._snapshot else None
        return self.has_file(filename) or filename in (listing or ())

    def list_files(self) -> list[str]:
        listing = self._snapshot.filenames if self._snapshot else None
        return sorted(listing or list_directory(self.directory))

    def fetch_file(self, filename: str) -> Path:
        if self._snapshot and not self.has_file(filename) and self.is_listed(filename):
            with _translate_hub_errors(self.name):
                self._snapshot.download_file(filename)
        return self.directory / filename

    def read_json(self, name: str) -> dict[str, Any]:
        try:
            content = json.loads((self.directory / name).read_bytes())
        except (OSError, ValueError) as error:
            raise ModelError(f"{self.name}: can't read {name}: {get_first_line(error)}") from error
        if not isinstance(content, dict):
            raise ModelError(f"{self.name}: {name} doesn't hold a JSON object")
        return content


class SafetensorsReader:
    """Implements `TensorReader`. Opening every shard at the start detects truncation early."""

    def __init__(self, files: ModelFiles, shards: Sequence[str]) -> None:
        self._files = files
        self.shard_by_tensor: dict[str, str] = {}
        for shard in shards:
            for name in self._open_shard(shard).keys():  # noqa: SIM118
                if self.shard_by_tensor.setdefault(name, shard) != shard:
                    reason = f"{name} is in both {self.shard_by_tensor[name]} and {shard}"
                    raise ModelError(f"{files.name}: {reason}")
        self.unread_names = set(self.shard_by_tensor)
        self._open_shard_name: str | None = None
        self._open_file: Any = None
        self._mapped_bytes = 0

    def __contains__(self, name: str) -> bool:
        return name in self.shard_by_tensor

    def read(self, name: str, shape: tuple[int, ...] = ()) -> Any:
        self.unread_names.discard(name)
        shard = self.shard_by_tensor[name]
        file = self._open_file if shard == self._open_shard_name else self._open_shard(shard)
        tensor = file.get_tensor(name)
        # Pages stay resident until their mapping is dropped, but each new mapping parses the
        # header again. So the more tensors there are, the more bytes one mapping serves.
        self._mapped_bytes = tensor.nbytes + (self._mapped_bytes if file is self._open_file else 0)
        can_reuse = self._mapped_bytes < _MAPPED_BYTES_PER_TENSOR * len(self.shard_by_tensor)
        is_reused = can_reuse and bool(self.unread_names)
        self._open_shard_name, self._open_file = (shard, file) if is_reused else (None, None)
        return tensor

    def read_dtypes(self) -> dict[str, str]:
        """Each tensor's safetensors type code, such as "BF16", from the headers alone."""
        return {
            name: file.get_slice(name).get_dtype()
            for file in map(self._open_shard, set(self.shard_by_tensor.values()))
            for name in file.keys()  # noqa: SIM118
        }

    def _open_shard(self, shard: str) -> Any:
        path = self._files.fetch_file(shard)
        try:
            return safe_open(path, framework="pt")
        except (SafetensorError, OSError) as error:
            reason = f"{shard} is missing or damaged: {get_first_line(error)}"
            raise ModelError(f"{self._files.name}: {reason}") from error


def list_directory(directory: Path) -> list[str]:
    """The files in a directory and its direct subdirectories, as relative paths."""
    paths = (*directory.glob("*"), *directory.glob("*/*"))
    return [path.relative_to(directory).as_posix() for path in paths if path.is_file()]


@contextmanager
def _translate_hub_errors(source: str) -> Iterator[None]:
    try:
        yield
    except HFValidationError as error:
        reason = describe_error(error)
        raise ModelError(f"{source!r} is neither a directory nor a Hub id: {reason}") from error
    except Exception as error:  # the HTTP client's exception types vary by release
        reason = describe_error(error)
        raise ModelError(
            f"{source!r} isn't a directory and isn't in the cache: {reason}"
        ) from error
