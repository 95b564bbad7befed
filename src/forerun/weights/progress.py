"""The progress bars of a first load."""

import sys
from collections.abc import Iterable, Sequence


def track_progress[T](items: Sequence[T], description: str) -> Iterable[T]:
    """Iterate over `items`, with a transient bar if standard error is a terminal."""
    if not (sys.stderr and sys.stderr.isatty()):
        return items
    from rich.console import Console
    from rich.progress import track

    console = Console(stderr=True)
    return track(items, description, auto_refresh=False, console=console, transient=True)
