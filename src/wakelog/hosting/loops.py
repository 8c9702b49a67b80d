"""Running event loops for blocking callers and in threads, and awaiting work on another loop."""

import asyncio
import contextlib
import contextvars
import os
import signal
import threading
import traceback
import weakref
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar

from wakelog.hosting import threads

T = TypeVar("T")

_MAX_IDLE = 16
_CLOSED_CHECK_SECONDS = 0.5


class Loops:
    """A pool of event loops for blocking callers. Making a loop takes as long as a short run."""

    def __init__(self) -> None:
        self._idle: list[asyncio.AbstractEventLoop] = []
        self._process = os.getpid()
        self.close = weakref.finalize(self, _close_all, self._idle, self._process)

    def run(self, make: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Run a coroutine to its end. If this thread already has a loop, another thread runs it."""
        if asyncio._get_running_loop() is None:
            return self._run(make)
        tasks: Future[asyncio.Task[Any]] = Future()
        outcome: Future[T] = Future()

        async def interruptible() -> T:
            tasks.set_result(asyncio.current_task())  # type: ignore[arg-type]
            return await make()

        def work() -> None:
            try:
                outcome.set_result(self._run(interruptible))
            except BaseException as error:
                outcome.set_exception(error)

        threading.Thread(target=contextvars.copy_context().run, args=[work], daemon=True).start()
        try:
            return outcome.result()
        except KeyboardInterrupt:  # a notebook's stop button
            threads.call_from_thread(tasks.result().get_loop(), tasks.result().cancel)
            outcome.exception()
            raise

    def _run(self, make: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Work like `asyncio.run`: the first Ctrl-C cancels the task, and no other task is left."""
        work = make()
        is_kept = self._process == os.getpid()  # a forked process shares its parent's selectors
        try:
            loop = self._idle.pop() if is_kept else asyncio.new_event_loop()
        except IndexError:
            loop = asyncio.new_event_loop()
        task = loop.create_task(work)
        try:
            return _until_done(loop, task)
        finally:
            # If a signal's handler has raised, this task hears first and stops its own. A step that
            # was cancelled before it knew would count as failed.
            if task.cancel():
                loop.run_until_complete(asyncio.gather(task, return_exceptions=True))
            _end_tasks(loop)
            if is_kept and self.close.alive and len(self._idle) < _MAX_IDLE:
                self._idle.append(loop)
            else:
                _close(loop)


class QuietLoop(asyncio.BaseEventLoop):
    """An event loop with timers and threads but no I/O, which needs no file descriptor."""

    def __init__(self) -> None:
        super().__init__()
        self._selector, self._is_asleep = self, threading.Lock()  # far cheaper than an Event
        self._is_asleep.acquire()
        self._tasks = weakref.WeakValueDictionary[int, asyncio.Task[Any]]()

    def create_task(self, coro: Any, **options: Any) -> asyncio.Task[Any]:
        task = super().create_task(coro, **options)
        self._tasks[id(task)] = task
        return task

    def unfinished_tasks(self) -> set[asyncio.Task[Any]]:
        """Do as `asyncio.all_tasks`, which would look through those of every run in the process."""
        tasks = (reference() for reference in self._tasks.valuerefs())
        return {task for task in tasks if task and not task.done()}

    def select(self, timeout: float | None) -> list[Any]:
        if timeout != 0:  # Whoever releases the lock has added its callback first.
            self._is_asleep.acquire(timeout=-1 if timeout is None else timeout)
        return []

    def _process_events(self, events: list[Any]) -> None: ...

    def _write_to_self(self) -> None:
        with contextlib.suppress(RuntimeError):  # It has been woken already.
            self._is_asleep.release()


def run_to_end(loop: asyncio.AbstractEventLoop, make: Callable[[], Coroutine[Any, Any, T]]) -> T:
    try:
        return loop.run_until_complete(make())
    finally:
        _end_tasks(loop)


def _end_tasks(loop: asyncio.AbstractEventLoop) -> None:
    if left := loop.unfinished_tasks() if isinstance(loop, QuietLoop) else asyncio.all_tasks(loop):
        for task in left:
            task.cancel()
        loop.run_until_complete(asyncio.gather(*left, return_exceptions=True))


class CallerStopped(BaseException):
    """The caller's loop, in another thread, was closed or was stopped by a signal's handler."""


def is_from_signal(error: BaseException) -> bool:
    """Tell whether an exception came with Ctrl-C or SIGTERM, and not from the code it passed."""
    if isinstance(error, CallerStopped):
        return True
    if threading.current_thread() is not threading.main_thread():
        return False
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    codes = {getattr(handler, "__code__", None) for handler in handlers}
    return isinstance(error, KeyboardInterrupt) or any(
        frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__)
    )


def check_open(loop: asyncio.AbstractEventLoop) -> None:
    if loop.is_closed():
        raise CallerStopped("the event loop of its caller was closed")


async def run_on(loop: asyncio.AbstractEventLoop, function: Callable[[], Awaitable[T]]) -> T:
    """Await `function` on another thread's loop. A first cancellation waits for it to unwind."""
    here, tasks, cancellations = asyncio.get_running_loop(), list[asyncio.Task[None]](), 0
    done: asyncio.Future[threads.Ended] = here.create_future()

    async def call() -> None:
        try:
            if cancellations:
                raise asyncio.CancelledError
            ended: threads.Ended = await function(), None
        except BaseException as error:
            if is_from_signal(error):
                threads.call_from_thread(here, done.set_result, (None, CallerStopped(repr(error))))
                raise
            ended = None, error
        # A shutdown cancels all tasks at once. Its news must arrive first, or this is a failure.
        if isinstance(ended[1], asyncio.CancelledError):
            for _ in range(2):
                with contextlib.suppress(asyncio.CancelledError):
                    await asyncio.sleep(0)
        threads.call_from_thread(here, done.set_result, ended)

    threads.call_from_thread(loop, lambda: tasks.append(loop.create_task(call())))
    while not done.done():
        check_open(loop)
        try:
            await asyncio.wait([done], timeout=_CLOSED_CHECK_SECONDS)
        except asyncio.CancelledError:
            cancellations += 1
            # Two hops, so that the task has begun and will report.
            threads.call_from_thread(loop, loop.call_soon, lambda: tasks[0].cancel())
            if cancellations > 1:
                raise
    result: T = threads.unwrap(done.result())
    return result


@contextlib.contextmanager
def in_thread(patience_seconds: float) -> Iterator[asyncio.AbstractEventLoop]:
    """Run a loop in a thread of its own, which is left behind if something blocks it for good."""
    loop, is_up = asyncio.new_event_loop(), threading.Event()

    def serve() -> None:
        loop.call_soon(is_up.set)
        while not is_over:
            with contextlib.suppress(SystemExit, KeyboardInterrupt):  # of a step's stray task
                loop.run_forever()
        _end_tasks(loop)
        _close(loop)

    is_over, thread = False, threading.Thread(target=serve, name="wakelog-steps", daemon=True)
    thread.start()
    try:
        is_up.wait()
        yield loop
    finally:
        is_over = True
        threads.call_from_thread(loop, loop.stop)
        thread.join(patience_seconds)


def _until_done(loop: asyncio.AbstractEventLoop, task: asyncio.Task[T]) -> T:
    if threading.current_thread() is not threading.main_thread():
        return loop.run_until_complete(task)
    is_interrupted = False

    def interrupt(*_: object) -> None:
        nonlocal is_interrupted
        if is_interrupted or task.done():
            raise KeyboardInterrupt
        is_interrupted = task.cancel()
        loop.call_soon_threadsafe(lambda: None)

    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, interrupt)
    try:
        return loop.run_until_complete(task)
    except asyncio.CancelledError:
        if is_interrupted:
            raise KeyboardInterrupt from None
        raise
    finally:
        if signal.getsignal(signal.SIGINT) is interrupt:
            signal.signal(signal.SIGINT, signal.default_int_handler)


def _close(loop: asyncio.AbstractEventLoop) -> None:
    with contextlib.closing(loop):
        if asyncio._get_running_loop() is None:
            loop.run_until_complete(loop.shutdown_asyncgens())


def _close_all(idle: list[asyncio.AbstractEventLoop], process: int) -> None:
    while idle and process == os.getpid():
        _close(idle.pop())
