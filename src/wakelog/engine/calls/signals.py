"""`receive`."""

from collections.abc import Coroutine
from datetime import datetime
from functools import partial
from typing import Any

from wakelog.engine.calls.timers import begin_with_deadline
from wakelog.engine.ending import capture_failure
from wakelog.engine.execution import Execution
from wakelog.engine.waits import Wait
from wakelog.engine.workflow.replay import ask
from wakelog.engine.workflow.request import Request
from wakelog.model import clock
from wakelog.model import events as ev
from wakelog.model.durations import Duration, to_seconds
from wakelog.model.errors import Expired, UnreadableValue, summarize
from wakelog.model.names import check_name
from wakelog.model.values import Captured, rebuild


class _Receive(Request):
    kind = "receive"

    _until: datetime | None = None

    def launch(self, live: Execution) -> None:
        name = self.arguments.tree["name"]
        self._until = begin_with_deadline(self, live, self.arguments.tree["timeout"])
        deadline = f" until {clock.stamp(self._until)}" if self._until else ""
        live.wait(self, Wait(f'{self} waits for the signal "{name}"{deadline}.', self._until))
        live.mailroom.expect(name, partial(self._accept, live))

    def _accept(self, live: Execution, signal: ev.SignalSent) -> bool:
        assert self.number
        # Deadlines that came before the signal go first, even if no process was there to see it.
        live.wake_due(signal.time)
        if self.withdrawn or self.answered:
            return False
        tree = live.log.payloads.read(signal.payload)
        try:
            self.value = rebuild(tree, live.replay.classes, self, "the signal")
        except UnreadableValue as error:
            live.wait(self, Wait(str(error), blocked=True, needs_resume=True))
            return False
        live.stop_waiting(self)
        event = ev.CallSucceeded(call=self.number, signal=signal.seq)
        live.ledger.answer(self, event, Captured(tree))
        live.finished(self)
        return True

    def wake(self, live: Execution) -> None:
        assert self.number
        name, seconds = self.arguments.tree["name"], self.arguments.tree["timeout"]
        self.error = Expired(f'No signal "{name}" came within {seconds:g} s')
        event = ev.AttemptFailed(
            call=self.number, attempt=1, how="timeout", error=summarize(self.error), then="fail"
        )
        live.ledger.answer(self, event, capture_failure(self.error, live.replay.classes))
        live.finished(self)

    def abandon(self, live: Execution) -> None:
        # Even if it was answered: the signal goes back.
        if self.number and self.error is None and not self.is_recorded_as_cancelled(live):
            live.ledger.add_now(ev.CallCancelled(call=self.number, with_run=live.winding_down))


def receive(name: str, timeout: Duration | None = None) -> Coroutine[Any, Any, Any]:
    """The value of the oldest unread signal of this name. Raises `Expired` after `timeout`."""
    seconds = None if timeout is None else to_seconds(timeout, "The timeout of receive()")
    arguments = {"name": check_name(name, "A signal's name"), "timeout": seconds}
    return ask(_Receive("receive", Captured(arguments)))
