"""`forerun chat`."""

import contextlib
import io
import sys
from typing import Annotated

import typer

from forerun.cli.display import print_completion
from forerun.cli.errors import describe_error
from forerun.cli.generate import create_initial_messages
from forerun.cli.interrupts import restore_interrupts
from forerun.cli.options import ModelFlags, SettingFlags, ShowDraftsFlag
from forerun.prompt_files import check_decoded_text, decode_stream


def chat(
    model_flags: ModelFlags,
    setting_flags: SettingFlags,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    show_drafts: ShowDraftsFlag = False,
) -> None:
    """Talk with a model. Each turn processes only its new tokens."""
    options = setting_flags.build_options()
    llm = model_flags.load_llm()
    messages = create_initial_messages(system)
    if not llm.has_chat_template:
        raise ValueError(f"{model_flags.model} has no chat template; use `forerun generate`")
    is_interactive = sys.stdin.isatty()
    if is_interactive:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (importing it gives `input` line editing)
        typer.secho("/new starts over. Ctrl-C drops a reply; Ctrl-D leaves.", dim=True, err=True)
    stdin_stream = None if is_interactive else decode_stream(sys.stdin.buffer)  # type: ignore[arg-type]
    while True:
        try:
            line = input("> ").rstrip() if stdin_stream is None else _read_message(stdin_stream)
        except EOFError:
            return
        if line.lstrip() == "/new":
            messages = create_initial_messages(system)
        elif line:
            request_messages = [*messages, {"role": "user", "content": line}]
            try:
                with restore_interrupts():
                    result = print_completion(llm.stream(request_messages, **options), show_drafts)
                messages = [*request_messages, result.message]
            except (KeyboardInterrupt, ValueError, MemoryError) as error:
                if not is_interactive:
                    raise
                cause = describe_error(error) or "Stopped"
                typer.echo(f"\n{cause}; that turn is left out.", err=True)


def _read_message(stdin_stream: io.TextIOWrapper) -> str:
    line = stdin_stream.readline()
    if not line:
        raise EOFError
    check_decoded_text(line, "standard input")
    return line.rstrip()
