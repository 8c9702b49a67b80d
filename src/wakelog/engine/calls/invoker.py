"""Calling the user's functions for one call: on the host loop or in a thread, under a timeout."""

import asyncio
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from wakelog.engine import threads
from wakelog.model.errors import Refusal, StepTimeout


class Invoker:
    def __init__(self, name: str, timeout_seconds: float | None) -> None:
        self._name, self._seconds = name, timeout_seconds
        self._thread: asyncio.Future[threads.Ended] | None = None

    async def wait_for_thread(self) -> None:
        """A thread outlives an attempt that timed out or was cancelled."""
        if self._thread and not self._thread.done():
            await asyncio.shield(self._thread)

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
        self._thread = threads.start(asyncio.get_running_loop(), function)
        result = threads.unwrap(await asyncio.shield(self._thread))
        # A plain wrapper around an async function returns its coroutine.
        return await result if inspect.iscoroutine(result) else result
