"""From the database to oracle tables, selectors and reports."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kerneloracle.analysis.selection.predictor import Predictor

__all__ = ["Predictor"]


def __getattr__(name: str) -> Any:
    # Lazy, because every command imports this package and most of them need no LightGBM.
    if name == "Predictor":
        from kerneloracle.analysis.selection.predictor import Predictor

        return Predictor
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
