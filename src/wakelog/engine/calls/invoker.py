"""Calling the user's functions for one call: on the host loop or in a thread, under a timeout."""

import asyncio
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from wakelog.engine import threads
from wakelog.model.errors import Refusal, StepTimeout

_POLL_SECONDS = 0.01
_QUICK_SECONDS = 0.0005  # a tenth of how long any thread may hold up the loop through the GIL

_in_a_thread: set[object] = set()  # the keys of the calls whose threads are still running


class Invoker:
    def __init__(self, name: str, timeout_seconds: float | None, key: object = None) -> None:
        """With a `key`, it also waits for threads that an earlier execution left running."""
        self._name, self._seconds, self._key = name, timeout_seconds, key or object()

    async def wait_for_thread(self) -> None:
        """A thread outlives an attempt that timed out, was cancelled or was interrupted."""
        while self._key in _in_a_thread:
            await asyncio.sleep(_POLL_SECONDS)

    async def call(self, function: partial[Any]) -> Any:
        if self._seconds is None:
            return await self._invoke(function)
        try:
            async with asyncio.timeout(self._seconds) as timeout:
                return await self._invoke(function)
        except TimeoutError:
            if timeout.expired():
                raise StepTimeout(f"{self._name} took longer than {self._seconds:g} s") from None
            raise

    async def check(self, check: Callable[[Any], Any], result: Any) -> None:
        if await self._invoke(partial(check, result)) is False:
            raise Refusal("the check returned False")

    async def _invoke(self, function: partial[Any]) -> Any:
        if inspect.iscoroutinefunction(function.func):
            return await function()

        def tracked() -> Any:
            try:
                return function()
            finally:
                _in_a_thread.discard(self._key)

        # Only when no other is running, so that slow steps side by side do not each wait in vain.
        seconds = 0 if _in_a_thread else _QUICK_SECONDS
        _in_a_thread.add(self._key)
        result = await threads.run(tracked, block_seconds=seconds)
        # A plain wrapper around an async function returns its coroutine.
        return await result if inspect.iscoroutine(result) else result
