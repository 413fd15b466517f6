"""When a sweep without a budget has measured enough."""

from __future__ import annotations

from kerneloracle.collector.strategies.guided.planner import Round

# Measuring has stopped paying when twice as many pairs would add less than this to the mean efficiency.
_WORTHWHILE_GAIN = 0.003
_QUIET_ROUNDS = 3
# Fewer results than this can gain nothing by bad luck alone.
_CONVINCING_RESULTS = 100


class StoppingRule:
    """Stops when the forecast and the results agree for several rounds on end, or when the sweep has in fact
    doubled for nothing: where parameters say little about speed, the model never runs out of hope."""

    def __init__(self, *, is_resumed: bool) -> None:
        # A resumed sweep may have met the rule already, and then one look is enough.
        self._quiet_rounds = _QUIET_ROUNDS - 1 if is_resumed else 0
        # After each round: the pairs measured, and all that they had gained.
        self._history: list[tuple[int, float]] = []

    def reason_to_stop(self, planned: Round, size: int, num_measured: int) -> str:
        """Empty while measuring pays. `size` is how many of the round's pairs would be measured next."""
        num_before, gained = self._history[-1] if self._history else (0, 0.0)
        gained += planned.achieved_gain
        self._history.append((num_measured, gained))
        expected = planned.gain[:size].mean() * num_measured
        achieved = planned.achieved_gain / max(num_measured - num_before, 1) * num_measured
        self._quiet_rounds = self._quiet_rounds + 1 if max(expected, achieved) < _WORTHWHILE_GAIN else 0
        if self._quiet_rounds >= _QUIET_ROUNDS:
            return _reason(f"twice as many pairs should make the winners only {expected:.2%} faster")
        halfway = min(num_measured / 2, num_measured - _CONVINCING_RESULTS)
        gains_since = [gained - gained_then for count, gained_then in self._history if count <= halfway]
        if gains_since and gains_since[-1] < _WORTHWHILE_GAIN:
            return _reason(f"the second half of the pairs made the winners only {gains_since[-1]:.2%} faster")
        return ""


def _reason(evidence: str) -> str:
    return f"more measuring stopped paying: {evidence}. Give a --budget to go on"
