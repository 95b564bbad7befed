"""Tokenizer settings that a checkpoint implies, and that `AutoTokenizer` doesn't read."""

from typing import Any

from forerun.weights.checkpoint import Checkpoint


def infer_tokenizer_options(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return keyword arguments for `AutoTokenizer.from_pretrained`."""
    options: dict[str, Any] = {}
    has_config = checkpoint.has_file("tokenizer_config.json")
    if not has_config and not any(map(checkpoint.has_file, ("tokenizer.json", "vocab.json"))):
        # A SentencePiece or Tekken vocabulary alone. Its models are trained with a BOS token.
        options["add_bos_token"] = True
        if checkpoint.has_file("tekken.json"):
            options |= {"bos_token": "<s>", "eos_token": "</s>"}
    if checkpoint.has_file("chat_template.json") and not checkpoint.has_file("chat_template.jinja"):
        # A multimodal checkpoint may have only its processor's template.
        config = checkpoint.read_json("tokenizer_config.json") if has_config else {}
        if not config.get("chat_template"):
            options["chat_template"] = checkpoint.read_json("chat_template.json")["chat_template"]
    return options
