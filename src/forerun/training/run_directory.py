"""A training run's output directory: overwrite checks, resuming, and publishing the head.

Intermediate files stay in a subdirectory until the head is published. If the process is killed at
any point, the same command resumes the run.
"""

import json
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from forerun.storage import write_atomically
from forerun.weights import lora
from forerun.weights.checkpoint import COMPACT_EXIT_HEAD_FILES, TWO_FILE_EXIT_HEAD_FILES, Checkpoint
from forerun.weights.gguf.paths import list_models
from forerun.weights.local_models import compute_file_digest, compute_model_digest

WORK_DIRECTORY_NAME = "unfinished"
_HEAD_FILES = {
    "config.json",
    "model.safetensors",
    "pytorch_model.bin",
    *COMPACT_EXIT_HEAD_FILES,
    *TWO_FILE_EXIT_HEAD_FILES,
}


class RunDirectory:
    def __init__(self, output_directory: Path, head_files: Sequence[str], overwrite: bool) -> None:
        """The last of `head_files` marks the directory as a complete head."""
        self._output_directory = output_directory
        self._head_files = head_files
        self._overwrite = overwrite
        self.work_directory = output_directory / WORK_DIRECTORY_NAME
        self.checkpoint_path = self.work_directory / "checkpoint.pt"
        self._plan_path = self.work_directory / "plan.json"
        self._result_path = self.work_directory / "result.json"
        self._staging_directory = self.work_directory / "head"

    @property
    def has_staged_head(self) -> bool:
        return self._result_path.exists()

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        self._check_contents()
        self.work_directory.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.work_directory / "lock", timeout=0).acquire()
        except Timeout:
            raise ValueError(f"another run is training into {self._output_directory}") from None
        with lock:
            yield

    def check_plan(
        self, checkpoint: Checkpoint, head_kind: list[Any], data_path: Path | None
    ) -> bool:
        """Refuse to resume with another model, kind of head or data file.

        Returns False if 0.3.0 began the run, so that its first inputs can't be fully verified.
        """
        plan: dict[str, Any] = {
            "version of the model's files": compute_model_digest(checkpoint),
            "kind of head": head_kind,
            "data file": data_path and compute_file_digest(data_path),
        }
        has_work = self.has_staged_head or any(self.work_directory.glob("texts-*"))
        stored_plan = {}
        if has_work and self._plan_path.exists():
            stored_plan = json.loads(self._plan_path.read_bytes())
        matches = {
            key: stored_plan[key] == value for key, value in plan.items() if key in stored_plan
        }
        is_legacy = "model" in stored_plan
        if is_legacy and "data file" not in stored_plan:
            matches["model"] = checkpoint.compute_fingerprint() in stored_plan["model"]
            matches["data file"] = stored_plan["data"] == (
                data_path and [data_path.name, data_path.stat().st_size]
            )
        for key, is_same in matches.items():
            if not is_same:
                advice = "repeat that command on the same files, or delete that directory"
                raise ValueError(f"{self.work_directory} holds a run with another {key}; {advice}")
        write_atomically(self._plan_path, json.dumps(stored_plan | plan).encode())
        return not is_legacy

    def stage_head(self, files: dict[str, bytes], result: Any) -> None:
        """`result` must be JSON-serializable; `publish_head` returns it."""
        self._staging_directory.mkdir(exist_ok=True)
        for name, content in files.items():
            write_atomically(self._staging_directory / name, content)
        self._check_contents()  # A head or a model may have been added during the run.
        content = json.dumps({"files": list(files), "result": result}).encode()
        write_atomically(self._result_path, content)

    def publish_head(self) -> Any:
        """Install the staged files, and delete the corpus and the checkpoint. Idempotent."""
        staged = json.loads(self._result_path.read_bytes())
        for name in _HEAD_FILES.difference(staged["files"]):  # Left by a replaced head.
            (self._output_directory / name).unlink(missing_ok=True)
        last_name = staged["files"][-1]
        if (self._staging_directory / last_name).exists():
            # An old config must never describe the new weights.
            (self._output_directory / last_name).unlink(missing_ok=True)
        for name in staged["files"]:
            if (self._staging_directory / name).exists():
                (self._staging_directory / name).replace(self._output_directory / name)
        for path in [*self.work_directory.glob("texts-*"), self.checkpoint_path]:
            path.unlink(missing_ok=True)
        return staged["result"]

    def remove_work_directory(self) -> None:
        """Call it after the lock's release: NFS can't remove a directory that has an open file."""
        # Renamed first, since a partly deleted directory would no longer be recognized.
        deleted_directory = self._output_directory / f".{WORK_DIRECTORY_NAME}.deleted"
        shutil.rmtree(deleted_directory, ignore_errors=True)
        shutil.rmtree(self.work_directory.replace(deleted_directory))

    def _check_contents(self) -> None:
        directory = self._output_directory
        if _has_model_files(directory):
            raise ValueError(f"{directory} holds a model; give the head a directory of its own")
        work_file_names = {path.name for path in self.work_directory.glob("[!.]*")}
        if work_file_names - {"lock"} and "plan.json" not in work_file_names:
            raise ValueError(f"{self.work_directory} isn't Forerun's; give another directory")
        existing_names = sorted(name for name in _HEAD_FILES if (directory / name).exists())
        # Forerun 0.3.0 wrote in place, so a kill could leave the weights without their config.
        is_partial_export = (
            existing_names == [self._head_files[0]] and self.checkpoint_path.exists()
        )
        if existing_names and not (self._overwrite or self.has_staged_head or is_partial_export):
            advice = "--overwrite replaces the head"
            raise ValueError(f"{directory} already has {existing_names[0]}; {advice}")


def _has_model_files(directory: Path) -> bool:
    """Whether a head would replace a model, or fail to load beside an adapter or a GGUF file."""
    config_path = directory / "config.json"
    if config_path.exists() and b"draft_vocab_size" not in config_path.read_bytes():
        return True
    file_names = [path.name for path in directory.glob("*")]
    return lora.CONFIG_FILE in file_names or bool(list_models(file_names))
