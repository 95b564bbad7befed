"""Error feedback for rounding weights, as in GPTQ. Independent of any device.

A row's rounding errors e cost e H e', where H is the second moment of the matrix's inputs. Inputs
are correlated, so later weights can cancel much of the error of earlier ones. H is modeled as

    H = blockdiag(D_1, ..., D_n) + U U'

with a block for each group of inputs, and U of low rank. That needs far fewer tokens to estimate
than a dense H, and the rounding takes time linear in the number of weights.
"""

from dataclasses import dataclass
from functools import cache, cached_property, reduce
from typing import NamedTuple

import numpy as np
from threadpoolctl import ThreadpoolController

from forerun.backends.base import InputProfile

GROUP_SIZE = 64
MAX_RANK = 256
RANK_ALIGNMENT = 4
_HADAMARD = reduce(np.kron, [np.array([[1.0, 1.0], [1.0, -1.0]])] * 6)
_get_threadpool_controller = cache(ThreadpoolController)


class FeedbackMatrices(NamedTuple):
    """Float32 matrices for each group, in the coordinates that follow its Hadamard transform.

    A row's state is the sum of `components @ errors` over its earlier groups. The group's targets
    are its weights plus `gains @ state`. In turn, weight i is rounded from its target minus
    `couplings[i, :i] @ (rounded - targets)[:i]`, and that rounding's square costs `costs[i]`.
    """

    components: np.ndarray  # [group, rank, GROUP_SIZE]
    gains: np.ndarray  # [group, GROUP_SIZE, rank]
    couplings: np.ndarray  # [group, GROUP_SIZE, GROUP_SIZE]
    costs: np.ndarray  # [group, GROUP_SIZE]


@dataclass(frozen=True)
class CovarianceProfile(InputProfile):
    """Adds the correlations of the inputs. The new arrays are padded to whole groups."""

    balance: np.ndarray  # see `compute_balance`
    input_scales: np.ndarray  # U and D are those of (input - mean) / input_scales
    components: np.ndarray  # U, float16 [inputs, rank]
    blocks: np.ndarray  # D, float16 [group, GROUP_SIZE, GROUP_SIZE], positive definite
    sensitive_parts: frozenset[int] = frozenset()  # indices in `Linear.parts` that keep 8 bits
    sensitive_experts: frozenset[int] = frozenset()  # likewise, routed experts with this input

    @cached_property
    def feedback(self) -> FeedbackMatrices:
        """Cached, since all experts of a layer have the same input."""
        factors = (self.input_scales / self.balance).astype(np.float64)
        factors /= np.abs(factors).mean()
        transforms = _HADAMARD * factors.reshape(-1, 1, GROUP_SIZE)
        # The order of BLAS's sums depends on its thread count.
        with _get_threadpool_controller().limit(limits=1, user_api="blas"):
            components = transforms @ self.components.reshape(len(transforms), GROUP_SIZE, -1)
            return compute_feedback(components, transforms @ self.blocks @ transforms.mT)


def compute_feedback(components: np.ndarray, blocks: np.ndarray) -> FeedbackMatrices:
    """`components` is U, as float64 [group, GROUP_SIZE, rank], and `blocks` is D."""
    gains = np.empty(components.shape, np.float32)
    metrics = np.empty_like(blocks)
    # A state s costs s @ state_metric @ s, once the later groups have canceled what they can.
    state_metric = np.eye(components.shape[2])
    for group in reversed(range(len(blocks))):
        weighted = components[group] @ state_metric
        metrics[group] = blocks[group] + weighted @ components[group].T
        gain = -np.linalg.inv(metrics[group]) @ weighted
        state_metric += weighted.T @ gain
        state_metric = (state_metric + state_metric.T) / 2
        gains[group] = gain
    # metrics = upper @ upper', so that a weight depends only on earlier ones.
    upper = np.linalg.cholesky(metrics[:, ::-1, ::-1])[:, ::-1, ::-1]
    diagonal = upper.diagonal(axis1=1, axis2=2)
    arrays = components.mT, gains, upper.mT / diagonal[..., None], diagonal**2
    return FeedbackMatrices(*(np.ascontiguousarray(array, np.float32) for array in arrays))


def compute_balance(input_rms: np.ndarray, weight_rms: np.ndarray) -> np.ndarray:
    """A scale factor per input that balances the quantization error of weights and activations.

    A group's rounding noise is the product of both sides' energies, which is minimal when each
    input has the same fraction of both. Random signs keep a pattern in either from aligning with
    the Hadamard transform.
    """
    input_rms, weight_rms = (x / (x.mean() + 1e-30) + 0.2 for x in (input_rms, weight_rms))
    signs = np.random.RandomState(0).choice([-1, 1], len(weight_rms))
    return np.asarray(signs * np.sqrt(input_rms / weight_rms))
