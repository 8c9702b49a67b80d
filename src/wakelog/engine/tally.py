"""Counting what an execution uses, up through its parents, and what it is doing now."""

import threading
from collections import deque
from dataclasses import dataclass, field
from typing import Any

from wakelog.model.budget import Budget, Spent


@dataclass
class Activity:
    """Shared by a run and its children, for whoever is watching."""

    running: dict[object, str] = field(default_factory=dict)
    messages: deque[str] = field(default_factory=lambda: deque(maxlen=10_000))
    done: int = 0


class Tally:
    def __init__(
        self, run_id: str, budget: Budget | None, spent: Spent, parent: "Tally | None"
    ) -> None:
        self.spent = spent
        self.executed = self.reused = 0
        self.activity: Activity = parent.activity if parent else Activity()
        self._run_id = run_id
        self._budget = budget
        self._ancestors: tuple[Tally, ...] = (parent, *parent._ancestors) if parent else ()
        self._lock: threading.Lock = parent._lock if parent else threading.Lock()

    def add(
        self, usd: float = 0, tokens: int = 0, calls: int = 0, executed: int = 0, reused: int = 0
    ) -> None:
        with self._lock:  # `def` steps spend from their own threads
            for tally in (self, *self._ancestors):
                if usd or tokens or calls:
                    tally.spent = tally.spent.plus(usd, tokens, calls)
                tally.executed += executed
                tally.reused += reused

    def left(self, plus: Spent) -> Budget | None:
        """For a child that has spent `plus`, and runs where this tally cannot see it."""
        limits: dict[str, Any] = {}
        for tally in (self, *self._ancestors):
            for name, limit in vars(tally._budget).items() if tally._budget else ():
                if limit is not None:
                    left = max(0, limit - getattr(tally.spent, name)) + getattr(plus, name)
                    limits[name] = min(left, limits.get(name, left))
        return Budget(**limits) if limits else None

    def over_budget(self, *, new_call: bool) -> str | None:
        for tally in (self, *self._ancestors):
            if tally._budget and (
                limit := tally._budget.reached_by(tally.spent, new_call=new_call)
            ):
                return (
                    f"The budget of run {tally._run_id} is spent ({limit}). "
                    "Resume it with a larger one."
                )
        return None
