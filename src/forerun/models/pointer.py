"""The pointer head: a small recurrent MLP that either predicts a frequent token or copies one.

[state, key] = context(features) for each position that the target has run
state = state + token_states[token], and then state + mlp(rms_norm(state)) for each layer
[output, query, pattern biases, next state] = projection(rms_norm(state))
logits = lm_head(output), over the frequent tokens and one class for all the others

The root starts from the last position's state, and a child from its parent's next state plus half
of that. A position scores query . (key + token_keys[its next token]), plus the bias of its match
pattern. One softmax covers the logits and those scores, and a position's probability goes to its
next token.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from forerun.backends.base import MAX_ROWS, Norm, Ops, Rows, Weight
from forerun.backends.cpu.backend import CpuBackend
from forerun.models.model import Model

ARCHITECTURE_NAME = "ForerunPointerHead"
FORMAT_VERSION = 1
FEATURE_LIMIT = 6.0  # Standardized features are clipped to this magnitude.
NORM_EPSILON = 1e-6
ROOT_STATE_GAIN = 0.5
# A position's match pattern has one bit for each of the last few tokens that equals the node's. If
# they all do, it is incremented for each of the long lengths that the match reaches.
PATTERN_BIT_COUNT = 4
LONG_MATCH_LENGTHS = (5, 6, 8, 12, 16)
PATTERN_COUNT = 2**PATTERN_BIT_COUNT + len(LONG_MATCH_LENGTHS)


@dataclass(frozen=True, kw_only=True)
class PointerConfig:
    """The fields are keys of config.json."""

    feature_layers: Sequence[int]  # The target layers whose inputs are the features.
    draft_vocab_size: int
    state_size: int
    intermediate_size: int
    num_hidden_layers: int
    output_size: int
    key_size: int


class PointerWeights(NamedTuple):
    token_map: np.ndarray  # The token of each logit but the last.
    token_table: np.ndarray  # [vocabulary, state_size + key_size]: token_states and token_keys.
    feature_mean: np.ndarray
    feature_scale: np.ndarray
    context: Weight
    norm: Norm
    mlps: list[tuple[Weight, Weight]]
    output: Weight
    projection: Weight
    lm_head: Weight
    step_bytes: int  # Of the weights that `run_step` reads.


class PointerHead:
    """Runs on the CPU at 8 bits, whatever the target's device. Results last until the next call."""

    def __init__(
        self, config: PointerConfig, weights: PointerWeights, backend: CpuBackend, target: Model
    ) -> None:
        self.config = config
        self.weights = weights
        self.target = target
        self._context_program = backend.compile(
            lambda ops, features: [ops.linear(features, weights.context)], len(weights.feature_mean)
        )
        self._step_program = backend.compile(self._run_step, config.state_size)
        target.feature_layers |= set(config.feature_layers)

    def project_features(self, hidden_states: dict[int, Any], slots: slice) -> np.ndarray:
        """Return [state, key] for at most `MAX_ROWS` slots of the target's cache."""
        backend = self.target.backend
        layers = [hidden_states[layer][slots] for layer in self.config.feature_layers]
        features = backend.to_numpy(backend.concatenate(layers, 1)) - self.weights.feature_mean
        features *= self.weights.feature_scale
        features = features.clip(-FEATURE_LIMIT, FEATURE_LIMIT)
        return np.asarray(self._context_program((), features)[0])

    def run_step(self, states: np.ndarray) -> list[np.ndarray]:
        """Return the logits, and [query, pattern biases, next state], of `MAX_ROWS` or fewer."""
        assert len(states) <= MAX_ROWS
        return self._step_program((), states)

    def _run_step(self, ops: Ops, x: Rows) -> list[Rows]:
        weights = self.weights
        norm = weights.norm
        for gate_up, down in weights.mlps:
            x = ops.linear(ops.linear(x, gate_up, input_norm=norm), down, residual=x)
        logits = ops.linear(ops.linear(x, weights.output, input_norm=norm), weights.lm_head)
        return [logits, ops.linear(x, weights.projection, input_norm=norm)]
