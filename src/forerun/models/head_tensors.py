"""Checks of the tensors that several kinds of draft head have."""

import numpy as np

from forerun.errors import ModelError
from forerun.weights.tensors import InMemoryTensors
from forerun.weights.unused_tensors import RECOMPUTED_BUFFER, reject_unused_tensors

# Only training reads these: the inverse of d2t, and speculators' copies of the target's weights.
_TRAINING_PREFIXES = ("t2d", "verifier.", "verifier_")


def read_token_ids(
    tensors: InMemoryTensors, name: str, vocabulary_size: int, offset_count: int = 0
) -> np.ndarray:
    """Read a tensor of distinct token ids.

    A nonzero `offset_count` is the expected length, and means that entry i stores its id minus i.
    """
    stored = tensors.tensors.get(name)
    if stored is None or stored.is_floating_point() or stored.ndim != 1 or not len(stored):
        raise ModelError(f"{tensors.name}: the weights lack {name}, a list of integers")
    tensors.unread_names.discard(name)
    token_ids = stored.numpy() + (np.arange(len(stored)) if offset_count else 0)
    is_in_range = 0 <= token_ids.min() <= token_ids.max() < vocabulary_size
    is_proper_subset = is_in_range and len(np.unique(token_ids)) == len(token_ids) < vocabulary_size
    if not is_proper_subset or offset_count not in (0, len(token_ids)):
        raise ModelError(f"{tensors.name}: {name} doesn't fit a vocabulary of {vocabulary_size}")
    return np.asarray(token_ids, np.int32)


def reject_unused_head_tensors(tensors: InMemoryTensors, *ignored_prefixes: str) -> None:
    unused_names = {
        name
        for name in tensors.unread_names
        if not name.startswith((*_TRAINING_PREFIXES, *ignored_prefixes))
        and not RECOMPUTED_BUFFER.search(name)
    }
    if "d2t" in unused_names and not tensors.tensors["d2t"].any():
        unused_names.remove("d2t")  # the identity mapping
    reject_unused_tensors(tensors.name, unused_names)
