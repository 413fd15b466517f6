"""When a sweep without a budget has measured enough."""

from __future__ import annotations

from kerneloracle.collector.strategies.guided.planner import Round

# Measuring has stopped paying when twice as many pairs would add less than this to the mean efficiency.
_WORTHWHILE_GAIN = 0.003
_QUIET_ROUNDS = 3


class StoppingRule:
    """The model's forecast and the recent results must both agree, for several rounds on end."""

    def __init__(self, *, is_resumed: bool) -> None:
        # A resumed sweep may have met the rule already, and then one look is enough.
        self._quiet_rounds = _QUIET_ROUNDS - 1 if is_resumed else 0
        self._num_measured = 0

    def reason_to_stop(self, planned: Round, size: int, num_measured: int) -> str:
        """Empty while measuring pays. `size` is how many of the round's pairs would be measured next."""
        num_new, self._num_measured = num_measured - self._num_measured, num_measured
        expected = planned.gain[:size].mean() * num_measured
        achieved = planned.achieved_gain / max(num_new, 1) * num_measured
        self._quiet_rounds = self._quiet_rounds + 1 if max(expected, achieved) < _WORTHWHILE_GAIN else 0
        if self._quiet_rounds < _QUIET_ROUNDS:
            return ""
        return (
            f"more measuring stopped paying: twice as many pairs should make the winners only "
            f"{expected:.2%} faster. Give a --budget to go on"
        )
