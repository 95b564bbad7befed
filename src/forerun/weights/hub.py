"""Resolves a Hub id to a snapshot directory. A cached model needs no network request."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from huggingface_hub import (
    constants,
    get_cached_repo_tree,
    get_session,
    hf_hub_download,
    model_info,
    snapshot_download,
)
from huggingface_hub.errors import CachedRepoTreeNotFoundError, LocalEntryNotFoundError
from huggingface_hub.utils import tqdm

MAX_REQUEST_TIMEOUT = 30.0  # seconds, for the requests that the library sends with no timeout
OPTIONAL_REQUEST_TIMEOUT = 2.0  # seconds, when the cache can serve the model anyway

_TEMPLATE_PATTERN = "additional_chat_templates/*.jinja"
# Downloaded with the first request. Weights are downloaded by name, once the config is accepted.
# The library warns if no file matches, as in a GGUF repository, but each has a .gitattributes.
_METADATA_PATTERNS = ["*.json", "*.jinja", "merges.txt", "vocab.txt", "*.model", ".gitattributes"]
# A model loads without these, but its output may differ.
_OPTIONAL_PATTERNS = [
    "generation_config.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "chat_template.json",
    _TEMPLATE_PATTERN,
]
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json")
_TOKENIZER_PATTERNS = [*_TOKENIZER_FILES, "merges.txt", "*tokens*.json"]


class HubSnapshot:
    """One commit of a repository, in the Hub cache. The library's errors propagate."""

    def __init__(
        self,
        repo_id: str,
        has_weights: Callable[[Path], bool],
        revision: str | None = None,
        needs_metadata: bool = True,
    ) -> None:
        """`has_weights` tells whether a directory has a config and all of its weight files.

        `revision` is a branch, tag or commit. Without `needs_metadata`, those files are enough.
        """
        self.repo_id = repo_id
        cached_directory = _find_cached_directory(repo_id, revision)
        if cached_directory is None or not has_weights(cached_directory):
            self._download_metadata(revision)
            return
        self._select_directory(cached_directory)
        if not needs_metadata:
            return
        if self._list_missing_files() or (self.filenames is None and not self._has_tokenizer()):
            self._download_missing_files()

    def download_file(self, filename: str) -> None:
        """Download into `directory`. A cached file returns immediately, with no progress bar."""
        hf_hub_download(self.repo_id, filename, revision=self.directory.name)

    def _select_directory(self, directory: Path) -> None:
        self.directory = directory
        # None if the cache was filled file by file, as transformers does, with no listing.
        self.filenames: frozenset[str] | None
        try:
            listing = get_cached_repo_tree(self.repo_id, revision=directory.name)
            self.filenames = frozenset(file.path for file in listing)
        except CachedRepoTreeNotFoundError:
            self.filenames = None

    def _has_tokenizer(self) -> bool:
        return any((self.directory / name).is_file() for name in _TOKENIZER_FILES)

    def _list_missing_files(self) -> list[str]:
        """The listed files that would change the output, and that aren't cached."""
        patterns = [*_OPTIONAL_PATTERNS, *(() if self._has_tokenizer() else _TOKENIZER_PATTERNS)]
        return [
            name
            for name in sorted(self.filenames or ())
            if any(fnmatch(name, pattern) for pattern in patterns)
            and not (self.directory / name).is_file()
        ]

    def _request_listing(self, timeout: float) -> None:
        with _set_default_timeout(timeout):
            info = model_info(self.repo_id, revision=self.directory.name)
        self.filenames = frozenset(file.rfilename for file in info.siblings or ())

    def _download_metadata(self, revision: str | None) -> None:
        with _set_default_timeout(MAX_REQUEST_TIMEOUT):
            # A pattern's "*" also matches "/", so chat templates are downloaded by name below.
            directory = snapshot_download(
                self.repo_id,
                revision=revision,
                allow_patterns=_METADATA_PATTERNS,
                ignore_patterns="*/*",
                tqdm_class=_DisabledProgressBar,
            )
        self._select_directory(Path(directory))
        if self.filenames is None:
            # With no cached listing, the library returns a partial snapshot when the Hub is
            # unreachable, and discards the cause. This request raises it.
            self._request_listing(MAX_REQUEST_TIMEOUT)
        for filename in self._list_missing_files():
            self.download_file(filename)

    def _download_missing_files(self) -> None:
        """Complete the cached commit if the Hub is reachable, and otherwise log a warning."""
        try:
            # First, since a failed file download is retried for minutes.
            self._request_listing(OPTIONAL_REQUEST_TIMEOUT)
            for filename in self._list_missing_files():
                self.download_file(filename)
        except Exception as error:  # the HTTP client's exception types vary by release
            if missing_files := self._list_missing_files():
                logging.getLogger("forerun").warning(
                    "%s: loading without %s, which the cache lacks: %s",
                    self.repo_id,
                    ", ".join(missing_files),
                    describe_error(error),
                )


def describe_error(error: BaseException) -> str:
    """The library's own message and its direct cause, on one line."""
    description = f"{type(error).__name__}: {error}"
    cause = error.__cause__
    if isinstance(error, LocalEntryNotFoundError) and cause and str(cause) not in description:
        description = f"{type(cause).__name__}: {cause} ({description})"
    return " ".join(description.split())


def _find_cached_directory(repo_id: str, revision: str | None) -> Path | None:
    try:
        return Path(
            snapshot_download(
                repo_id, revision=revision, local_files_only=True, ignore_patterns="*"
            )
        )
    except LocalEntryNotFoundError:
        return None


@contextmanager
def _set_default_timeout(seconds: float) -> Iterator[None]:
    """`snapshot_download` has no timeout parameter for its listing requests."""
    seconds = min(seconds, constants.HF_HUB_ETAG_TIMEOUT)

    def set_timeout(request: Any) -> None:
        timeouts = request.extensions["timeout"]
        request.extensions["timeout"] = {phase: timeouts[phase] or seconds for phase in timeouts}

    hooks = get_session().event_hooks["request"]
    hooks.append(set_timeout)
    try:
        yield
    finally:
        hooks.remove(set_timeout)


class _DisabledProgressBar(tqdm):
    """`snapshot_download` leaves its bars open, so they would be redrawn over later output."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"disable": True})
