"""The calls that wait for time or for a message: `now`, `sleep`, `receive` and `question`."""

from collections.abc import Coroutine
from datetime import datetime, timedelta
from typing import Any, cast

from wakelog.engine.calls.outputs import from_body
from wakelog.engine.live.call import Call
from wakelog.engine.live.waits import Wait
from wakelog.engine.replay.guard import unguarded
from wakelog.engine.replay.replay import ask, current_replay
from wakelog.model import clock
from wakelog.model import events as ev
from wakelog.model.durations import Duration, to_seconds
from wakelog.model.errors import Expired, UnreadableValue
from wakelog.model.names import check_name
from wakelog.model.values import Captured, rebuild


def begin_with_deadline(call: Call, seconds: float | None) -> datetime | None:
    """Record the start of a call that waits, and give its deadline.

    A pending call keeps the deadline that it has, and one that was cancelled or has expired starts
    afresh.
    """
    record = call.current_record
    if record and record.state == "open" and not record.last_failure:
        return record.start.until
    until = None if seconds is None else clock.now() + timedelta(seconds=seconds)
    call.turn.record_start(call, until=until)
    return until


class _Now(Call):
    kind = "now"

    def advance(self) -> None:
        self.turn.record_start(self)
        self.succeed(clock.now())


class _Sleep(Call):
    kind = "sleep"

    def advance(self) -> None:
        until = begin_with_deadline(self, self.arguments.tree["seconds"]) or clock.now()
        self.wait(Wait(f"{self} ends at {clock.stamp(until)}.", until, needs_only_time=True))

    def expire(self) -> None:
        self.succeed(None)


def now() -> Coroutine[Any, Any, datetime]:
    """Give the time in UTC, which is recorded so that a replay gets the same."""
    return ask(_Now("now", Captured({})))


def sleep(duration: Duration) -> Coroutine[Any, Any, None]:
    """Wait. The deadline is recorded, so it holds across crashes and resumes."""
    return ask(_Sleep("sleep", Captured({"seconds": to_seconds(duration, "The sleep")})))


class _Receive(Call):
    kind = "receive"

    def advance(self) -> None:
        name = self.arguments.tree["name"]
        until = begin_with_deadline(self, self.arguments.tree["timeout"])
        deadline = f" until {clock.stamp(until)}" if until else ""
        self.wait(Wait(f'{self} waits for the signal "{name}"{deadline}.', until))
        self.turn.receivers.expect(name, self._accept)
        self.turn.replay.return_signals_of(self.branch.newly_outdated_above())

    def _accept(self, signal: ev.SignalSent) -> bool:
        assert self.number
        # Deadlines that came before the signal go first, even if no process was there to see it.
        for call in self.turn.waits.due(signal.time):
            cast(Call, call).expire()
        if self.level or self.answered:
            return False
        tree = self.turn.log.payloads.read(signal.payload)
        try:
            self.value = rebuild(tree, self.turn.replay.classes, self, "the signal")
        except UnreadableValue as error:
            self.wait(Wait(str(error), blocked=True, needs_resume=True, needs_other_code=True))
            return False
        self.answer(ev.CallSucceeded(call=self.number, signal=signal.seq), Captured(tree))
        return True

    def expire(self) -> None:
        name, seconds = self.arguments.tree["name"], self.arguments.tree["timeout"]
        error = Expired(f'No signal "{name}" came within {seconds:g} s')
        self.fail(error, self.failure(error, 1, "timeout"))

    @property
    def is_cancellable(self) -> bool:
        return self.error is None  # even if it was answered: the signal goes back

    def interrupt(self) -> None:
        super().interrupt()
        self.turn.recorder.is_urgent = True  # before any other is delivered


def _receiving(name: str, timeout: Duration | None, what: str) -> _Receive:
    seconds = None if timeout is None else to_seconds(timeout, f"The timeout of {what}")
    arguments = {"name": check_name(name, "A signal's name"), "timeout": seconds}
    return _Receive("receive", Captured(arguments))


def receive(name: str, timeout: Duration | None = None) -> Coroutine[Any, Any, Any]:
    """Give the value of the oldest unread signal of this name. Raises `Expired` after `timeout`."""
    return ask(_receiving(name, timeout, "receive()"))


class Question:
    """A signal whose sender waits, in `Store.ask`."""

    def __init__(self, value: Any, id: str | None) -> None:
        self.value, self._id = value, id

    @unguarded
    def reply(self, value: Any) -> None:
        """Send the reply, and return at once.

        Nobody waits for it if `Store.signal` sent the signal.
        """
        replay = current_replay("A question's reply()")
        if self._id:
            from_body(replay, ev.ReplySent(ask=self._id), self._id, value, "The reply")


async def question(name: str, timeout: Duration | None = None) -> Question:
    """Receive a signal that is to be replied to. Its value is in `.value`."""
    history = current_replay("wakelog.question()").history
    value = await ask(request := _receiving(name, timeout, "question()"))
    seq = getattr(history.calls[request.number or 0].outcome, "signal", None)
    return Question(value, history.inbox.sent[seq].ask if seq else None)
