"""`now` and `sleep`."""

from collections.abc import Coroutine
from datetime import datetime, timedelta
from typing import Any

from wakelog.engine.execution import Execution
from wakelog.engine.waits import Wait
from wakelog.engine.workflow.replay import ask
from wakelog.engine.workflow.request import Request
from wakelog.model import clock
from wakelog.model import events as ev
from wakelog.model.durations import Duration, to_seconds
from wakelog.model.values import Captured, capture


def succeed(request: Request, live: Execution, value: Any) -> None:
    assert request.number
    request.value = value
    payload = capture(value, live.replay.classes, request)
    live.ledger.answer(request, ev.CallSucceeded(call=request.number), payload)
    live.finished(request)


def begin_with_deadline(
    request: Request, live: Execution, seconds: float | None
) -> datetime | None:
    """A pending call keeps the deadline it has; one that was cancelled or expired starts afresh."""
    record = request.record
    if record and record.state == "open" and not record.last_failure:
        return record.start.until
    until = None if seconds is None else clock.now() + timedelta(seconds=seconds)
    live.ledger.begin(request, until=until)
    return until


class _Now(Request):
    kind = "now"

    def launch(self, live: Execution) -> None:
        live.ledger.begin(self)
        succeed(self, live, clock.now())


class _Sleep(Request):
    kind = "sleep"

    def launch(self, live: Execution) -> None:
        until = begin_with_deadline(self, live, self.arguments.tree["seconds"]) or clock.now()
        reason = f"{self} ends at {clock.stamp(until)}."
        live.wait(self, Wait(reason, until, needs_only_time=True))

    def wake(self, live: Execution) -> None:
        succeed(self, live, None)


def now() -> Coroutine[Any, Any, datetime]:
    """The time in UTC, recorded so that a replay gets the same."""
    return ask(_Now("now", Captured({})))


def sleep(duration: Duration) -> Coroutine[Any, Any, None]:
    """Wait. The deadline is recorded, so it holds across crashes and resumes."""
    return ask(_Sleep("sleep", Captured({"seconds": to_seconds(duration, "The sleep")})))
