"""The response and stream events of Anthropic's `/v1/messages`."""

from collections.abc import Iterator, Sequence

from forerun.engine.results import Chunk
from forerun.protocols.anthropic_request import MessagesRequest
from forerun.protocols.base import Json
from forerun.protocols.choice import Block, BlockEvent, Choice
from forerun.protocols.errors import ApiError
from forerun.protocols.job import Job

# The type of each kind of block's delta, and the key of its text.
_DELTA_FORMATS = {
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "tool_call": ("input_json_delta", "partial_json"),
}


class MessagesJob(Job[MessagesRequest]):
    request_type = MessagesRequest
    id_prefix = "msg_"

    def convert_chunks(self, choice: Choice, chunks: Sequence[Chunk]) -> list[Json]:
        events: list[Json] = []
        if not choice.chunks:  # The number of cached tokens isn't known before the first chunk.
            message = self._format_empty_message()
            message["usage"] = self._format_input_usage() | {"output_tokens": 0}
            events.append({"type": "message_start", "message": message})
        for block_event in choice.append_chunks(chunks):
            events += self._convert_event(block_event)
        return events

    def finish_stream(self) -> list[Json]:
        fields = {"delta": self._format_stop_fields(), "usage": self._format_usage()}
        return [{"type": "message_delta", **fields}, {"type": "message_stop"}]

    def format_stream_error(self, error: ApiError) -> Json:
        return error.anthropic_body

    def format_response(self) -> Json:
        content = list(map(self._format_finished_block, self.choices[0].blocks))
        fields = {"content": content, "usage": self._format_usage()}
        return self._format_empty_message() | self._format_stop_fields() | fields

    def _convert_event(self, event: BlockEvent) -> Iterator[Json]:
        block = event.block
        fields: Json = {"type": f"content_block_{event.type}", "index": block.index}
        if event.type == "start":
            yield fields | {"content_block": _format_empty_block(block)}
        elif event.type == "delta":
            delta_type, text_key = _DELTA_FORMATS[block.kind]
            yield fields | {"delta": {"type": delta_type, text_key: event.text}}
        else:
            if block.kind == "reasoning":
                delta = {"type": "signature_delta", "signature": self._get_signature()}
                yield fields | {"type": "content_block_delta", "delta": delta}
            yield fields

    def _get_signature(self) -> str:
        """It is never verified, but clients don't send back a thinking block without one."""
        return self.id

    def _format_finished_block(self, block: Block) -> Json:
        fields = _format_empty_block(block)
        if block.kind == "reasoning":
            return fields | {"thinking": block.text, "signature": self._get_signature()}
        if block.kind == "content":
            return fields | {"text": block.text}
        message = self.choices[0].chunks[-1].message
        assert message is not None
        arguments = message["tool_calls"][block.call_index]["function"]["arguments"]
        # The input must be an object, even if the call was truncated.
        is_object = isinstance(arguments, dict)
        return fields | {"input": arguments if is_object else {"INVALID_JSON": block.text}}

    def _format_empty_message(self) -> Json:
        return {
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": self.model_name,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
        }

    def _format_stop_fields(self) -> Json:
        (choice,) = self.choices
        stop_string = choice.chunks[-1].stop_string
        if choice.finish_reason == "tool_calls":
            reason = "tool_use"
        elif choice.finish_reason == "stop":
            reason = "stop_sequence" if stop_string else "end_turn"
        elif len(choice.request.token_ids) >= self.llm.context:
            reason = "model_context_window_exceeded"
        else:
            reason = "max_tokens"
        return {"stop_reason": reason, "stop_sequence": stop_string}

    def _format_input_usage(self) -> Json:
        """`input_tokens` excludes the cached tokens, unlike OpenAI's."""
        usage = self.compute_usage()
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
        }

    def _format_usage(self) -> Json:
        usage = self.compute_usage()
        return self._format_input_usage() | {
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
        }


def _format_empty_block(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": "", "signature": ""}
    if block.kind == "content":
        return {"type": "text", "text": ""}
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": {}}
