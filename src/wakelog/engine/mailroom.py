"""Handing a run's signals to the calls that wait for them, oldest to oldest."""

from collections import defaultdict, deque
from collections.abc import Callable

from wakelog.model.events import SignalSent
from wakelog.model.history import Inbox


class Mailroom:
    def __init__(self, inbox: Inbox) -> None:
        self._inbox = inbox
        self._receivers: dict[str, deque[Callable[[SignalSent], bool]]] = defaultdict(deque)
        self._worth_a_look: dict[str, None] = {}

    def expect(self, name: str, accept: Callable[[SignalSent], bool]) -> None:
        """Offer one signal to `accept`, which returns whether it consumed it."""
        self._receivers[name].append(accept)
        self._worth_a_look[name] = None

    def inbox_changed(self, name: str | None = None) -> None:
        self._worth_a_look |= dict.fromkeys([name] if name else self._receivers)

    def deliver(self) -> None:
        if not self._worth_a_look:
            return
        for name in self._worth_a_look:
            receivers = self._receivers[name]
            while receivers and (signal := self._inbox.oldest(name)):
                if receivers.popleft()(signal):
                    self._inbox.take(signal.seq)
            if not receivers:
                del self._receivers[name]
        self._worth_a_look.clear()
