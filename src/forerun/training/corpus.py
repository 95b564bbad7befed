"""Training sequences and the target's hidden states, stored in atomically written shards."""

import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save

from forerun.storage import write_atomically

LABEL_COUNT = 16
_SHARD_BYTES = 64 << 20
_HELD_OUT_INTERVAL = 16  # One sequence in this many is held out.
_MAX_HELD_OUT_COUNT = 64


@dataclass(frozen=True)
class TrainingSequence:
    token_ids: torch.Tensor  # [length]
    completion_start: int  # Index of the first token after the prompt.
    # bfloat16 [length, feature layers, hidden_size]. The last entry is the last layer's output.
    hidden_states: torch.Tensor
    # [length, LABEL_COUNT]: the target's most probable next tokens, in descending order. A position
    # whose logits were not computed has probabilities of 0.
    label_tokens: torch.Tensor
    label_probabilities: torch.Tensor
    is_truncated: bool = False  # Not stored per sequence, so False after loading from a shard.

    def to(self, device: torch.device) -> "TrainingSequence":
        return TrainingSequence(
            self.token_ids.to(device),
            self.completion_start,
            self.hidden_states.to(device).float(),
            self.label_tokens.to(device).long(),
            self.label_probabilities.to(device),
        )


class Corpus:
    """Shards are memory-mapped, so the corpus may be larger than memory."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._shard_count = 0
        self._unsaved: list[TrainingSequence] = []
        self.training: list[TrainingSequence] = []
        self.held_out: list[TrainingSequence] = []
        self.token_count = 0
        self.generation_seconds = 0.0
        self.nbytes = 0
        self.truncated_count = 0
        while self._next_shard_path.exists():
            self._load_next_shard()

    def __len__(self) -> int:
        return len(self.training) + len(self.held_out) + len(self._unsaved)

    def has_capacity_for(self, sequence: TrainingSequence) -> bool:
        """Whether the corpus, with `sequence`, would be no larger than the disk space left free."""
        unsaved_bytes = sum(unsaved.hidden_states.nbytes for unsaved in [*self._unsaved, sequence])
        free_bytes = shutil.disk_usage(self._directory).free
        return free_bytes - unsaved_bytes >= self.nbytes + unsaved_bytes

    def is_held_out(self, index: int) -> bool:
        return index % _HELD_OUT_INTERVAL == 1 and index < _HELD_OUT_INTERVAL * _MAX_HELD_OUT_COUNT

    def add_sequence(self, sequence: TrainingSequence, generation_seconds: float) -> None:
        """`generation_seconds` is the cumulative time spent generating the corpus."""
        self._unsaved.append(sequence)
        self.token_count += len(sequence.token_ids)
        self.truncated_count += sequence.is_truncated
        self.generation_seconds = generation_seconds
        if sum(unsaved.hidden_states.nbytes for unsaved in self._unsaved) > _SHARD_BYTES:
            self.save_shard()

    def save_shard(self) -> None:
        sequences = self._unsaved
        if not sequences:
            return
        tensors = {
            "tokens": torch.cat([sequence.token_ids for sequence in sequences]),
            "streams": torch.cat([sequence.hidden_states for sequence in sequences]),
            "ends": torch.tensor([len(sequence.token_ids) for sequence in sequences]).cumsum(0),
            "replies": torch.tensor([sequence.completion_start for sequence in sequences]),
            "label_tokens": torch.cat([sequence.label_tokens for sequence in sequences]),
            "label_probabilities": torch.cat([x.label_probabilities for x in sequences]),
        }
        metadata = {
            "seconds": str(self.generation_seconds),
            "truncated_count": str(self.truncated_count),
        }
        write_atomically(self._next_shard_path, save(tensors, metadata))
        self._unsaved = []
        self.token_count -= len(tensors["tokens"])  # Loading the shard counts them again.
        self._load_next_shard()

    def iterate_batches(self, batch_tokens: int, seed: int) -> Iterator[list[TrainingSequence]]:
        """Yield shuffled batches of about `batch_tokens` tokens, indefinitely."""
        generator = torch.Generator().manual_seed(seed)
        while True:
            order = torch.randperm(len(self.training), generator=generator).tolist()
            yield from split_into_batches([self.training[index] for index in order], batch_tokens)

    @property
    def _next_shard_path(self) -> Path:
        return self._directory / f"texts-{self._shard_count:05}.safetensors"

    def _load_next_shard(self) -> None:
        with safe_open(self._next_shard_path, "pt") as file:
            tensors = file.get_tensors()
            self.generation_seconds = float(file.metadata()["seconds"])
            self.truncated_count = int(file.metadata().get("truncated_count", 0))
        token_ids = tensors["tokens"]
        hidden_states = tensors["streams"]
        no_labels = torch.zeros(len(token_ids), 0)  # Earlier releases stored none.
        ranges = pairwise([0, *tensors["ends"].tolist()])
        for (start, end), completion_start in zip(ranges, tensors["replies"], strict=True):
            split = self.held_out if self.is_held_out(len(self)) else self.training
            split.append(
                TrainingSequence(
                    token_ids[start:end],
                    int(completion_start),
                    hidden_states[start:end],
                    tensors.get("label_tokens", no_labels)[start:end],
                    tensors.get("label_probabilities", no_labels)[start:end],
                )
            )
        self._shard_count += 1
        self.token_count += len(token_ids)
        self.nbytes += hidden_states.nbytes


def split_into_batches(
    sequences: Sequence[TrainingSequence], batch_tokens: int
) -> Iterator[list[TrainingSequence]]:
    """Every batch but the last has at least `batch_tokens` tokens."""
    batch: list[TrainingSequence] = []
    for sequence in sequences:
        batch.append(sequence)
        if sum(len(member.token_ids) for member in batch) >= batch_tokens:
            yield batch
            batch = []
    if batch:
        yield batch
