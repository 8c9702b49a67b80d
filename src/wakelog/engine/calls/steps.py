"""A live step: its attempts, retries, timeout and check."""

import asyncio
import contextvars
import inspect
import random
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from wakelog.engine import threads
from wakelog.engine.calls import context
from wakelog.engine.ending import capture_failure
from wakelog.engine.execution import Execution
from wakelog.engine.waits import Wait
from wakelog.engine.workflow.request import Request
from wakelog.model import clock
from wakelog.model import events as ev
from wakelog.model.errors import (
    Blocked,
    Refusal,
    StepError,
    StepTimeout,
    UnreadableValue,
    UnstorableValue,
    summarize,
)
from wakelog.model.values import Captured, capture, plain, rebuild

if TYPE_CHECKING:
    from wakelog.engine.calls.step_definition import Step

_MAX_BACKOFF_SECONDS = 60


class StepRequest(Request):
    kind = "step"

    attempt = 0
    _failures = 0
    _feedback: str | None = None
    _counted = False
    _thread: asyncio.Future[threads.Ended] | None = None  # outlives an attempt that timed out

    def __init__(self, step: "Step", arguments: Captured, code: str) -> None:
        super().__init__(step.name, arguments, code)
        self._step = step
        self._context = contextvars.copy_context()

    def launch(self, live: Execution) -> None:
        record = self.record
        if record:
            self.attempt, self._failures = record.attempts, record.failures
        if record and (failure := record.last_failure):
            if failure.how == "refused":
                refusal = plain(live.log.payloads.read(failure.payload)["error"])
                self._feedback = refusal.partition(": ")[2]
            if record.state == "blocked" or (record.failures and failure.attempt == self.attempt):
                return self._after(failure, live)
        return self.wake(live)

    def wake(self, live: Execution) -> None:
        limits = self.branch.limits
        if not self._step.is_async:
            limits = (*limits, live.thread_limit)
        live.spawn(self, limits, self._run, self._context)

    def _after(self, failure: ev.AttemptFailed, live: Execution) -> None:
        if failure.then == "block":
            what = "was refused" if failure.how == "refused" else "is blocked"
            reason = f"{self} {what}: {failure.error.partition(': ')[2] or failure.error}"
            live.wait(self, Wait(reason, blocked=True))
        else:
            until = failure.retry_at or clock.now()
            reason = f"{self} is tried again at {clock.stamp(until)}, after {failure.error}"
            live.wait(self, Wait(reason, until, needs_only_time=True))

    async def _run(self, live: Execution) -> None:
        running = live.tally.activity.running
        try:
            if self._thread and not self._thread.done():
                await self._thread  # two attempts of one call never overlap
            if self._begin(live):
                if live.wary:
                    await live.committed()
                live.recorder.check_lease()
                running[self] = self.name
                await self._attempt(live)
        except asyncio.CancelledError:
            pass
        except BaseException as error:  # Ctrl-C, a lost lease or a full disk: not the step's fault
            live.abort(error)
        finally:
            running.pop(self, None)
            live.finished(self)

    def _begin(self, live: Execution) -> bool:
        if self.withdrawn or live.winding_down:
            return False
        is_new = self.number is None
        if reason := live.tally.over_budget(new_call=is_new):
            live.wait(self, Wait(reason, blocked=True, needs_resume=True))
            return False
        self.attempt += 1
        if self.number is None:
            live.ledger.begin(self)
        else:
            live.ledger.rewind(self, self.ordinal + 1)
            event = ev.AttemptStarted(call=self.number, attempt=self.attempt, code=self.code)
            live.ledger.add(event)
        live.tally.add(calls=int(is_new), executed=int(not self._counted))
        self._counted = True
        return True

    async def _attempt(self, live: Execution) -> None:
        assert self.number
        context.enter(live, self, self._feedback)
        classes, result = live.replay.classes, None
        try:
            arguments = rebuild(self.arguments.tree, classes, self, "arguments")
            function = self._step.bind(arguments)
            is_direct = self._step.is_async and self._step.timeout_seconds is None
            returned = await (function() if is_direct else self._call(live, function))
            result = capture(returned, classes, f"Step {self.name}")
            self.value = rebuild(result.tree, classes, self)
            if self._step.check:
                await self._check(live, self._step.check, returned)
        except asyncio.CancelledError as error:
            if not (self.withdrawn or live.over):
                failure = StepError("the step was cancelled from inside")
                self._failed(live, failure.with_traceback(error.__traceback__), None)
        except Exception as error:
            # Ctrl-C also reaches a step's subprocesses, and that is no failure to remember.
            if not (self.withdrawn or live.over):
                self._failed(live, error, result)
        else:
            if not self.withdrawn:
                live.wary = False
                live.tally.activity.done += 1
                live.ledger.answer(self, ev.CallSucceeded(call=self.number), result)

    async def _call(self, live: Execution, function: Callable[[], Any]) -> Any:
        seconds = self._step.timeout_seconds
        if seconds is None:
            return await self._invoke(live, function, self._step.is_async)
        try:
            async with asyncio.timeout(seconds) as timeout:
                return await self._invoke(live, function, self._step.is_async)
        except TimeoutError:
            if timeout.expired():
                raise StepTimeout(f"{self.name} took longer than {seconds:g} s") from None
            raise

    async def _invoke(self, live: Execution, function: Callable[[], Any], is_async: bool) -> Any:
        if is_async:
            return await function()
        self._thread = threads.start(live.host, function)
        may_time_out = self._step.timeout_seconds is not None
        result = threads.unwrap(
            await (asyncio.shield(self._thread) if may_time_out else self._thread)
        )
        # A plain wrapper around an async function returns its coroutine.
        return await result if inspect.iscoroutine(result) else result

    async def _check(self, live: Execution, check: Callable[[Any], Any], result: Any) -> None:
        is_async = inspect.iscoroutinefunction(check)
        if await self._invoke(live, partial(check, result), is_async) is False:
            raise Refusal("the check returned False")

    def _failed(self, live: Execution, error: Exception, result: Captured | None) -> None:
        assert self.number
        self._failures += 1
        live.wary = False
        event = ev.AttemptFailed(
            call=self.number,
            attempt=self.attempt,
            how=_how(error),
            error=ev.clipped(summarize(error)),
            then=self._next_after(error),
        )
        classes = live.replay.classes
        if isinstance(error, Refusal):
            self._feedback = str(error)
        elif event.then == "retry":
            event.retry_at = clock.now() + timedelta(seconds=self._backoff_seconds())
        refused = {"result": self.value} if result and isinstance(error, Refusal) else {}
        payload = capture_failure(error, classes, **refused)
        if event.then == "fail":
            # The workflow gets what a replay would get, with the real traceback to read.
            copy = rebuild(payload.tree["error"], classes, self)
            self.error = copy.with_traceback(error.__traceback__)
            live.ledger.answer(self, event, payload)
        else:
            live.ledger.add(event, payload, then=lambda: self._after_unless_gone(event, live))

    def _after_unless_gone(self, failure: ev.AttemptFailed, live: Execution) -> None:
        if not self.withdrawn:
            self._after(failure, live)

    def _next_after(self, error: Exception) -> Literal["retry", "fail", "block"]:
        may_retry = self._failures <= self._step.retries
        if isinstance(error, Blocked):
            return "block"
        if isinstance(error, Refusal):
            return "retry" if may_retry else "block"
        if isinstance(error, UnstorableValue | UnreadableValue):
            return "fail"  # another attempt would be paid for and lost in the same way
        return "retry" if may_retry and self._step.retries_on(error) else "fail"

    def _backoff_seconds(self) -> float:
        first = self._step.backoff_seconds
        doubled = first * 2.0 ** min(self._failures - 1, 32) * random.uniform(1, 1.25)
        return min(doubled, max(first, _MAX_BACKOFF_SECONDS))


def _how(error: Exception) -> Literal["error", "timeout", "refused", "blocked"]:
    match error:
        case StepTimeout():
            return "timeout"
        case Refusal():
            return "refused"
        case Blocked():
            return "blocked"
    return "error"
