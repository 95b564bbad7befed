"""One completion as a sequence of blocks, and the event stream that every chat API translates."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from forerun.engine.generation import GenerationSequence
from forerun.engine.results import Chunk

BlockKind = Literal["reasoning", "content", "tool_call"]


@dataclass
class Block:
    """Consecutive reasoning, consecutive content, or one tool call, whose text is its arguments."""

    kind: BlockKind
    index: int
    call_index: int | None = None
    call_id: str | None = None
    name: str | None = None
    fragments: list[str] = field(default_factory=list)
    # Includes the preceding chunks that completed no text, such as part of a character.
    chunks: list[Chunk] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.fragments)


@dataclass
class BlockEvent:
    """Blocks never overlap: each has a start, its deltas, and a stop."""

    type: Literal["start", "delta", "stop"]
    block: Block
    text: str = ""
    chunks: list[Chunk] = field(default_factory=list)


class Choice:
    def __init__(self, request: GenerationSequence, index: int, prompt_index: int) -> None:
        self.request = request
        self.index = index
        self.prompt_index = prompt_index
        self.prompt_ids = list(request.token_ids)
        self.chunks: list[Chunk] = []
        self.blocks: list[Block] = []
        self._unassigned_chunks: list[Chunk] = []

    @property
    def finish_reason(self) -> str | None:
        """None while unfinished, then "stop", "length" or "tool_calls"."""
        reason = self.chunks[-1].finish_reason if self.chunks else None
        if reason == "stop" and any(block.kind == "tool_call" for block in self.blocks):
            return "tool_calls"
        return reason

    def append_chunks(self, chunks: Sequence[Chunk]) -> list[BlockEvent]:
        """Return the events of `chunks`, with consecutive deltas of a block merged."""
        events: list[BlockEvent] = []
        for chunk in chunks:
            self.chunks.append(chunk)
            self._unassigned_chunks.append(chunk)
            new_calls = [call for call in chunk.tool_calls if call.name is not None]
            if len(new_calls) < len(chunk.tool_calls):  # The open call precedes any other text.
                self._append_text(events, chunk.tool_calls[0].arguments)
            if chunk.reasoning:
                self._ensure_block(events, "reasoning")
                self._append_text(events, chunk.reasoning)
            if chunk.content:
                self._ensure_block(events, "content")
                self._append_text(events, chunk.content)
            for call in new_calls:
                block = Block("tool_call", len(self.blocks), call.index, call.id, call.name)
                self._start_block(events, block)
                if call.arguments:
                    self._append_text(events, call.arguments)
            if chunk.finish_reason:
                if not self.blocks:  # Clients expect at least one block.
                    self._ensure_block(events, "content")
                events.append(BlockEvent("stop", self.blocks[-1]))
        return events

    def _ensure_block(self, events: list[BlockEvent], kind: BlockKind) -> None:
        if not self.blocks or self.blocks[-1].kind != kind:
            self._start_block(events, Block(kind, len(self.blocks)))

    def _start_block(self, events: list[BlockEvent], block: Block) -> None:
        if self.blocks:
            events.append(BlockEvent("stop", self.blocks[-1]))
        self.blocks.append(block)
        events.append(BlockEvent("start", block))

    def _append_text(self, events: list[BlockEvent], text: str) -> None:
        block = self.blocks[-1]
        block.fragments.append(text)
        block.chunks += self._unassigned_chunks
        if not events or events[-1].type != "delta":
            events.append(BlockEvent("delta", block))
        events[-1].text += text
        events[-1].chunks += self._unassigned_chunks
        self._unassigned_chunks.clear()
