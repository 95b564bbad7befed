"""Terminal output. The answer streams to stdout; reasoning, statistics and progress to stderr."""

import json
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, TextIO

import typer

if TYPE_CHECKING:
    from forerun.engine.results import Chunk, Result

_SOURCE_COLORS = {
    "lookup": "cyan",
    "model": "green",
    "eagle": "magenta",
    "mtp": "magenta",
    "dflash": "magenta",
    "pointer": "magenta",
    "exit": "yellow",
    "grammar": "blue",
}
# Escaped on a terminal, so that generated text can't inject control sequences.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def print_completion(chunks: Iterable["Chunk"], show_drafts: bool) -> "Result":
    from forerun.engine.results import Result

    received_chunks = []
    is_reasoning = False
    for chunk in chunks:
        received_chunks.append(chunk)
        if chunk.reasoning:
            is_reasoning = True
            text = _escape_for_stream(chunk.reasoning, sys.stderr)
            typer.secho(text, dim=True, err=True, nl=False)
        if is_reasoning and (chunk.content or chunk.finish_reason):
            is_reasoning = False
            typer.echo("\n", err=True)
        text = _escape_for_stream(chunk.content, sys.stdout)
        if show_drafts and text and chunk.source in _SOURCE_COLORS:
            text = typer.style(text, fg=_SOURCE_COLORS[chunk.source])
        print(text, end="", flush=True)
    result = Result.join(received_chunks)
    calls = [json.dumps(call["function"]) for call in result.message.get("tool_calls", ())]
    print("\n" if calls and result.message["content"] else "", "\n".join(calls), sep="", flush=True)
    if show_drafts:
        sources = [chunk.source for chunk in received_chunks]
        counts = (
            typer.style(f"{sources.count(name)} from {name}", fg=_SOURCE_COLORS.get(name))
            for name in sorted(set(sources))
        )
        typer.echo(", ".join(counts), err=True)
    typer.secho(format_summary(result), dim=True, err=True)
    return result


def _escape_for_stream(text: str, stream: TextIO) -> str:
    if not stream.isatty():
        return text
    return _CONTROL_CHARACTERS.sub(lambda match: repr(match[0])[1:-1], text)


@contextmanager
def show_progress(total: float | None) -> Iterator[Callable[[float, str], None]]:
    """Yield `report_progress(completed, description)`. Without a terminal, it logs periodically.

    Only those calls redraw the bar, since a refresh thread would compete for a CPU core.
    """
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

    console = Console(stderr=True)
    next_update_time = 0.0
    columns = BarColumn(20), TaskProgressColumn(), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=console, auto_refresh=False, transient=True) as bar:
        task = bar.add_task("", total=total)

        def report_progress(completed: float, description: str) -> None:
            nonlocal next_update_time
            if time.monotonic() >= next_update_time:
                next_update_time = time.monotonic() + (0.2 if console.is_terminal else 30)
                bar.update(task, completed=completed, description=description, refresh=True)
                if not console.is_terminal:
                    percentage = f"{min(completed / total, 1):4.0%} " if total else ""
                    typer.echo(percentage + description, err=True)

        yield report_progress


def print_notice(message: str) -> None:
    """`sys.stderr` is looked up on each call, since a progress bar redirects it."""
    print(message, file=sys.stderr)


def print_table(titles: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    table = Table(titles[0], *(Column(title, justify="right") for title in titles[1:]), box=None)
    for row in rows:
        table.add_row(*(Text(str(value)) for value in row))
    Console().print(table)


def format_summary(result: "Result") -> str:
    stats = result.stats
    cached = f" ({stats.cached_tokens} cached)" if stats.cached_tokens else ""
    return (
        f"{stats.new_tokens} tokens, {stats.tokens_per_second:.1f} a second, "
        f"{stats.tokens_per_pass:.2f} a pass; prompt of {stats.prompt_tokens}{cached} "
        f"in {stats.prefill_seconds:.2f} s; finish: {result.finish_reason}"
    )
