"""Interprets a batch line's keys. Each is used, rejected by name, or returned under `extra`."""

import difflib
import functools
from dataclasses import dataclass
from typing import Any

from transformers import GenerationConfig

from forerun.prompt_files import is_missing, prepend_system_message
from forerun.protocols.base import Json
from forerun.protocols.chat_completions import ChatCompletionRequest
from forerun.protocols.completions import CompletionRequest
from forerun.sampling.settings import GRAMMAR_SETTINGS, SETTING_FIELDS, Settings, override_options

MAX_CHOICE_COUNT = 1024
# "choices" is a common column of data sets, so a line gives that setting as "guided_choice".
# "trace" is another, and a line's answer has no trace.
_SETTING_NAMES = frozenset(SETTING_FIELDS) - {"logits_processors", "choices", "trace"}
# Other libraries' names for keys that mean the same here.
ALIASES = {
    "guided_choice": "choices",
    "max_new_tokens": "max_tokens",
    "max_completion_tokens": "max_tokens",
    "max_output_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "num_return_sequences": "n",
    "stop_sequences": "stop",
    "stop_strings": "stop",
    "system_prompt": "system",
}
_USED_KEYS = _SETTING_NAMES | {"prompt", "messages", "system", "n"}
_API_REQUEST_KEYS = ("custom_id", "method", "url", "body")
_MIN_TYPO_SIMILARITY = 0.9  # "max_token" and "temprature" reach it; "seeds" and "n_tokens" don't


@dataclass(frozen=True)
class PromptRecord:
    prompt: Any  # Text, messages or token ids.
    options: Json
    choice_count: int
    extra: Json


@dataclass(frozen=True)
class ApiRequestRecord:
    url: str
    body: Json
    defaults: Json  # options for whatever the body leaves unset
    extra: Json


def is_api_request_record(record: Json) -> bool:
    """Whether `record` is a request in OpenAI's batch format."""
    keys = {key for key, value in record.items() if not is_missing(value)}
    return bool(keys & {"custom_id", "body"}) and not keys & {"prompt", "messages"}


def is_generation_key(key: str) -> bool:
    """Whether `key` is meant to affect the completion, in Forerun or in another library."""
    return key in _USED_KEYS or key in ALIASES or key in _list_unsupported_settings()


def parse_prompt_record(record: Json, flag_options: Json, use_template: bool) -> PromptRecord:
    """`record` excludes "id". With `use_template`, a text prompt becomes a user message."""
    values: Json = {}
    extra: Json = {}
    for key, value in record.items():
        name = ALIASES.get(key, key)
        if key not in _USED_KEYS and key not in ALIASES:
            _check_extra_key(key, value)
            extra[key] = value
        elif not is_missing(value) and values.setdefault(name, value) != value:
            conflicting_keys = [
                other_key for other_key in record if ALIASES.get(other_key, other_key) == name
            ]
            raise ValueError(f"{' and '.join(map(repr, conflicting_keys))} have different values")
    values = _restore_integers(values)
    if ("prompt" in values) == ("messages" in values):
        raise ValueError('a line needs either "prompt" or "messages"')
    prompt = values.pop("prompt") if "prompt" in values else values.pop("messages")
    if isinstance(prompt, str) and prompt and use_template:
        prompt = [{"role": "user", "content": prompt}]
    if isinstance(values.get("negative_prompt"), str) and use_template:
        values["negative_prompt"] = [{"role": "user", "content": values["negative_prompt"]}]
    system = values.pop("system", "")
    if system != "" and prompt:
        if not isinstance(prompt, list) or not isinstance(prompt[0], dict):
            raise ValueError('"system" needs a chat template, and this prompt is continued raw')
        prompt = prepend_system_message(prompt, system)
    choice_count = values.pop("n", 1)
    if type(choice_count) is not int or not 1 <= choice_count <= MAX_CHOICE_COUNT:
        raise ValueError(
            f"n must be an integer from 1 to {MAX_CHOICE_COUNT}, not {choice_count!r:.40}"
        )
    biases = values.get("logit_bias")
    if isinstance(biases, dict):
        values["logit_bias"] = {
            int(token) if token.isdecimal() else token: bias for token, bias in biases.items()
        }
    return PromptRecord(prompt, override_options(flag_options, values), choice_count, extra)


def parse_api_request_record(record: Json, flag_options: Json) -> ApiRequestRecord:
    url = record.get("url")
    if url not in ("/v1/chat/completions", "/v1/completions"):
        raise ValueError('"url" must be /v1/chat/completions or /v1/completions')
    method = record.get("method")
    if not is_missing(method) and str(method).upper() != "POST":
        raise ValueError(f'"method" must be POST, not {method!r:.40}')
    if not isinstance(record.get("body"), dict):
        raise ValueError('"body" must be a JSON object')
    extra = {key: value for key, value in record.items() if key not in _API_REQUEST_KEYS}
    for key, value in extra.items():
        if is_generation_key(key) and not is_missing(value):
            raise ValueError(f'{key!r} has no effect outside "body"')
        _check_extra_key(key, value)
    body = {key: value for key, value in record["body"].items() if value is not None}
    defaults = dict(flag_options)
    top_count = defaults.pop("logprobs", None)
    if "logprobs" not in body and top_count is not None:  # The body decides the response's fields.
        is_chat = url == "/v1/chat/completions"
        fields = (
            {"logprobs": True, "top_logprobs": top_count} if is_chat else {"logprobs": top_count}
        )
        body = fields | body
    if "response_format" in body:  # Even {"type": "text"} replaces a grammar flag.
        defaults = {name: defaults[name] for name in defaults if name not in GRAMMAR_SETTINGS}
    return ApiRequestRecord(url, _restore_integers(body), defaults, extra)


def _restore_integers(values: Json) -> Json:
    """pandas stores an integer column that has empty cells as floats, exact below 2**53.

    A float setting accepts an integer too, so every key is converted.
    """
    restored = dict(values)
    for key, value in values.items():
        if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
            restored[key] = int(value)
    return restored


def _check_extra_key(key: str, value: Any) -> None:
    """Reject a key that was intended as a setting, since `extra` would leave it without effect."""
    if is_missing(value):
        return
    if key in _list_unsupported_settings():
        hint = 'use an OpenAI request\'s "body", or rename the key if it is data'
        raise ValueError(f"{key!r} isn't a setting of a batch line; {hint}")
    name, is_exact = _find_similar_setting(key[:40])
    if name and (is_exact or _is_valid_setting(ALIASES.get(name, name), value)):
        raise ValueError(f"unknown setting {key!r:.42}; did you mean {name!r}?")


@functools.lru_cache(maxsize=1024)
def _find_similar_setting(key: str) -> tuple[str | None, bool]:
    """Return the closest setting name, and whether only case and separators differ from `key`."""
    names = sorted(_SETTING_NAMES | ALIASES.keys() | {"system"})
    normalized_key = "".join(filter(str.isalnum, key.lower()))
    for name in names:
        if normalized_key == name.replace("_", ""):
            return name, True
    matches = difflib.get_close_matches(key.lower(), names, 1, _MIN_TYPO_SIMILARITY)
    return next(iter(matches), None), False


def _is_valid_setting(name: str, value: Any) -> bool:
    if name not in _SETTING_NAMES or name == "logit_bias":  # In JSON, logit_bias keys are strings.
        return True
    try:
        Settings.from_options(_restore_integers({name: value}))
    except (TypeError, ValueError):
        return False
    return True


@functools.cache
def _list_unsupported_settings() -> frozenset[str]:
    """Settings of OpenAI's API, transformers and vLLM that a prompt record does not support."""
    names = {
        *ChatCompletionRequest.model_fields,
        *CompletionRequest.model_fields,
        *GenerationConfig().to_dict(),
    }
    names |= {"logits_processors", "sampling_params", "generation_config", "bad_words"}
    names |= {"prompt_logprobs", "guided_json", "guided_regex", "guided_grammar"}
    data_columns = {"model", "transformers_version", "choices"}
    return frozenset(names - _USED_KEYS - ALIASES.keys() - data_columns)
