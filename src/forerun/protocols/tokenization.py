"""`/tokenize` and `/detokenize`, in vLLM's format, and Anthropic's `count_tokens`."""

from collections.abc import Mapping
from typing import Any

from pydantic import Field

from forerun.llm import LLM
from forerun.protocols.anthropic_request import MessagesRequest
from forerun.protocols.base import ApiRequest, FailFastList, Json
from forerun.protocols.chat_completions import ChatFields, Message
from forerun.protocols.errors import ApiError
from forerun.protocols.job import resolve_options

_MAX_MESSAGE_COUNT = 1 << 14  # Counting isn't limited by the context, so this bounds rendering.


class TokenizeRequest(ApiRequest, ChatFields):
    # A length constraint makes pydantic reject lone surrogates, which the tokenizer can't encode.
    prompt: str | None = Field(None, min_length=0)
    messages: FailFastList[Message] = Field(default=[], max_length=_MAX_MESSAGE_COUNT)
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class DetokenizeRequest(ApiRequest):
    tokens: FailFastList[int]
    skip_special_tokens: bool = False


def tokenize(llm: LLM, request: TokenizeRequest, defaults: Mapping[str, Any]) -> Json:
    if (request.prompt is not None) == bool(request.messages):
        raise ApiError(400, "give either prompt or messages", "prompt")
    if request.prompt is None:
        if request.add_special_tokens:
            message = "add_special_tokens needs a prompt; a chat template writes its own"
            raise ApiError(400, message, "add_special_tokens")
        options = resolve_options(defaults, request.to_chat_options())
        token_ids = llm.encode(request.to_messages(), **options)
    else:
        if chat_fields := request.model_fields_set & ChatFields.model_fields.keys() - {"messages"}:
            raise ApiError(400, f"{min(chat_fields)} needs messages", min(chat_fields))
        add_special_tokens = request.add_special_tokens is not False
        token_ids = llm.tokenizer.encode(
            request.prompt, add_special_tokens=add_special_tokens, verbose=False
        )
    response = {"tokens": token_ids, "count": len(token_ids), "max_model_len": llm.context}
    if request.return_token_strs:
        response["token_strs"] = llm.tokenizer.convert_ids_to_tokens(token_ids)
    return response


def detokenize(llm: LLM, request: DetokenizeRequest, _defaults: Mapping[str, Any]) -> Json:
    vocabulary_size = max(llm.vocabulary, len(llm.tokenizer))
    for token in request.tokens:
        if not 0 <= token < vocabulary_size:
            message = f"token id {token!r:.40} is outside the vocabulary of {vocabulary_size}"
            raise ApiError(400, message, "tokens")
    text = llm.tokenizer.decode(
        request.tokens,
        skip_special_tokens=request.skip_special_tokens,
        clean_up_tokenization_spaces=False,
    )
    return {"prompt": text}


def count_tokens(llm: LLM, request: MessagesRequest, defaults: Mapping[str, Any]) -> Json:
    (messages,) = request.to_prompts()
    if len(messages) > _MAX_MESSAGE_COUNT:
        raise ApiError(400, f"messages may have at most {_MAX_MESSAGE_COUNT} items", "messages")
    options = resolve_options(defaults, request.to_options())
    return {"input_tokens": len(llm.encode(messages, **options))}
