"""Derives each sequence's noise seed from the `seed` setting."""

import secrets
from collections.abc import Sequence

import numpy as np
import xxhash


def derive_seed(seed: int | None, prompt_ids: Sequence[int], choice_index: int) -> int:
    """Return an int64 that gives each prompt, and each choice of one prompt, independent noise."""
    seed = secrets.randbits(64) if seed is None else int(seed) % 2**64
    words = np.array([seed, choice_index, *prompt_ids], "<u8")
    return int.from_bytes(xxhash.xxh3_64_digest(words.tobytes()), signed=True)
