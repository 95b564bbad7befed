"""Chooses how many tokens to draft and to verify, to maximize tokens per second.

Time is converted to tokens at the recent decoding throughput. A draft pass runs, or a node is
verified, only if its expected gain in tokens exceeds its cost in tokens.
"""

from collections.abc import Callable

import numpy as np

from forerun.backends.base import MAX_ROWS
from forerun.jit import jit
from forerun.speculation.cost_model import CostModel

# Node scores of a typical tree, in descending order.
_TYPICAL_SCORES = 0.8 * np.arange(1, MAX_ROWS + 1) ** -0.85
# Tokens gained when a draft pass finds a node's correct child: the child and its accepted
# descendants. The gain is also capped at the recent number of tokens committed per pass.
_MAX_TOKENS_PER_HIT = 2.5
# An unprofitable drafter is retried under an optimistic acceptance rate. Exploration gets a
# fraction of decoding time that halves after each trial, down to the minimum.
_OPTIMISTIC_ACCEPTANCE_RATE = 0.5
_OPTIMISTIC_BLOCK_ACCEPTANCE_RATE = 0.75  # Per level; a block repays its pass over several.
_INITIAL_EXPLORATION_FRACTION = 0.08
_MIN_EXPLORATION_FRACTION = 0.015
_DEVICE_NODES_PER_LEVEL = 6
_MAX_AMORTIZED_STEPS = 64  # A reply usually ends well before `max_tokens`.
_MAX_MEASURED_BACKLOG = 4  # Rows; a longer backlog would dominate the time of a draft pass.


class AcceptanceEstimator:
    """A moving estimate of a neural drafter's hits per trial.

    For trees built on the host, a trial is an expected miss of the model-free drafters, so counts
    can be fractional.
    """

    def __init__(self) -> None:
        self._hit_count = _OPTIMISTIC_ACCEPTANCE_RATE / 2
        self._trial_count = 0.5

    @property
    def acceptance_rate(self) -> float:
        return self._hit_count / self._trial_count

    def record(self, hit_count: float, trial_count: float) -> None:
        decay = 0.97**trial_count
        self._hit_count = decay * self._hit_count + hit_count
        self._trial_count = decay * self._trial_count + trial_count


class Planner:
    def __init__(
        self,
        target_bytes: int,
        create_cost_model: Callable[[int], CostModel],
        target_costs: CostModel | None = None,
    ) -> None:
        """`create_cost_model` takes the size of a dense model's weights in bytes."""
        self.create_cost_model = create_cost_model
        self.target_costs = target_costs or create_cost_model(target_bytes)
        self.reset_estimates()

    def reset_estimates(self) -> None:
        """Reset the statistics that depend on earlier text. Measured costs do not, and are kept."""
        # Exponentially decayed sums.
        self._expected_token_count = 4.0
        self._baseline_token_count = 2.0  # Tokens that plain decoding yields in the same time.
        self._pass_count = 1.5
        self._reset_exploration()
        self.begin_step(1, 1)

    @property
    def tokens_per_pass(self) -> float:
        """The recent mean for one sequence, at least 1."""
        return self._expected_token_count / self._pass_count

    def begin_step(self, sequence_count: int, base_row_count: int, rows_per_token: int = 1) -> None:
        """Start a step that drafts for `sequence_count` sequences.

        The target pass has `base_row_count` rows without those draft tokens, and `rows_per_token`
        more for each.
        """
        target_seconds = self.target_costs.seconds
        self._baseline_seconds: float = target_seconds.item(
            min(sequence_count * rows_per_token, MAX_ROWS)
        )
        # Indexed by the number of draft tokens.
        seconds = target_seconds[min(base_row_count, MAX_ROWS) :: rows_per_token]
        self._verification_seconds = seconds
        self._sequence_count = sequence_count
        self._draft_seconds = 0.0
        speedup = max(self._expected_token_count / self._baseline_token_count, 1.0)
        self._tokens_per_second = speedup * sequence_count / self._baseline_seconds
        self.min_score = _find_break_even_score(seconds, self._tokens_per_second, sequence_count)

    def choose_draft_row_count(
        self,
        cost_model: CostModel,
        acceptance_rate: float,
        gains: np.ndarray,
        backlog: int,
        amortized_backlog: float,
    ) -> int:
        """Return how many of the eligible nodes a neural drafter should expand now, possibly 0.

        `gains` is each node's score in excess of `min_score`, times its miss probability. The
        drafter must first process `backlog` rows; this step is charged `amortized_backlog` of them.
        """
        min_row_count = 1 + min(round(amortized_backlog), MAX_ROWS - 1)
        seconds = cost_model.seconds[min_row_count:][: len(gains)]
        # A correct child gains nothing if its own score is too low for it to be verified.
        verified_fraction = min((1 - self.min_score) / _TYPICAL_SCORES[0], 1.0)
        max_gains = _MAX_TOKENS_PER_HIT * verified_fraction * gains[: len(seconds)].cumsum()
        costs = self._tokens_per_second * seconds
        discount = min(self.tokens_per_pass / _MAX_TOKENS_PER_HIT, 1.0)
        expected_gains = acceptance_rate * max_gains * discount
        best_index = int((expected_gains - costs).argmax())
        if expected_gains[best_index] <= costs[best_index]:
            if _OPTIMISTIC_ACCEPTANCE_RATE * max_gains[0] <= costs[0]:
                return 0
            if not self._try_spend_exploration_budget(cost_model, backlog):
                return 0
            best_index = 0
        elif acceptance_rate > _OPTIMISTIC_ACCEPTANCE_RATE / 2:
            self._reset_exploration()
        self._draft_seconds += seconds[best_index]
        return best_index + 1

    def choose_block_depth(
        self,
        cost_model: CostModel,
        acceptance_rate: float,
        miss_probabilities: np.ndarray,
        sequence_count: int,
        backlog: int,
        amortized_backlog: float,
    ) -> int:
        """Return the depth of the blocks that one pass should draft, possibly 0.

        The pass costs a fixed time, and more for each level of each sequence. `miss_probabilities`
        holds the other drafters' value at each level, summed over the sequences.
        """
        depths = np.arange(1, len(miss_probabilities) + 1)
        row_counts = np.minimum(depths * sequence_count + round(amortized_backlog), MAX_ROWS)
        seconds = cost_model.seconds[row_counts]

        def compute_net_gains(rate: float) -> np.ndarray:
            gains = miss_probabilities * (rate**depths - self.min_score).clip(0)
            return np.asarray(gains.cumsum() - self._tokens_per_second * seconds)

        net_gains = compute_net_gains(min(acceptance_rate, 1.0))
        if net_gains.max() <= 0:
            net_gains = compute_net_gains(_OPTIMISTIC_BLOCK_ACCEPTANCE_RATE)
            if net_gains.max() <= 0 or not self._try_spend_exploration_budget(cost_model, backlog):
                return 0
        elif acceptance_rate > _OPTIMISTIC_ACCEPTANCE_RATE / 2:
            self._reset_exploration()
        best_index = int(net_gains.argmax())
        self._draft_seconds += seconds[best_index]
        return best_index + 1

    def choose_draft_depth(
        self,
        cost_model: CostModel,
        acceptance_rate: float,
        miss_probabilities: np.ndarray,
        row_count: int,
        backlog: int,
    ) -> tuple[int, np.ndarray]:
        """Return the depth of the device-built trees and their expected node scores.

        Each level takes one draft pass of `row_count` rows. `acceptance_rate` is per level, and
        `miss_probabilities` holds the model-free drafters' value at each level. Both the scores
        and `miss_probabilities` are summed over the sequences.
        """
        seconds = cost_model.seconds[min(row_count, MAX_ROWS)]
        gains = miss_probabilities * acceptance_rate ** np.arange(1, len(miss_probabilities) + 1)
        net_gains = np.append(0, gains - self._tokens_per_second * seconds).cumsum()
        depth = int(net_gains.argmax())
        if not depth and self._try_spend_exploration_budget(cost_model, backlog):
            depth = 1
            gains = miss_probabilities * _OPTIMISTIC_ACCEPTANCE_RATE
        self._draft_seconds += depth * seconds
        relative_scores = _TYPICAL_SCORES[: _DEVICE_NODES_PER_LEVEL * depth]
        return depth, gains[:depth].sum() * relative_scores / relative_scores.sum()

    def choose_verification_count(self, scores: np.ndarray) -> int:
        """Return how many candidates the target should verify, given their descending `scores`."""
        count, gain, extra_seconds = _find_best_count(
            scores, self._verification_seconds, self._tokens_per_second
        )
        # Excludes the prefill rows of other sequences, which do not depend on this plan.
        step_seconds = self._baseline_seconds + extra_seconds + self._draft_seconds
        self._expected_token_count = (
            0.95 * self._expected_token_count + 1 + gain / self._sequence_count
        )
        self._baseline_token_count = (
            0.95 * self._baseline_token_count + step_seconds / self._baseline_seconds
        )
        self._pass_count = 0.95 * self._pass_count + 1
        self._exploration_seconds += self._exploration_fraction * step_seconds
        return count

    def _reset_exploration(self) -> None:
        self._exploration_seconds = 0.0
        self._exploration_fraction = _INITIAL_EXPLORATION_FRACTION

    def _try_spend_exploration_budget(self, cost_model: CostModel, backlog: int) -> bool:
        """Spend the budget on one trial of an unprofitable drafter. Returns False if too small."""
        trial_seconds = cost_model.seconds[min(1 + backlog, MAX_ROWS)] * max(backlog / MAX_ROWS, 1)
        is_within_budget = bool(trial_seconds <= self._exploration_seconds)
        if is_within_budget:
            self._exploration_seconds = 0.0
            self._exploration_fraction = max(
                self._exploration_fraction / 2, _MIN_EXPLORATION_FRACTION
            )
        return is_within_budget


class DraftBudget:
    """What one drafter may spend in a step: the planner's limits, under its own estimates."""

    def __init__(self, planner: Planner, drafter_index: int, weight_bytes: int) -> None:
        self._planner = planner
        self.drafter_index = drafter_index
        self.cost_model = planner.create_cost_model(weight_bytes)
        self.reset_estimates()

    @property
    def min_score(self) -> float:
        """The probability of acceptance below which a node doesn't repay its verification."""
        return self._planner.min_score

    @property
    def min_free_score(self) -> float:
        """`min_score` for expansion that costs no pass, which always includes the root."""
        return min(self._planner.min_score, 0.99)

    def estimate_step_count(self, token_count: int) -> float:
        """The steps over which a backlog is repaid, if a sequence has `token_count` tokens left."""
        return min(max(token_count / self._planner.tokens_per_pass, 1), _MAX_AMORTIZED_STEPS)

    def reset_estimates(self) -> None:
        self.acceptance_estimator = AcceptanceEstimator()

    def choose_row_count(self, gains: np.ndarray, backlog: int, amortized_backlog: float) -> int:
        """See `Planner.choose_draft_row_count`."""
        rate = self.acceptance_estimator.acceptance_rate
        return self._planner.choose_draft_row_count(
            self.cost_model, rate, gains, backlog, amortized_backlog
        )

    def choose_block_depth(
        self,
        miss_probabilities: np.ndarray,
        sequence_count: int,
        backlog: int,
        amortized_backlog: float,
    ) -> int:
        """See `Planner.choose_block_depth`."""
        rate = self.acceptance_estimator.acceptance_rate
        return self._planner.choose_block_depth(
            self.cost_model, rate, miss_probabilities, sequence_count, backlog, amortized_backlog
        )

    def record_cost(self, row_count: int, max_backlog: int, seconds: float) -> None:
        if max_backlog <= _MAX_MEASURED_BACKLOG:
            self.cost_model.record(row_count, seconds)


@jit
def _find_break_even_score(
    seconds: np.ndarray, tokens_per_second: float, sequence_count: int
) -> float:
    """Return the score at which typical nodes meet the increasing marginal cost of a row."""
    stride = 2 + sequence_count // 2
    min_score = 1.0
    for count in range(len(seconds) - stride):
        marginal_cost = tokens_per_second * (seconds[count + stride] - seconds[count]) / stride
        min_score = min(min_score, max(marginal_cost, _TYPICAL_SCORES[count // sequence_count]))
    return min_score


@jit
def _find_best_count(
    scores: np.ndarray, seconds: np.ndarray, tokens_per_second: float
) -> tuple[int, float, float]:
    """Return the count of `scores` with the best net gain, their sum, and their extra seconds."""
    best_count = 0
    best_gain = 0.0
    gain = 0.0
    for count in range(1, min(len(scores) + 1, len(seconds))):
        gain += scores[count - 1]
        if gain - best_gain > tokens_per_second * (seconds[count] - seconds[best_count]):
            best_count = count
            best_gain = gain
    return best_count, best_gain, seconds[best_count] - seconds[0]
