"""Training steps within a memory budget."""

from typing import TYPE_CHECKING

from fast_trainer.core._exports import lazy_names as _lazy_names

if TYPE_CHECKING:
    from fast_trainer.memory._planner import BudgetError, Planner

del TYPE_CHECKING

__all__ = ["BudgetError", "Planner"]

__getattr__ = _lazy_names(__name__, dict.fromkeys(__all__, "_planner"))
