"""Operations on logits that a device holds as torch tensors."""

import torch

from forerun.backends.logits import DeviceLogits


def concatenate_logits[T: DeviceLogits](parts: list[T]) -> T:
    if len(parts) == 1:
        return parts[0]
    return type(parts[0])(torch.cat([part.tensor for part in parts]))
