"""The `forerun` command. Commands import torch only once they run, so that --help is fast."""

import sys
from typing import Annotated, NoReturn

import typer

from forerun.cli.batch import batch
from forerun.cli.bench import bench
from forerun.cli.cache import clean_cache, list_cache
from forerun.cli.chat import chat
from forerun.cli.errors import describe_error
from forerun.cli.generate import generate
from forerun.cli.interrupts import restore_interrupts
from forerun.cli.options import expand_option_groups
from forerun.cli.serve import serve
from forerun.cli.train import train

_INTERRUPTED_STATUS = 130


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"forerun {version('forerun')}")
        raise typer.Exit


def _declare_global_flags(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    pass


def create_app(has_options: bool = True) -> typer.Typer:
    """Without options the app can only list its commands, but it doesn't import pydantic."""
    app = typer.Typer(
        help="Generate text with a Hugging Face model: "
        "faster by speculation, with the same output.",
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    app.callback()(_declare_global_flags)
    for command in (generate, chat, batch, serve, bench, train):
        callback = expand_option_groups(command) if has_options else lambda: None
        app.command(command.__name__, help=command.__doc__)(callback)
    cache_app = typer.Typer(help="Manage the packed models.", no_args_is_help=True)
    app.add_typer(cache_app, name="cache")
    cache_app.command("list")(list_cache)
    cache_app.command("clean")(clean_cache)
    return app


def main() -> None:
    try:
        with restore_interrupts():
            app = create_app(has_options=sys.argv[1:] not in ([], ["--help"], ["--version"]))
            app()
    except KeyboardInterrupt:
        _exit_with_message("interrupted", _INTERRUPTED_STATUS)
    except SystemExit as exit_request:
        if exit_request.code == _INTERRUPTED_STATUS:  # Typer's translation of KeyboardInterrupt
            _exit_with_message("interrupted", _INTERRUPTED_STATUS)
        raise
    except Exception as error:
        if (cause := describe_error(error)) is None:
            raise
        _exit_with_message(cause, 1)


def _exit_with_message(message: str, status: int) -> NoReturn:
    print(f"forerun: {message}", file=sys.stderr)
    sys.exit(status)
