"""Some editors start a UTF-8 file with a byte order mark, which transformers reads as content."""

import codecs
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from forerun.weights.files import list_directory

_TEXT_SUFFIXES = (".json", ".txt")


@contextmanager
def open_unmarked_directory(directory: Path) -> Iterator[Path]:
    """Yield `directory`, or a temporary mirror if one of its `_TEXT_SUFFIXES` files has a mark."""
    marked_names = {path.name for path in directory.iterdir() if _has_mark(path)}
    if not marked_names:
        yield directory
        return
    with tempfile.TemporaryDirectory() as mirror:
        for name in list_directory(directory):
            source = directory.absolute() / name
            target = Path(mirror, name)
            target.parent.mkdir(exist_ok=True)
            if name in marked_names:
                target.write_bytes(source.read_bytes().removeprefix(codecs.BOM_UTF8))
            else:
                target.symlink_to(source)
        yield Path(mirror)


def remove_template_marks(template: Any) -> Any:
    """`template` is a tokenizer's `chat_template`: None, a string, or strings by name.

    Converters copy a template file's mark into tokenizer_config.json and GGUF metadata.
    """
    if isinstance(template, dict):
        return {name: remove_template_marks(source) for name, source in template.items()}
    return template.removeprefix("\ufeff") if isinstance(template, str) else template


def _has_mark(path: Path) -> bool:
    if path.suffix not in _TEXT_SUFFIXES:
        return False
    try:
        with path.open("rb") as file:
            return file.read(len(codecs.BOM_UTF8)) == codecs.BOM_UTF8
    except OSError:  # transformers reports the error if it needs the file.
        return False
