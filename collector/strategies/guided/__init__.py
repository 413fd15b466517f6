"""Guided sweeps: one model across all problems chooses the few pairs that are worth measuring."""

from kerneloracle.collector.strategies.guided.strategy import guided_strategy

__all__ = ["guided_strategy"]
