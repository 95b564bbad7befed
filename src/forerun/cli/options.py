"""Flags that several commands share, each declared once."""

import functools
import inspect
import json
import logging
import math
import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, is_dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from typer import Option

from forerun.defaults import DEFAULT_MODEL
from forerun.prompt_files import build_json_object, read_bounded_text

if TYPE_CHECKING:
    from pydantic.fields import FieldInfo

    from forerun.llm import LLM


@dataclass
class TargetFlags:
    model: Annotated[str, Option("--model", "-m", help="A Hub id, a directory or a GGUF file.")] = (
        DEFAULT_MODEL
    )
    revision: Annotated[str | None, Option(help="A Hub branch, tag or commit.")] = None
    lora: Annotated[str | None, Option(help="A PEFT adapter's Hub id or directory.")] = None
    weights: Annotated[str, Option(help="auto, float32, or the lossy int8 or int4.")] = "auto"
    kv_cache_dtype: Annotated[str, Option(help="auto, or the lossy int8.")] = "auto"
    device: Annotated[str, Option(help="auto, cpu, cuda, cuda:N or mps.")] = "auto"
    backend: Annotated[str, Option(help="auto, native, torch, triton, transformers.")] = "auto"
    threads: Annotated[int | None, Option(help="CPU threads. Default: physical cores.")] = None

    def load_target(self, **overrides: Any) -> "LLM":
        from forerun.loading import load

        logger = logging.getLogger("forerun")
        logger.handlers = [logging.StreamHandler()]
        logger.propagate = False
        logger.setLevel(logging.INFO)
        warnings.showwarning = lambda message, *_: logger.warning("%s", message)
        return load(**asdict(self) | overrides)


@dataclass
class ModelFlags(TargetFlags):
    draft: Annotated[
        list[str] | None,
        Option(help="auto (default), none, lookup, mtp, layers:E, a model or a head. Repeatable."),
    ] = None
    eagle_taps: Annotated[
        str | None, Option(metavar="A,B,C", help="The layers whose inputs an EAGLE-3 head reads.")
    ] = None

    def build_load_arguments(self) -> dict[str, Any]:
        """Keyword arguments for `forerun.load`."""
        draft = [name for name in self.draft or ["auto"] if name.lower() != "none"]
        return asdict(self) | {
            "draft": draft,
            "eagle_taps": _parse_list("eagle-taps", self.eagle_taps),
        }

    def load_llm(self) -> "LLM":
        return self.load_target(**self.build_load_arguments())


def check_output_path(flag: str, path: Path, suffixes: Sequence[str]) -> None:
    """Refuse a path before the work whose result it is to hold. An existing file is unchanged."""
    if path.suffix.lower() not in suffixes:
        expected = " or ".join(suffixes)
        raise ValueError(f"--{flag} takes a file name that ends in {expected}, not {str(path)!r}")
    try:
        is_new = not path.exists()
        path.open("ab").close()
        if is_new:
            path.resolve().unlink()
    except OSError as error:
        raise ValueError(f"--{flag} can't write {path}: {error.strerror}") from None


def _read_file(flag: str, path: str) -> str:
    try:
        with open(path, "rb") as stream:
            return read_bounded_text(stream, f"--{flag}'s file")
    except OSError as error:
        raise ValueError(f"--{flag} can't read the file {path!r:.200}: {error.strerror}") from None


def _read_json(flag: str, argument: str) -> Any:
    """`argument` is inline JSON or a file path."""
    if not argument:
        return argument  # `Settings` reports the invalid value.
    text = argument if argument.lstrip().startswith(("{", "[")) else _read_file(flag, argument)
    try:
        value = json.loads(text, object_pairs_hook=build_json_object)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"--{flag} isn't valid JSON: {error}") from None
    if value is None:  # It would leave the setting unset.
        raise ValueError(f"--{flag}'s file holds only null")
    return value


def _read_grammar(argument: str) -> str:
    """`argument` is a file path or a Lark grammar, each of whose rules has a colon."""
    is_inline = ":" in argument and not os.path.isfile(argument)
    return argument if is_inline else _read_file("grammar", argument)


def _parse_list(flag: str, text: str | None) -> Any:
    try:
        return text and json.loads(text if text.lstrip().startswith("[") else f"[{text}]")
    except (ValueError, RecursionError):
        raise ValueError(f"--{flag} takes comma-separated numbers, not {text!r:.80}") from None


def _parse_logit_bias(entries: list[str]) -> dict[int, float]:
    try:
        pairs = [entry.split("=") for entry in entries]
        biases = {int(token): float(bias) for token, bias in pairs}
    except ValueError:
        raise ValueError("--logit-bias takes ID=BIAS, such as 198=-5") from None
    for token, bias in pairs:
        if float(bias) != biases[int(token)] and not math.isnan(float(bias)):
            raise ValueError(f"--logit-bias gives token {int(token)} two different values")
    return biases


def _parse_early_exit(text: str) -> Any:
    try:
        return json.loads(text.lower())
    except ValueError:
        return text  # `Settings` reports the invalid value.


class _TextFlag(NamedTuple):
    """The syntax of a setting that is not a plain number, string or boolean."""

    parse: Callable[[Any], Any]
    is_repeatable: bool = False
    metavar: str | None = None


_TEXT_FLAGS = {
    "json_schema": _TextFlag(functools.partial(_read_json, "json-schema")),
    "tools": _TextFlag(functools.partial(_read_json, "tools")),
    "grammar": _TextFlag(_read_grammar),
    "tool_choice": _TextFlag(str),
    "choices": _TextFlag(list, is_repeatable=True),
    "stop_token_ids": _TextFlag(
        lambda texts: _parse_list("stop-token-ids", ",".join(texts)), is_repeatable=True
    ),
    "logit_bias": _TextFlag(_parse_logit_bias, is_repeatable=True, metavar="ID=BIAS"),
    "stop": _TextFlag(list, is_repeatable=True),
    "acceptance": _TextFlag(str),
    "draft_k": _TextFlag(lambda text: int(text) if text.isdecimal() else text),
    "tree": _TextFlag(functools.partial(_parse_list, "tree")),
    "early_exit": _TextFlag(_parse_early_exit),
}
_SHORT_FLAGS = {"max_tokens": ["-n"]}


def _declare_flag(name: str, field: "FieldInfo") -> inspect.Parameter:
    value_type: Any = field.annotation
    flag = name.replace("_", "-")
    if value_type in (bool, bool | None) and field.default is not False:
        flag += f"/--no-{flag}"
    option = Option(f"--{flag}", *_SHORT_FLAGS.get(name, ()), help=field.description)
    if text_flag := _TEXT_FLAGS.get(name):
        value_type = str
        option.metavar = text_flag.metavar
        if text_flag.is_repeatable:
            value_type = list[str]
            option.help += " Repeatable."
    annotation = Annotated[value_type | None, option]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


class SettingFlags(SimpleNamespace):
    """A flag for each setting that has a description. An unset flag is None."""

    @staticmethod
    def list_parameters() -> list[inspect.Parameter]:
        from forerun.sampling.settings import SETTING_FIELDS

        return [
            _declare_flag(name, field)
            for name, field in SETTING_FIELDS.items()
            if field.description
        ]

    def build_options(self, **overrides: Any) -> Any:
        """Keyword arguments for `LLM.generate`, validated before a model is loaded.

        Batch keys hash these values, so they are returned as parsed, not as `Settings` holds them.
        """
        from forerun.sampling.settings import Settings

        options = vars(self) | overrides
        for name, text_flag in _TEXT_FLAGS.items():
            if options[name] is not None:
                options[name] = text_flag.parse(options[name])
        Settings.from_options(options)
        return options


ShowDraftsFlag = Annotated[
    bool, Option("--show-drafts", help="Color each token by the drafter that proposed it.")
]


def _list_group_parameters(annotation: Any) -> list[inspect.Parameter]:
    """Empty if `annotation` is not a group of flags."""
    if annotation is SettingFlags:
        return SettingFlags.list_parameters()
    is_group = isinstance(annotation, type) and is_dataclass(annotation)
    return list(inspect.signature(annotation).parameters.values()) if is_group else []


def expand_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Expose the members of a command's flag groups to Typer as individual options."""
    own_parameters = inspect.signature(command).parameters
    groups = {
        name: _list_group_parameters(parameter.annotation)
        for name, parameter in own_parameters.items()
    }

    @functools.wraps(command)
    def run_command(**values: Any) -> None:
        for name, members in groups.items():
            if members:
                arguments = {member.name: values.pop(member.name) for member in members}
                values[name] = own_parameters[name].annotation(**arguments)
        command(**values)

    parameters = [parameter for name, parameter in own_parameters.items() if not groups[name]]
    for members in groups.values():
        parameters += members
    parameters = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in parameters]
    run_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run_command
