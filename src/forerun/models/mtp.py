"""The multi-token prediction head that Qwen3.5 and Qwen3-Next store with their weights.

x = fc([rms_norm(embedding(next token)), rms_norm(hidden state)])
y = rms_norm(layer(x)), where `layer` is one of the target's full-attention layers

The hidden state is the target's after its final norm, or `y` for a draft token. So it drafts as an
EAGLE head does.
"""

from collections.abc import Sequence
from dataclasses import replace

from forerun.backends.base import Backend, Linear, Ops, Rows, Weight
from forerun.errors import ModelError
from forerun.layers.attention import SelfAttentionConfig
from forerun.layers.loader import WeightLoader
from forerun.layers.norms import load_norm
from forerun.models.eagle import EagleHead
from forerun.models.eagle_config import EagleConfig
from forerun.models.model import Model, Weights
from forerun.weights.checkpoint import Checkpoint
from forerun.weights.tensors import Tensors

_MODEL_TYPE_PREFIXES = ("qwen3_5", "qwen3_next")
_MODULE_NAMES = {"token_norm": "pre_fc_norm_embedding", "hidden_norm": "pre_fc_norm_hidden"}


class MtpNetwork:
    head_norm: Weight | None = None  # `forward` applies it.
    shares_lm_head = True

    def __init__(
        self, config: EagleConfig, tensors: Tensors, backend: Backend, target: Weights
    ) -> None:
        architecture = config.architecture
        hidden_size = architecture.hidden_size
        loader = WeightLoader(tensors, architecture.names, backend, sensitive=True)
        self._token_norm, self._hidden_norm, self._final_norm = (
            load_norm(loader, role, architecture.final_norm)
            for role in ("token_norm", "hidden_norm", "final_norm")
        )
        self._token_projection, self._hidden_projection = (
            backend.load_linear(Linear([half], sensitive=True))
            for half in tensors.read("mtp.fc.weight", hidden_size, 2 * hidden_size).chunk(2, dim=1)
        )
        self._layer = architecture.layer_class(loader, architecture.layers[0])
        self._target = target

    def forward(self, ops: Ops, inputs: Sequence[Rows], is_committed: bool) -> Rows:
        x = self._layer.forward(ops, self._project_inputs(ops, inputs[0], is_committed))
        return ops.norm(x, self._final_norm)

    def write_cache(self, ops: Ops, features: Sequence[Rows]) -> None:
        self._layer.write_cache(ops, self._project_inputs(ops, features[0], is_committed=True))

    def _project_inputs(self, ops: Ops, hidden_states: Rows, is_committed: bool) -> Rows:
        if is_committed:
            hidden_states = ops.norm(hidden_states, self._target.final_norm)
        tokens = ops.embed(self._target.embedding)
        x = ops.linear(tokens, self._token_projection, input_norm=self._token_norm)
        norm = self._hidden_norm
        return ops.linear(hidden_states, self._hidden_projection, input_norm=norm, residual=x)


def has_mtp_head(checkpoint: Checkpoint) -> bool:
    model_type = str(checkpoint.read_json("config.json").get("model_type"))
    return model_type.startswith(_MODEL_TYPE_PREFIXES) and "mtp.fc.weight" in checkpoint


def load_mtp_head(checkpoint: Checkpoint, target: Model) -> EagleHead:
    """Of several MTP layers, only the first is used, for every depth."""
    architecture = target.architecture
    layers = [x for x in architecture.layers if isinstance(x.attention, SelfAttentionConfig)]
    if not has_mtp_head(checkpoint) or not layers:
        raise ModelError(f"{checkpoint.name} has no MTP head in Qwen3.5's or Qwen3-Next's layout")
    modules = {**architecture.names.modules, **_MODULE_NAMES}
    names = replace(architecture.names, prefix="mtp.", modules=modules)
    config = EagleConfig(
        is_eagle3=False,
        architecture=replace(architecture, layers=(layers[-1],), names=names),
        feature_layers=(len(architecture.layers),),
        target_hidden_size=architecture.hidden_size,
        draft_vocabulary_size=architecture.vocabulary_size,
    )
    return EagleHead(config, checkpoint, target, MtpNetwork)
