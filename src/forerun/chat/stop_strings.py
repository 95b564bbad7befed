"""Finds strings in text that arrives in pieces."""

from collections.abc import Sequence


def split_at_stop_string(text: str, stop_strings: Sequence[str]) -> tuple[str, str | None, str]:
    """Return the text before the first stop string, that string, and the text after it.

    Without a match, the second item is None and the third is the longest suffix of `text` that
    is a prefix of a stop string.
    """
    matches = [(text.find(stop), stop) for stop in stop_strings if stop in text]
    if matches:
        start, stop = min(matches)
        return text[:start], stop, text[start + len(stop) :]
    max_stop_length = max(map(len, stop_strings), default=0)
    for start in range(max(len(text) - max_stop_length, 0), len(text)):
        if any(stop.startswith(text[start:]) for stop in stop_strings):
            return text[:start], None, text[start:]
    return text, None, ""
