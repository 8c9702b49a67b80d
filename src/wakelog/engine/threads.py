"""Threads for `def` steps.

ThreadPoolExecutor joins its threads when the interpreter exits, so Ctrl-C would wait for the
slowest step. These are daemons: what they were doing is an interrupted attempt, as after a crash.
"""

import asyncio
import contextlib
import contextvars
import os
import queue
import threading
from collections.abc import Callable
from typing import Any, TypeAlias

Ended: TypeAlias = tuple[Any, BaseException | None]
_Job: TypeAlias = Callable[[], Callable[[], None]]

_IDLE_SECONDS = 30

_idle: dict[queue.SimpleQueue[_Job], None] = {}
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)


def start(loop: asyncio.AbstractEventLoop, function: Callable[[], Any]) -> asyncio.Future[Ended]:
    """Run `function` in a thread. The future gives its result and its exception as a pair."""
    future: asyncio.Future[Ended] = loop.create_future()
    context = contextvars.copy_context()

    def settle(ended: Ended) -> None:
        if not future.done():
            future.set_result(ended)

    def job() -> Callable[[], None]:
        try:
            ended: Ended = context.run(function), None
        except BaseException as error:
            ended = None, error
        return lambda: call_from_thread(loop, settle, ended)

    try:
        inbox, _ = _idle.popitem()
    except KeyError:
        inbox = queue.SimpleQueue()
        threading.Thread(target=_work, args=(inbox,), name="wakelog-step", daemon=True).start()
    inbox.put(job)
    return future


def unwrap(ended: Ended) -> Any:
    if ended[1] is not None:
        raise ended[1]
    return ended[0]


def call_from_thread(loop: asyncio.AbstractEventLoop, *call: Any) -> None:
    with contextlib.suppress(RuntimeError):  # the run is over and its loop is closed
        loop.call_soon_threadsafe(*call)


def _work(inbox: queue.SimpleQueue[_Job]) -> None:
    while True:
        try:
            report = inbox.get(timeout=_IDLE_SECONDS)()
        except queue.Empty:
            if _idle.pop(inbox, True) is None:
                return
            continue  # a job is on its way
        _idle[inbox] = None  # before reporting, so that the next step finds this thread free
        report()
        del report
