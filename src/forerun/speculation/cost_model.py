"""Estimates forward-pass latency by row count, from the passes that decoding runs anyway."""

import math
from typing import Protocol

import numpy as np

from forerun.backends.base import MAX_ROWS, DeviceCapacity
from forerun.backends.experts import ExpertUsage
from forerun.jit import jit


class CostModel(Protocol):
    @property
    def seconds(self) -> np.ndarray:
        """[MAX_ROWS + 1]: latency by row count, non-decreasing."""

    def record(self, row_count: int, seconds: float) -> None: ...


_KNOTS = np.array([1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 20, 24, 32, 48, 64, 128, MAX_ROWS])
_LOG_KNOTS = np.log(_KNOTS)
_LOG_ROW_COUNTS = np.log(np.arange(MAX_ROWS + 1).clip(1))
_EXTRA_ROW_COUNTS = np.arange(-1, MAX_ROWS).clip(0)
# Each row count's log latency is interpolated between a knot and the next.
_KNOT_COORDINATES = np.interp(_LOG_ROW_COUNTS, _LOG_KNOTS, np.arange(len(_KNOTS)))
_LOWER_KNOTS = _KNOT_COORDINATES.astype(np.int64).clip(0, len(_KNOTS) - 2)
_UPPER_WEIGHTS = _KNOT_COORDINATES - _LOWER_KNOTS
# Covariance of a random walk along log row count, so that adjacent knots are correlated.
_SHAPE_COVARIANCE = np.minimum.outer(_LOG_KNOTS, _LOG_KNOTS)
# Added per pass, because the system load changes and the context grows.
_PROCESS_COVARIANCE = 0.02**2 + 0.006**2 * _SHAPE_COVARIANCE
_MEASUREMENT_VARIANCE = 0.08**2
_WARMUP_PASS_COUNT = 2  # The first passes include page faults on new memory.


class MeasuredCostModel:
    """A Kalman filter over the log latency at a few row counts.

    It separates system drift, which scales every row count equally, from the shape of the curve.
    Row counts without recent measurements get optimistic estimates, so the planner explores them.
    """

    def __init__(
        self, weight_bytes: int, capacity: DeviceCapacity, expert_usage: ExpertUsage | None = None
    ) -> None:
        """`weight_bytes` are those that a pass over one row reads."""
        one_row_seconds = 2e-4 + weight_bytes / capacity.bandwidth
        extra_bytes = (expert_usage or ExpertUsage()).estimate_extra_bytes(_EXTRA_ROW_COUNTS + 1)
        # By row count, relative to one row. More rows select more experts.
        self._read_ratios = 1 + extra_bytes / capacity.bandwidth / one_row_seconds
        cubed_ratios = self._read_ratios[_KNOTS] ** 3 + (_KNOTS / capacity.memory_bound_rows) ** 3
        self._mean = math.log(one_row_seconds) + np.log(cubed_ratios) / 3
        self._is_measured = capacity.plans_by_clock
        self._covariance = 1.0 + 0.2**2 * _SHAPE_COVARIANCE
        self._pass_count = 0
        self.seconds = np.exp(np.interp(_LOG_ROW_COUNTS, _LOG_KNOTS, self._mean))

    def record(self, row_count: int, seconds: float) -> None:
        self._pass_count += 1
        if self._pass_count <= _WARMUP_PASS_COUNT or row_count > MAX_ROWS or not self._is_measured:
            return
        _update_filter(self._mean, self._covariance, row_count, math.log(max(seconds, 1e-9)))
        # Periodically cap the estimates, so that one stall cannot exclude a row count permanently.
        applies_cap = self._pass_count % 16 == 0
        _estimate_seconds(
            self._mean, self._covariance, row_count, self._read_ratios, applies_cap, self.seconds
        )


@jit
def _project_covariance(covariance: np.ndarray, row_count: int) -> tuple[np.ndarray, float]:
    """Return each knot's covariance with the log latency of `row_count`, and its variance."""
    cross_covariance = np.empty(len(covariance))
    for knot in range(len(covariance)):
        cross_covariance[knot] = _interpolate_knots(covariance[knot], row_count)
    return cross_covariance, _interpolate_knots(cross_covariance, row_count)


@jit
def _interpolate_knots(values: np.ndarray, row_count: int) -> float:
    knot = _LOWER_KNOTS[row_count]
    return float(values[knot] + _UPPER_WEIGHTS[row_count] * (values[knot + 1] - values[knot]))


@jit
def _update_filter(
    mean: np.ndarray, covariance: np.ndarray, row_count: int, log_seconds: float
) -> None:
    for i in range(len(mean)):
        for j in range(len(mean)):
            covariance[i, j] += _PROCESS_COVARIANCE[i, j]
    cross_covariance, variance = _project_covariance(covariance, row_count)
    variance += _MEASUREMENT_VARIANCE
    # Clip slow outliers: another process can delay a pass by any amount.
    innovation = min(log_seconds - _interpolate_knots(mean, row_count), 2 * math.sqrt(variance))
    for i in range(len(mean)):
        mean[i] += cross_covariance[i] / variance * innovation
        for j in range(len(mean)):
            covariance[i, j] -= cross_covariance[i] * cross_covariance[j] / variance


@jit
def _estimate_seconds(
    mean: np.ndarray,
    covariance: np.ndarray,
    measured_row_count: int,
    read_ratios: np.ndarray,
    applies_cap: bool,
    seconds: np.ndarray,
) -> None:
    """Fill `seconds`. The cap is the time to read the weights plus that to compute extra rows."""
    cross_covariance, variance = _project_covariance(covariance, measured_row_count)
    optimistic_mean = np.empty(len(mean))
    for knot in range(len(mean)):
        relative_variance = covariance[knot, knot] - 2 * cross_covariance[knot] + variance
        optimistic_mean[knot] = mean[knot] - 0.5 * min(math.sqrt(abs(relative_variance)), 0.3)
    for row_count in range(len(seconds)):
        seconds[row_count] = math.exp(_interpolate_knots(optimistic_mean, row_count))
    one_row_seconds = seconds[1]
    extra_row_seconds = seconds[64] / 64
    upper_bound = math.inf
    for row_count in range(len(seconds) - 1, -1, -1):
        upper_bound = min(upper_bound, seconds[row_count])
        if applies_cap:
            read_seconds = one_row_seconds * read_ratios[row_count]
            compute_seconds = _EXTRA_ROW_COUNTS[row_count] * extra_row_seconds
            upper_bound = min(upper_bound, read_seconds + compute_seconds)
        seconds[row_count] = upper_bound
