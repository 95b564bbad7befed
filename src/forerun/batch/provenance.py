"""Identifies an answer's inputs other than its line and flags: model files and noise scheme."""

from dataclasses import dataclass

from forerun.models.exit_heads import has_exit_heads, read_base_model
from forerun.protocols.base import Json
from forerun.speculation.drafters.loading import is_mtp_name
from forerun.weights.checkpoint import Checkpoint
from forerun.weights.local_models import compute_model_digest

# Increment whenever a change alters the output for a given seed. Forerun 0.3.0 used version 1.
NOISE_VERSION = 2


@dataclass(frozen=True)
class Provenance:
    model_digest: str
    exit_heads_digest: str

    def to_json(self, used_early_exit: bool) -> Json:
        """Exit heads affect a completion only under `early_exit`; other drafters never do."""
        exit_heads = {"exit_heads": self.exit_heads_digest} if used_early_exit else {}
        return {"model": self.model_digest, **exit_heads, "noise": NOISE_VERSION}


def compute_provenance(load_arguments: Json) -> Provenance:
    """Call it after `load(**load_arguments)`, which downloads the files."""
    lora = load_arguments.get("lora")
    checkpoint = Checkpoint(load_arguments["model"], load_arguments.get("revision"), lora)
    head_digests = []
    if has_exit_heads(checkpoint):
        head_digests.append(compute_model_digest(checkpoint))
        checkpoint = Checkpoint(read_base_model(checkpoint), lora=lora)
    for name in load_arguments["draft"]:
        if name.startswith("layers:"):
            head_digests.append(name)
        elif name not in ("auto", "lookup") and not is_mtp_name(name):
            draft_checkpoint = Checkpoint(name)
            if has_exit_heads(draft_checkpoint):
                head_digests.append(compute_model_digest(draft_checkpoint))
    return Provenance(compute_model_digest(checkpoint), ",".join(head_digests))
