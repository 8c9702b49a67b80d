"""Event loops for blocking callers. Making one takes as long as a short run, so they are reused."""

import asyncio
import contextlib
import os
import signal
import threading
import weakref
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

T = TypeVar("T")

_MAX_IDLE = 16


class Loops:
    def __init__(self) -> None:
        self._idle: list[asyncio.AbstractEventLoop] = []
        self._process = os.getpid()
        self.close = weakref.finalize(self, _close_all, self._idle, self._process)

    def run(self, make: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Like `asyncio.run`: the first Ctrl-C cancels the task, and no other task is left."""
        is_kept = self._process == os.getpid()  # a forked process shares its parent's selectors
        try:
            loop = self._idle.pop() if is_kept else asyncio.new_event_loop()
        except IndexError:
            loop = asyncio.new_event_loop()
        try:
            return _until_done(loop, loop.create_task(make()))
        finally:
            if left := asyncio.all_tasks(loop):
                for task in left:
                    task.cancel()
                loop.run_until_complete(asyncio.gather(*left, return_exceptions=True))
            if is_kept and self.close.alive and len(self._idle) < _MAX_IDLE:
                self._idle.append(loop)
            else:
                _close(loop)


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
