"""The target's embedding, final norm and LM head as torch tensors, for distillation."""

from collections.abc import Sequence

import torch

from forerun.backends.torch.attention import apply_softcap
from forerun.backends.torch.backend import TorchBackend
from forerun.backends.torch.ops import TorchOps
from forerun.models.weight_reader import WeightReader
from forerun.training.corpus import TrainingSequence

TensorDict = dict[str, torch.Tensor]


class Teacher:
    def __init__(
        self, reader: WeightReader, sequences: Sequence[TrainingSequence], device: torch.device
    ) -> None:
        architecture = reader.architecture
        self.architecture = architecture
        self._ops = TorchOps((), device)
        self.embedding = reader.read_embeddings()[0].to(device, torch.float32)
        lm_head = reader.read_head(self.embedding).to(device, torch.float32)
        # The scale is folded in, so that heads that start from these rows also have it.
        self.lm_head = self._ops.scale(lm_head, architecture.logit_scale)
        backend = TorchBackend(architecture.layer_states, torch.float32, device)
        self._final_norm = reader.load_final_norm(backend)
        token_ids = torch.cat([sequence.token_ids for sequence in sequences])
        token_counts = torch.bincount(token_ids, minlength=architecture.vocabulary_size)
        self.token_counts = token_counts.to(device)
        # Most frequent first. The sort is stable because, among unseen tokens, low ids are common.
        self.tokens_by_frequency = self.token_counts.argsort(descending=True, stable=True)

    def compute_centered_head(self, token_ids: torch.Tensor) -> torch.Tensor:
        """The LM head's rows for `token_ids`, less their mean, which changes no softmax."""
        rows = self.lm_head[token_ids]
        return rows - rows.mean(0)

    def compute_logits(self, head_inputs: torch.Tensor, token_ids: torch.Tensor) -> torch.Tensor:
        """The target's logits of `token_ids`, for each row of `compute_head_inputs`."""
        logits = head_inputs @ self.lm_head[token_ids].T
        return apply_softcap(logits, self.architecture.logit_softcap)

    def compute_argmax_tokens(self, batch: Sequence[TrainingSequence]) -> torch.Tensor:
        return (self.compute_head_inputs(batch) @ self.lm_head.T).argmax(1)

    def compute_head_inputs(self, sequences: Sequence[TrainingSequence]) -> torch.Tensor:
        """The LM head's input for the concatenated sequences: [tokens, hidden_size]."""
        hidden_states = torch.cat([sequence.hidden_states[:, -1] for sequence in sequences])
        return self._ops.norm(hidden_states, self._final_norm)
