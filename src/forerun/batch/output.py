"""The output file of a batch job. Each answer stores its line's key, which allows resuming."""

import json
import os
import shutil
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from filelock import FileLock, Timeout

from forerun.batch.lines import RETRYABLE_CODES, BatchTask, NumberedLine
from forerun.batch.provenance import NOISE_VERSION
from forerun.prompt_files import Line, replace_nonfinite
from forerun.protocols.base import Json

_MAX_REPORTED_KEYS = 12


class BatchOutput:
    def __init__(self, path: Path) -> None:
        self._display_path = str(path)
        self._path = path.resolve()  # Resolved so that a rewrite preserves a symlink.
        self._file = self._path.open("a+b")
        self._truncation_offset: int | None = None
        self._retry_line_numbers: deque[int] = deque()
        self._retried_lines: dict[int, bytes] = {}
        self._digests: dict[str, str] = {}
        self.answer_count = 0
        self.failure_count = 0
        self.first_error: Json | None = None
        self.unverified_count = 0  # Successful answers without provenance.
        self.noise_mismatch_count = 0  # Successful answers from another noise scheme.
        self.extra_keys: dict[str, None] = {}  # Used as an ordered set.

    def skip_answered(self, task: BatchTask, lines: Iterator[NumberedLine]) -> list[NumberedLine]:
        """Consume a line of `lines` for each stored line; return those to answer again.

        They are the lines with a retryable error, and a last line truncated by process termination.
        """
        pending_lines: list[NumberedLine] = []
        self._file.seek(0)
        for line_number, stored_line in enumerate(self._file, 1):
            numbered_line = next(lines, None)
            if (
                numbered_line
                and not stored_line.endswith(b"\n")
                and _is_truncated(stored_line, task, numbered_line[1], line_number)
            ):
                self._truncation_offset = self._file.tell() - len(stored_line)
                return [*pending_lines, numbered_line]
            answer = numbered_line and _parse_answer(stored_line, task, numbered_line[1])
            if not numbered_line or not answer:
                reason = f"its line {line_number} isn't from this input, model and settings"
                raise ValueError(
                    f"{self._display_path} contains output of a different job: {reason}"
                )
            if answer["error"] and answer["error"]["code"] in RETRYABLE_CODES:
                self._retry_line_numbers.append(line_number)
                pending_lines.append(numbered_line)
            else:
                self._record_answer(answer)
        return pending_lines

    def check_provenance(self, provenance: Json) -> None:
        """Raise if the model digests in `provenance` differ from those of earlier answers."""
        for name, digest in provenance.items():
            if name != "noise" and self._digests.get(name, digest) != digest:
                raise ValueError(
                    f"{self._display_path} has answers from other weights, config or tokenizer "
                    f"files ({name} digest {self._digests[name]}, now {digest}); "
                    "restore those files, or give another output file"
                )

    def write_answer(self, answer: Json) -> None:
        """Answers come in input order, so those of retried lines come first."""
        self._record_answer(answer)
        if self._truncation_offset is not None:
            self._file.truncate(self._truncation_offset)
            self._truncation_offset = None
        if not self._retry_line_numbers:
            self._file.write(_encode_answer(answer))
            self._file.flush()
            return
        self._retried_lines[self._retry_line_numbers.popleft()] = _encode_answer(answer)
        if not self._retry_line_numbers:
            self._replace_retried_lines()

    def close(self) -> None:
        try:
            if self._retried_lines:
                self._replace_retried_lines()
            os.fsync(self._file.fileno())
        finally:
            self._file.close()

    def _record_answer(self, answer: Json) -> None:
        if answer["error"]:
            self.failure_count += 1
            self.first_error = self.first_error or answer["error"]
        else:
            provenance = answer.get("provenance", {})
            self.check_provenance(provenance)
            self._digests |= provenance
            self.unverified_count += not provenance
            self.noise_mismatch_count += provenance.get("noise") != NOISE_VERSION
        for key in answer.get("extra", ()):
            if len(self.extra_keys) < _MAX_REPORTED_KEYS:
                self.extra_keys[key] = None
        self.answer_count += 1

    def _replace_retried_lines(self) -> None:
        """Rewrite the file atomically, as the new lines differ in length from the old."""
        temporary_path = self._path.with_name(f".{self._path.name}.partial")
        try:
            temporary_path.unlink(missing_ok=True)
            with self._path.open("rb") as source, temporary_path.open("xb") as destination:
                shutil.copymode(self._path, temporary_path)
                for line_number, stored_line in enumerate(source, 1):
                    destination.write(self._retried_lines.get(line_number, stored_line))
                destination.flush()
                os.fsync(destination.fileno())
            temporary_path.replace(self._path)
        finally:
            temporary_path.unlink(missing_ok=True)
        self._retried_lines.clear()
        previous_file = self._file
        self._file = self._path.open("a+b")
        previous_file.close()


@contextmanager
def open_output(path: Path) -> Iterator[BatchOutput]:
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} isn't a regular file, which resuming needs")
    resolved_path = path.resolve()
    if not resolved_path.parent.is_dir():
        raise ValueError(f"can't write {path}: its directory doesn't exist")
    lock_path = resolved_path.with_name(f".{resolved_path.name}.lock")
    try:
        lock = FileLock(lock_path, timeout=0).acquire()
    except Timeout:
        raise ValueError(f"another run is writing {path}") from None
    with lock:
        try:
            output = BatchOutput(path)
            try:
                yield output
            finally:
                output.close()
        finally:
            # Safe while the lock is held: filelock retries if the locked inode was unlinked.
            lock_path.unlink(missing_ok=True)


def _compute_legacy_key(task: BatchTask, line: Line) -> str:
    """Forerun 0.3.0 stripped every line, also under --raw."""
    return task.compute_key(replace(line, text=line.text.strip()))


def _parse_answer(stored_line: bytes, task: BatchTask, line: Line) -> Json | None:
    """Return the stored answer to `line`, or None if `stored_line` is not such an answer."""
    try:
        answer: Json = json.loads(stored_line)
        key = answer["key"]
        has_valid_error = not answer["error"] or answer["error"].keys() >= {"code", "message"}
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        return None
    has_matching_key = key == task.compute_key(line) or (
        "provenance" not in answer and key == _compute_legacy_key(task, line)
    )
    return answer if has_matching_key and has_valid_error and stored_line.endswith(b"\n") else None


def _is_truncated(stored_line: bytes, task: BatchTask, line: Line, line_number: int) -> bool:
    """Whether `stored_line` is a prefix of an answer to `line`. Power loss can append NUL bytes."""
    content = stored_line.rstrip(b"\0")
    if not content:
        return line_number > 1
    keys = (task.compute_key(line), _compute_legacy_key(task, line))
    prefixes = [json.dumps({"key": key}).encode()[:-1] for key in keys]
    return any(prefix.startswith(content[: len(prefix)]) for prefix in prefixes)


def _encode_answer(answer: Json) -> bytes:
    try:
        text = json.dumps(answer, ensure_ascii=False, allow_nan=False)
    except ValueError:
        text = json.dumps(replace_nonfinite(answer), ensure_ascii=False)
    for separator in "\x85\u2028\u2029":  # Some readers treat these as line terminators.
        text = text.replace(separator, f"\\u{ord(separator):04x}")
    # JSON allows a lone surrogate as an escape sequence, although UTF-8 cannot encode it.
    return f"{text}\n".encode(errors="backslashreplace")
