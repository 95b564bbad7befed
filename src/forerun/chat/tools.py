"""Validates `tools` and `tool_choice`, and converts typed functions to schemas."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

from pydantic import PydanticUserError, TypeAdapter

from forerun.errors import InputTypeError, InputValueError

Json = dict[str, Any]
_NO_PARAMETERS = {"type": "object", "properties": {}}
# With these, an object may have or need properties that `properties` doesn't list.
_OPEN_KEYWORDS = {"additionalProperties", "patternProperties", "minProperties"}
_OPEN_KEYWORDS |= {"$ref", "allOf", "anyOf", "oneOf"}


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: Json  # a JSON schema
    is_strict: bool


@dataclass(frozen=True)
class ToolSet:
    definitions: list[Json]  # in OpenAI's form, for the prompt
    callable_tools: dict[str, Tool]  # by name
    is_call_required: bool = False
    allows_parallel_calls: bool = True

    @property
    def needs_grammar(self) -> bool:
        is_subset = len(self.callable_tools) < len(self.definitions)
        is_strict = any(tool.is_strict for tool in self.callable_tools.values())
        return self.is_call_required or is_subset or is_strict


def select_tools(tools: Sequence[Any], tool_choice: Any, allows_parallel_calls: bool) -> ToolSet:
    definitions = [_convert_tool(index, tool) for index, tool in enumerate(tools)]
    tools_by_name = {}
    for definition in definitions:
        function = definition["function"]
        name = function["name"]
        if name in tools_by_name:
            raise InputValueError(f"tools has two functions named {name!r:.80}")
        parameters = _close_parameters(dict(function.get("parameters") or _NO_PARAMETERS))
        tools_by_name[name] = Tool(name, parameters, bool(function.get("strict")))
    mode, names = _read_tool_choice(tool_choice, list(tools_by_name))
    if mode == "none" or (mode == "auto" and not names):
        return ToolSet([], {})
    if not names or not tools_by_name.keys() >= set(names):
        raise InputValueError(
            f"tool_choice matches no function that is in tools: {tool_choice!r:.80}"
        )
    callable_tools = {name: tools_by_name[name] for name in names}
    return ToolSet(
        definitions, callable_tools, mode != "auto", allows_parallel_calls and mode != "function"
    )


def _close_parameters(schema: Json) -> Json:
    """A function rarely takes arguments that its schema omits, so a grammar rules them out."""
    properties = schema.get("properties")
    required = schema.get("required", [])
    if not isinstance(properties, Mapping) or not isinstance(required, list):
        return schema
    is_listed = all(str(name) in properties for name in required)
    is_complete = is_listed and schema.keys().isdisjoint(_OPEN_KEYWORDS)
    return schema | {"additionalProperties": False} if is_complete else schema


def _read_tool_choice(tool_choice: Any, all_names: list[str]) -> tuple[str, list[str]]:
    """Return the mode, and the names of the functions that may be called."""
    match tool_choice:
        case "auto" | "none" | "required":
            return tool_choice, all_names
        case str(name) | {"function": {"name": str(name)}}:
            return "function", [name]
        case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": [*allowed]}}:
            definitions = [_convert_tool(index, tool) for index, tool in enumerate(allowed)]
            return mode, [definition["function"]["name"] for definition in definitions]
    raise InputValueError(
        'tool_choice must be "auto", "none", "required", a function\'s name or one of OpenAI\'s '
        f"objects, not {tool_choice!r:.80}"
    )


def _convert_tool(index: int, tool: Any) -> Json:
    if inspect.isroutine(tool):
        return _describe_function(tool)
    if isinstance(tool, Mapping) and tool.get("type", "function") == "function":
        match function := tool.get("function", tool):
            case {"name": str(name)} if name:
                if isinstance(function.get("parameters") or {}, Mapping):
                    return {"type": "function", "function": dict(function)}
    raise InputTypeError(
        f"tools[{index}] must be a typed function, or "
        f'{{"type": "function", "function": {{"name", "parameters"}}}}, not {tool!r:.80}'
    )


def _describe_function(function: Callable[..., Any]) -> Json:
    from transformers.utils import chat_template_utils

    try:
        try:
            return dict(chat_template_utils.get_json_schema(function))
        except chat_template_utils.DocstringParsingException:  # It needs every argument described.
            parameters = TypeAdapter(cast(Any, function)).json_schema()
    except (chat_template_utils.TypeHintParsingException, PydanticUserError) as error:
        raise InputTypeError(f"tools: can't describe {function.__name__}: {error}") from None
    fields = {"name": function.__name__, "description": inspect.getdoc(function) or ""}
    return {"type": "function", "function": fields | {"parameters": parameters}}
