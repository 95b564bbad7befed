"""Rejects a checkpoint with an unread tensor, unless that tensor can't affect the logits."""

import re
from collections.abc import Iterable
from typing import Any

from forerun.errors import ModelError

# Older releases of transformers saved these, and every release recomputes them from the config.
RECOMPUTED_BUFFER = re.compile(
    r"(^|\.)(rotary_emb\.inv_freq|position_ids|(attn|attention)\.(bias|masked_bias|causal_mask))$"
)
# Modules that text generation never runs: other heads, and other modalities' encoders.
_AUXILIARY_MODULE = re.compile(
    r"^(model\.)?(v_head|value_head|mtp|mtp_layers|visual|(vision|audio)_\w+"
    r"|multi_modal_projector|embed_vision|embed_audio)\."
    r"|(^|\.)(pooler|seq_relationship|multiple_choice_head)\."
)


def reject_unused_tensors(source: str, tensor_names: Iterable[str]) -> None:
    if names := sorted(tensor_names):
        suffix = f" and {len(names) - 1} more" if len(names) > 1 else ""
        raise ModelError(f"{source}: its config has no use for the tensor {names[0]}{suffix}")


def check_unused_model_tensors(source: str, tensor_names: Iterable[str], config: Any) -> None:
    """`tensor_names` are those of a causal model's checkpoint that its loader didn't read."""
    text_config = config.get_text_config(decoder=True)
    # DeepSeek's layout stores multi-token prediction modules as layers after the last.
    first_index = getattr(text_config, "num_hidden_layers", 0)
    module_count = getattr(text_config, "num_nextn_predict_layers", None) or 0
    prefixes = tuple(f"model.layers.{first_index + index}." for index in range(module_count))
    reject_unused_tensors(
        source,
        (
            name
            for name in tensor_names
            if not RECOMPUTED_BUFFER.search(name)
            and not _AUXILIARY_MODULE.search(name)
            and not name.startswith(prefixes)
        ),
    )
