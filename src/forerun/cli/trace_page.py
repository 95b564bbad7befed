"""Renders a traced result as one self-contained HTML page."""

from dataclasses import asdict
from importlib.resources import files
from typing import Any

from jinja2.utils import htmlsafe_json_dumps

from forerun.chat.token_decoder import TokenDecoder
from forerun.chat.tokenizer import Tokenizer
from forerun.engine.results import Result
from forerun.engine.trace import TraceStep
from forerun.prompt_files import replace_nonfinite

_DATA_PLACEHOLDER = "{{ data }}"


def render_trace_page(result: Result, hf_tokenizer: Any, model_name: str, prompt: str) -> str:
    """All text is in one JSON element, from which the page's script creates text nodes."""
    tokenizer = Tokenizer(model_name, hf_tokenizer)
    token_ids = {node.token for step in result.trace for node in step.nodes}.union(result.tokens)
    data = {
        "model": model_name,
        "prompt": prompt,
        "stats": asdict(result.stats),
        "steps": list(map(_serialize_step, result.trace)),
        # A token with part of a character has U+FFFD in its label, but not in the reply's text.
        "labels": {token: _decode_tokens(tokenizer, [token], True)[0] for token in token_ids},
        "texts": _decode_tokens(tokenizer, result.tokens, False),
    }
    template = files("forerun.cli").joinpath("trace_page.html").read_text(encoding="utf-8")
    data_json = htmlsafe_json_dumps(replace_nonfinite(data), separators=(",", ":"))
    return template.replace(_DATA_PLACEHOLDER, data_json)


def _serialize_step(step: TraceStep) -> dict[str, Any]:
    return {
        "nodes": [
            [node.token, node.parent, node.source, node.probability and round(node.probability, 4)]
            for node in step.nodes
        ],
        "path": step.accepted_path,
        "tokens": step.tokens,
        "seconds": [
            round(seconds, 6)
            for seconds in (step.draft_seconds, step.target_seconds, step.sample_seconds)
        ],
    }


def _decode_tokens(tokenizer: Tokenizer, tokens: list[int], keep_leading_space: bool) -> list[str]:
    """Return the text that each token completes, special tokens included."""
    decoder = TokenDecoder(tokenizer, [], keep_leading_space)
    texts = list(map(decoder.decode_token, tokens))
    texts[-1] += decoder.flush_text()
    return texts
