"""Finds the files that a GGUF model's name refers to."""

import re
from collections.abc import Collection, Iterable
from pathlib import Path

from forerun.errors import ModelError
from forerun.weights.files import ModelFiles, list_directory

_SPLIT_SUFFIX = r"-(\d{5})-of-(\d{5})\.gguf"
# llama.cpp's names for vision encoders, importance matrices and draft heads.
_AUXILIARY_FILE = re.compile(r"mmproj|imatrix\.gguf|^(mtp|dflash|dspark|eagle3)-")


def find_gguf_files(source: str, revision: str | None) -> tuple[ModelFiles, list[str]] | None:
    """The directory and the parts of `source`, if it is a GGUF file or "org/repo:TYPE"."""
    path = Path(source).expanduser()
    if _is_gguf_file(path):
        return ModelFiles(str(path.parent), bool, revision), _list_parts(path.name)
    repository, _, tag = source.rpartition(":")
    if path.exists():
        return None
    if not repository:
        if path.suffix == ".gguf":
            raise ModelError(f"the file {source} doesn't exist")
        return None

    def has_weights(directory: Path) -> bool:
        filenames = list_directory(directory)
        matches = _match_tag(filenames, tag)
        return len(matches) == 1 and set(_list_parts(matches[0])) <= set(filenames)

    files = ModelFiles(repository, has_weights, revision, needs_metadata=False)
    matches = _match_tag(files.list_files(), tag)
    if len(matches) != 1:
        choices = ", ".join(matches or list_models(files.list_files())) or "none"
        count = "several GGUF files" if matches else "no GGUF file"
        raise ModelError(f"{repository} has {count} of type {tag!r}; it has {choices:.500}")
    return files, _list_parts(matches[0])


def _is_gguf_file(path: Path) -> bool:
    """Ollama's and the Hub's caches hold GGUF files without their extension."""
    if not path.is_file():
        return False
    try:
        with path.open("rb") as file:
            return path.suffix.lower() == ".gguf" or file.read(4) == b"GGUF"
    except OSError as error:
        raise ModelError(f"can't read {path}: {error.strerror}") from error


def _list_parts(filename: str) -> list[str]:
    """The names of all parts of a split file, given any one."""
    match = re.fullmatch(f"(.*){_SPLIT_SUFFIX}", filename)
    if not match or not int(match[3]):
        return [filename]
    return [f"{match[1]}-{i + 1:05}-of-{match[3]}.gguf" for i in range(int(match[3]))]


def list_models(filenames: Iterable[str]) -> list[str]:
    """The first part of each GGUF file, except auxiliary files."""
    return sorted(
        {
            _list_parts(name)[0]
            for name in filenames
            if name.endswith(".gguf") and not _AUXILIARY_FILE.search(Path(name).name)
        }
    )


def _match_tag(filenames: Collection[str], tag: str) -> list[str]:
    """The file named `tag`, or the models whose names end in it, or else those that contain it."""
    if tag in filenames:
        return [tag]
    models = list_models(filenames)

    def search_models(suffix_pattern: str) -> list[str]:
        pattern = re.compile(rf"(^|[-._/]){re.escape(tag)}{suffix_pattern}", re.IGNORECASE)
        return list(filter(pattern.search, models))

    matches = search_models(rf"(\.gguf|{_SPLIT_SUFFIX})?$") or search_models("[-.]")
    # Some repositories have both Q4_K_M and UD-Q4_K_M.
    return [name for name in matches if f"ud-{tag.lower()}" not in name.lower()] or matches
