"""`forerun generate`."""

import json
import sys
import threading
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from forerun.cli.display import print_completion
from forerun.cli.options import ModelFlags, SettingFlags, ShowDraftsFlag, check_output_path
from forerun.prompt_files import read_bounded_text, replace_nonfinite

_STDIN_NOTICE_SECONDS = 3


def generate(
    model_flags: ModelFlags,
    setting_flags: SettingFlags,
    prompt: Annotated[str, Argument(help="Redirected standard input is appended to it.")] = "-",
    raw: Annotated[bool, Option("--raw", help="Continue the text; no chat template.")] = False,
    system: Annotated[str | None, Option(help="A system message.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print the result as JSON.")] = False,
    logprobs: Annotated[int | None, Option(help="With --json: alternatives per token.")] = None,
    show_drafts: ShowDraftsFlag = False,
    trace: Annotated[
        Path | None, Option(metavar="FILE.html", help="Save a page that shows each step's tree.")
    ] = None,
) -> None:
    """Answer one prompt."""
    if logprobs is not None and not as_json:
        raise ValueError("--logprobs needs --json")
    if show_drafts and as_json:
        raise ValueError("--show-drafts has no effect with --json")
    if raw and system is not None:
        raise ValueError("--system needs the chat template, which --raw turns off")
    if trace:
        check_output_path("trace", trace, (".html", ".htm"))
    prompt = _read_prompt(prompt)
    options = setting_flags.build_options(logprobs=logprobs, trace=bool(trace))
    llm = model_flags.load_llm()
    if system is not None and not llm.has_chat_template:
        raise ValueError(f"--system needs a chat template, and {model_flags.model} has none")
    is_raw_prompt = raw or not llm.has_chat_template
    messages = [*create_initial_messages(system), {"role": "user", "content": prompt}]
    llm_prompt = prompt if is_raw_prompt else messages
    if as_json:
        result = llm.generate(llm_prompt, **options)
        print(json.dumps(replace_nonfinite(asdict(result))))
    else:
        result = print_completion(llm.stream(llm_prompt, **options), show_drafts)
    if trace:
        from forerun.cli.trace_page import render_trace_page

        page = render_trace_page(result, llm.tokenizer, model_flags.model, prompt)
        trace.write_text(page, encoding="utf-8")


def _read_prompt(argument: str) -> str:
    """Join the argument and redirected standard input with a blank line."""
    is_redirected = sys.stdin is not None and not sys.stdin.isatty()
    if argument == "-" and not is_redirected:
        raise ValueError("give a prompt, as an argument or on standard input")
    parts = ["" if argument == "-" else argument, _read_stdin() if is_redirected else ""]
    if not any(parts):
        raise ValueError("the prompt is empty")
    return "\n\n".join(filter(None, parts))


def _read_stdin() -> str:
    # A parent process may have passed on a pipe that it never writes to or closes.
    notice = "Waiting for the end of standard input; redirect it from /dev/null if there is none."
    timer = threading.Timer(_STDIN_NOTICE_SECONDS, print, [notice], {"file": sys.stderr})
    timer.start()
    try:
        text = read_bounded_text(sys.stdin.buffer, "standard input")  # type: ignore[arg-type]
    finally:
        timer.cancel()
    return text.removesuffix("\n")


def create_initial_messages(system: str | None) -> list[dict[str, str]]:
    return [] if system is None else [{"role": "system", "content": system}]
