"""The base classes and field types of every request schema."""

from collections.abc import Set
from functools import cache
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, ConfigDict, FailFast, Field, model_validator

from forerun.sampling.settings import CommonSettings

Json = dict[str, Any]
MAX_TOOL_COUNT = 512
# pydantic otherwise builds an error for every invalid item, in every branch of a union.
type FailFastList[T] = Annotated[list[T], FailFast()]
StopString = Annotated[str, Field(min_length=1, max_length=256)]
StopStrings = Annotated[FailFastList[StopString], Field(max_length=16)]
FunctionName = Annotated[str, Field(pattern=r"^[\w.-]{1,128}$")]


class StrictModel(BaseModel):
    """A JSON object in a request. A null is the same as an absent key, and a key that is neither
    a field nor in `ignored_keys` is rejected."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False, extra="forbid")
    ignored_keys: ClassVar[Set[str]] = frozenset()  # Each is listed in docs/server.md.

    @model_validator(mode="before")
    @classmethod
    def _select_keys(cls, content: Any) -> Any:
        """Stops at the first unknown key, so that its error is the only one built."""
        if not isinstance(content, dict):
            return content
        selected = {}
        for key, value in content.items():
            if value is not None and key not in cls.ignored_keys:
                selected[key] = value
                if key not in get_field_keys(cls):
                    break
        return selected


@cache
def get_field_keys(model: type[BaseModel]) -> set[str]:
    return {field.alias or name for name, field in model.model_fields.items()}


class ApiRequest(StrictModel):
    model: str | None = None


class GenerationRequest(ApiRequest, CommonSettings):
    """A subclass translates one API's request to the prompts and options of `LLM.request`."""

    stream: bool = False
    max_tokens: int | None = Field(None, ge=0)  # 0 only prefills, or scores, the prompt.

    @property
    def choice_count(self) -> int:
        """For each prompt."""
        return 1

    def to_prompts(self) -> list[Any]:
        raise NotImplementedError

    def to_options(self) -> Json:
        """An option that the request doesn't set is absent or None, so that defaults apply."""
        return self.model_dump(include=set(CommonSettings.model_fields), exclude_unset=True)


class TemplateOptions(BaseModel):
    """The chat template's options, which extend every API that takes messages."""

    enable_thinking: bool | None = None
    chat_template_kwargs: Json | None = None

    def to_template_options(self) -> Json:
        return {name: getattr(self, name) for name in TemplateOptions.model_fields}
