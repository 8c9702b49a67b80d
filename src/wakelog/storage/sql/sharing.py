"""One commit for the batches of all the runs that were ready for it."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import TypeAlias

from wakelog.model.errors import StorageError
from wakelog.storage.interfaces import Batch

Fence: TypeAlias = str | int  # the run's owner or, for a new run, the seq of the latest setting
Outcome: TypeAlias = bool | BaseException


class Append:
    """A batch on its way into a shared commit."""

    __slots__ = ("batch", "fence", "outcome")

    def __init__(self, batch: Batch, fence: Fence) -> None:
        self.batch = batch
        self.fence = fence
        self.outcome: Outcome | None = None


class SharedCommits:
    def __init__(
        self, lock: threading.Lock, commit: Callable[[list[Append]], Sequence[Outcome]]
    ) -> None:
        self.waiting: deque[Append] = deque()
        self._lock, self._commit = lock, commit

    def append(self, batch: Batch, fence: Fence) -> bool:
        self.waiting.append(append := Append(batch, fence))
        with self._lock:
            # Whoever gets the lock commits for every thread that queued behind the last sync.
            if append.outcome is None:
                group = []
                while self.waiting:
                    group.append(self.waiting.popleft())
                try:
                    outcomes = self._commit(group)
                except BaseException as error:
                    lost = StorageError("A commit that several runs shared was cut short.")
                    outcomes = [error if isinstance(error, Exception) else lost] * len(group)
                    raise
                finally:
                    for member, outcome in zip(group, outcomes, strict=True):
                        member.outcome = outcome
        return unwrap(append.outcome)


def unwrap(outcome: Outcome | None) -> bool:
    if isinstance(outcome, BaseException):
        raise outcome
    return bool(outcome)
