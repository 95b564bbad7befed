"""Generation results and statistics."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from forerun.chat.reply import ToolCallDelta
from forerun.engine.trace import TraceStep
from forerun.sampling.sampler import Logprob

FinishReason = Literal["stop", "length"]


@dataclass
class Stats:
    prompt_tokens: int
    cached_tokens: int = 0  # of the prompt, reused from an earlier call
    new_tokens: int = 0
    passes: int = 0  # of the target, after the first token
    drafted: int = 0  # draft tokens verified
    accepted: int = 0  # draft tokens committed
    prefill_seconds: float = 0.0  # from the call to the first token
    decode_seconds: float = 0.0  # from the first token to the last
    reasoning_tokens: int = 0  # of the new tokens

    @property
    def tokens_per_second(self) -> float:
        return (self.new_tokens - 1) / self.decode_seconds if self.decode_seconds else 0.0

    @property
    def tokens_per_pass(self) -> float:
        return (self.new_tokens - 1) / self.passes if self.passes else 0.0


@dataclass(frozen=True)
class Chunk:
    """A token, and the text that became final with it."""

    text: str
    tokens: list[int]
    source: str  # the drafter that proposed the token, or "target"
    logprobs: list[Logprob] = field(default_factory=list)
    finish_reason: FinishReason | None = None  # on the last chunk only
    stats: Stats | None = None  # on the last chunk only
    exit_layers: list[int] = field(default_factory=list)  # with `early_exit`, the layers run
    # Parts of the assistant message that became final with the token.
    content: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCallDelta] = field(default_factory=list)
    message: dict[str, Any] | None = None  # on the last chunk only
    stop_string: str | None = None  # on the last chunk, if one ended the reply
    trace: list[TraceStep] = field(default_factory=list)  # with `trace`, the step that it ends


@dataclass(frozen=True)
class Result:
    text: str
    tokens: list[int]
    finish_reason: FinishReason
    logprobs: list[Logprob]
    stats: Stats
    exit_layers: list[int] = field(default_factory=list)
    message: dict[str, Any] = field(default_factory=dict)
    stop_string: str | None = None
    trace: list[TraceStep] = field(default_factory=list)

    @classmethod
    def join(cls, chunks: Sequence[Chunk]) -> "Result":
        last_chunk = chunks[-1]
        assert last_chunk.finish_reason and last_chunk.stats
        tokens = [token for chunk in chunks for token in chunk.tokens]
        logprobs = [entry for chunk in chunks for entry in chunk.logprobs]
        text = "".join(chunk.text for chunk in chunks)
        exit_layers = [layer for chunk in chunks for layer in chunk.exit_layers]
        return cls(
            text,
            tokens,
            last_chunk.finish_reason,
            logprobs,
            last_chunk.stats,
            exit_layers,
            message=last_chunk.message or {},
            stop_string=last_chunk.stop_string,
            trace=[step for chunk in chunks for step in chunk.trace],
        )
