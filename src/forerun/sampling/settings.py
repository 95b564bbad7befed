"""A request's settings. The CLI's flags, the API's fields and a batch line's keys derive from them.

`forerun generate --help` imports this module, so it must not import torch or NumPy.
"""

import difflib
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Literal, Self, TypedDict

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    FailFast,
    Field,
    SkipValidation,
    ValidationError,
    model_validator,
)

from forerun.errors import InputTypeError, InputValueError
from forerun.sampling.tree_shapes import parse_tree_shape

# A transformers LogitsProcessor: (ids [1, length], scores [1, vocabulary]) -> scores.
Processor = Callable[[Any, Any], Any]
MAX_DEPTH = 48  # of a draft token below its tree's root
GRAMMAR_SETTINGS = ("json_object", "json_schema", "regex", "grammar", "choices")
# These need a prompt that is a list of messages.
CHAT_SETTINGS = (
    *("tools", "tool_choice", "parallel_tool_calls", "enable_thinking", "reasoning_effort"),
    *("chat_template_kwargs", "continue_final_message", "schema_description"),
)
# At most one setting of each pair may differ from its default.
_EXCLUSIVE_PAIRS = (
    *itertools.combinations(GRAMMAR_SETTINGS, 2),
    ("tree", "draft_k"),
    ("tree", "acceptance"),
)


def _convert_numpy_scalar(value: Any) -> Any:
    """Strict validation would reject NumPy's integers, and read its booleans as floats."""
    return value.item() if getattr(value, "ndim", None) == 0 else value


def _convert_sequence(value: Any) -> Any:
    if isinstance(value, str):
        return [value]
    return list(value) if isinstance(value, Sequence) else value


def _convert_model_class(value: Any) -> Any:
    is_model_class = isinstance(value, type) and issubclass(value, BaseModel)
    return value.model_json_schema() if is_model_class else value


_TOP_K_HELP = "Sample among the K likeliest; 0 is off."
# Without `FailFast`, pydantic builds an error for every invalid item.
type _List[T] = Annotated[list[T], FailFast(), BeforeValidator(_convert_sequence)]
_TokenId = Annotated[int, Field(ge=0), BeforeValidator(_convert_numpy_scalar)]
_LogitBias = Annotated[Mapping[_TokenId, Annotated[float, Field(le=1e30)]], FailFast()]


class CommonSettings(BaseModel):
    """The settings that have the same name and type in the library and in the HTTP API.

    Each description is a flag's help text.
    """

    model_config = ConfigDict(strict=True, frozen=True, extra="forbid", defer_build=True)

    max_tokens: int | None = Field(default=None, ge=1, description="Longest reply.")
    min_tokens: int = Field(default=0, ge=0, description="Tokens before the reply may end.")
    temperature: float = Field(default=0.0, ge=0, le=1e6, description="0 is greedy.")
    top_k: Annotated[int, AfterValidator(lambda count: max(count, 0))] = Field(
        default=0, ge=-1, description=_TOP_K_HELP
    )
    top_p: float = Field(
        default=1.0, ge=0, le=1, description="Sample within this much probability."
    )
    min_p: float = Field(
        default=0.0, ge=0, le=1, description="Least probability, relative to the best."
    )
    repetition_penalty: float = Field(default=1.0, ge=1e-6, le=1e6, description="1 is off.")
    presence_penalty: float = Field(
        default=0.0, ge=-100, le=100, description="For tokens in the reply."
    )
    frequency_penalty: float = Field(
        default=0.0, ge=-100, le=100, description="Per use in the reply."
    )
    seed: int | None = Field(
        default=None, ge=-(2**63), lt=2**64, description="The same seed gives the same text."
    )
    speculate: bool = True
    regex: str | None = Field(default=None, description="A pattern for the whole reply.")
    grammar: str | None = Field(
        default=None, description="A Lark grammar for the reply, or its file."
    )
    choices: Annotated[_List[str], Field(min_length=1)] | None = Field(
        default=None, description="A permitted reply."
    )
    stop_token_ids: _List[_TokenId] = Field(default=[], description="End at this token.")
    ignore_eos: bool = Field(default=False, description="Don't end at the model's EOS.")
    skip_special_tokens: bool = Field(default=True, description="Omit special tokens' text.")
    include_stop_str_in_output: bool = Field(default=False, description="Keep the stop string.")
    logprobs_mode: Literal["raw", "processed"] = "raw"


class Settings(CommonSettings):
    """All settings. Use `from_options` for a caller's input."""

    top_k: int = Field(default=0, ge=0, description=_TOP_K_HELP)  # Only HTTP clients send -1.
    json_object: bool = Field(default=False, description="Reply with a JSON object.")
    json_schema: Annotated[Mapping[Any, Any], BeforeValidator(_convert_model_class)] | None = Field(
        default=None, description="A JSON schema for the reply, or its file."
    )
    logit_bias: _LogitBias = Field(default={}, description="Add to a token's logit.")
    stop: _List[Annotated[str, Field(min_length=1)]] = Field(
        default=[], description="End before this text."
    )
    logprobs: int | None = Field(default=None, ge=0, le=100)
    logits_processors: _List[Processor] | None = None  # empty: disables the model's too
    acceptance: Literal["match", "ratio"] = Field(
        default="match", description="match, or the classic ratio rule."
    )
    draft_k: Annotated[int, Field(ge=1, le=MAX_DEPTH)] | Literal["adaptive"] | None = Field(
        default=None, description="A chain of N draft tokens, or adaptive."
    )
    tree: SkipValidation[Sequence[int] | Sequence[Sequence[int]] | None] = Field(
        default=None, description="TOTAL,DEPTH,TOP_K, or rank paths in JSON."
    )
    early_exit: Annotated[float, Field(gt=0, le=1)] | bool = Field(
        default=False,
        description="Lossy: exit at this confidence, or at the heads' own with 'true'.",
    )
    guidance_scale: float | None = Field(
        default=None, ge=-1e6, le=1e6, description="Classifier-free guidance; 1 is off."
    )
    negative_prompt: Any = None
    tools: _List[Any] = Field(default=[], description="A JSON list of tools, or its file.")
    tool_choice: str | Mapping[str, Any] = Field(
        default="auto", description="auto, none, required or a tool's name."
    )
    parallel_tool_calls: bool = True
    enable_thinking: bool | None = Field(default=None, description="Reason before answering.")
    reasoning_effort: str | None = Field(default=None, description="none, low, medium or high.")
    chat_template_kwargs: Annotated[Mapping[str, Any], FailFast()] = {}
    continue_final_message: bool = False
    schema_description: str | None = None
    trace: bool = False

    @model_validator(mode="after")
    def _check_tree_and_conflicts(self) -> Self:
        parse_tree_shape(self.tree)
        values = vars(self)
        for pair in _EXCLUSIVE_PAIRS:
            if all(_is_enabled(name, values) for name in pair):
                conflict = " and ".join(f"{name}={values[name]!r:.40}" for name in pair)
                raise InputValueError(f"give only one of {conflict}")
        return self

    def list_grammar_settings(self) -> list[str]:
        """Return the names of the enabled `GRAMMAR_SETTINGS`, of which there is at most one."""
        return [name for name in GRAMMAR_SETTINGS if _is_enabled(name, vars(self))]

    @classmethod
    def from_options(cls, *layers: Mapping[str, Any]) -> Self:
        """Later layers override earlier ones as in `override_options`, except with None.

        Raises InputTypeError or InputValueError for the first invalid setting.
        """
        values: dict[str, Any] = {}
        for layer in layers:
            overrides = {}
            for name, value in layer.items():
                _check_name(name)
                if value is not None:
                    overrides[name] = _convert_numpy_scalar(value)
            values = override_options(values, overrides)
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise _convert_error(error) from None


SETTING_FIELDS = Settings.model_fields


class Options(TypedDict, total=False):
    """`Settings` as keyword arguments, for type checkers. None leaves one at its default."""

    max_tokens: int | None
    min_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None
    seed: int | None
    stop: str | Sequence[str] | None
    logprobs: int | None
    logits_processors: Sequence[Processor] | None
    speculate: bool | None
    acceptance: str | None
    draft_k: int | str | None
    tree: Sequence[int] | Sequence[Sequence[int]] | None
    early_exit: float | bool | None
    json_object: bool | None
    json_schema: Mapping[str, Any] | type[BaseModel] | None
    regex: str | None
    grammar: str | None
    choices: Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    ignore_eos: bool | None
    skip_special_tokens: bool | None
    include_stop_str_in_output: bool | None
    logprobs_mode: str | None
    guidance_scale: float | None
    negative_prompt: Any
    tools: Sequence[Mapping[str, Any] | Callable[..., Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    enable_thinking: bool | None
    reasoning_effort: str | None
    chat_template_kwargs: Mapping[str, Any] | None
    continue_final_message: bool | None
    schema_description: str | None
    trace: bool | None


def override_options(defaults: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """An override replaces the default of the same name, and the defaults that it excludes."""
    options = dict(defaults)
    for pair in _EXCLUSIVE_PAIRS:
        for name, excluded_name in itertools.permutations(pair):
            if _is_enabled(name, overrides):
                options.pop(excluded_name, None)
    return {**options, **overrides}


def _is_enabled(name: str, options: Mapping[str, Any]) -> bool:
    """The value may be unvalidated, such as an array, for which `==` doesn't give a bool."""
    value = options.get(name)
    default = SETTING_FIELDS[name].default
    return value is not None and not (isinstance(value, type(default)) and value == default)


def _check_name(name: str) -> None:
    if name not in SETTING_FIELDS:
        close_matches = difflib.get_close_matches(name, SETTING_FIELDS, 1)
        hint = (
            f"did you mean {close_matches[0]!r}?"
            if close_matches
            else f"the settings are {', '.join(SETTING_FIELDS)}"
        )
        raise InputTypeError(f"unknown setting {name!r}; {hint}")


def _convert_error(error: ValidationError) -> Exception:
    """Describe the first invalid value as "<setting> must <requirement>, not <value>"."""
    details = error.errors()
    location = details[0]["loc"]
    value = details[0]["input"]
    error_type = details[0]["type"]
    if not location:  # Raised by the model validator.
        cause: Exception = details[0]["ctx"]["error"]
        return cause
    subject = location[0]
    if location[-1] == "[key]":
        subject = f"a key of {subject}"
    elif isinstance(location[-1], int):
        subject = f"{subject}[{location[-1]}]"
    # Each branch of a union has its own error, of the form "Input should <requirement>".
    requirements = " or ".join(
        detail["msg"].partition(" should ")[2].replace("a valid dictionary", "given as a dict")
        for detail in details
        if detail["loc"][0] == location[0] and detail["input"] is value
    )
    has_wrong_type = error_type.endswith("_type") or (
        error_type == "literal_error" and not isinstance(value, str)
    )
    error_class = InputTypeError if has_wrong_type else InputValueError
    return error_class(f"{subject} must {requirements}, not {value!r:.80}")
