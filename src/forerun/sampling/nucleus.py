"""transformers' top-p rule for tensors, with the same result in less time."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor


def compute_nucleus_mask(
    values: Tensor,
    to_probabilities: Callable[[Tensor], Tensor],
    top_p: float,
    min_tokens_to_keep: int,
) -> Tensor:
    """Return a mask shaped like the float32 `values`, true outside the nucleus.

    `to_probabilities` must accept the values in any order.
    """
    # NumPy sorts values twenty times as fast as torch does on a CPU.
    sorted_values = (
        torch.from_numpy(np.sort(values.detach())) if values.is_cpu else values.sort().values
    )
    cumulative = to_probabilities(sorted_values).cumsum(-1)
    removed_mass = cumulative.new_full((len(values), 1), 1 - top_p)
    removed_count = torch.searchsorted(cumulative, removed_mass, right=True)
    removed_count = removed_count.clamp(max=max(values.shape[1] - min_tokens_to_keep, 0))
    cutoff = sorted_values.gather(-1, removed_count)
    is_below_cutoff = values < cutoff
    if torch.equal(torch.searchsorted(sorted_values, cutoff), removed_count):
        return is_below_cutoff
    # The cutoff is among equal values, so torch's sort order breaks the tie.
    ranks = torch.arange(values.shape[1], device=values.device)
    return is_below_cutoff.scatter(-1, values.sort().indices, ranks < removed_count)
