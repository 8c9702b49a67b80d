"""`publish` and `latest`: versioned values that pass from one run to the next.

A version is an event in the journal of the run that wrote it, found through an index.
"""

import asyncio
import contextvars
from collections.abc import Callable, Coroutine
from datetime import datetime
from typing import Any, TypeVar

from wakelog.engine import threads
from wakelog.engine.ending import capture_failure
from wakelog.engine.execution import Execution
from wakelog.engine.waits import Wait
from wakelog.engine.workflow.guard import unguarded
from wakelog.engine.workflow.replay import ask, current_replay
from wakelog.engine.workflow.request import Request
from wakelog.model import events as ev
from wakelog.model.errors import (
    Conflict,
    LeaseLost,
    NotFound,
    Pruned,
    UnreadableValue,
    did_you_mean,
    summarize,
)
from wakelog.model.names import check_name
from wakelog.model.rows import Mention, RunRow
from wakelog.model.values import Captured, Classes, capture_fields, plain, rebuild
from wakelog.storage.appender import Appender, Draft
from wakelog.storage.interfaces import Storage

T = TypeVar("T")


class Published:
    """One version of a key."""

    def __init__(self, storage: Storage, mention: Mention) -> None:
        self.key, self.version, self.run_id = mention.name, mention.number, mention.run_id
        self._reader = Appender(storage, mention.run_id)
        self._event = self._reader.event_at(mention.seq)
        self.published_at: datetime = self._event.time

    def _tree(self) -> Any:
        return self._reader.payloads.read(self._event.payload)

    @property
    def value(self) -> Any:
        """Raises `Pruned` if it has expired."""
        return rebuild(self._tree(), Classes(), f'Version {self.version} of "{self.key}"', "value")

    @property
    def shown(self) -> Any:
        """The value as plain JSON with secrets masked, which needs none of its classes."""
        return plain(self._tree())

    def __repr__(self) -> str:
        return f"<Published {self.key!r} version {self.version} by run {self.run_id}>"


def versions(storage: Storage, key: str | None, limit: int | None) -> list[Published]:
    journal = storage.journal
    if key is None:
        return [Published(storage, mention) for mention in journal.latest_values()[:limit]]
    if not journal.mentions_of("value", check_name(key, "A key"), limit=1):
        hint = did_you_mean(key, (mention.name for mention in journal.latest_values()))
        raise NotFound(f'Nothing has been published under "{key}".{hint}')
    return [Published(storage, it) for it in journal.mentions_of("value", key, limit=limit)]


class _KeyRequest(Request):
    """Named by its key. The store is reached in a thread, since a value may be large."""

    def launch(self, live: Execution) -> None:
        live.spawn(self, (), self._run, contextvars.Context())

    async def _run(self, live: Execution) -> None:
        if not (self.withdrawn or live.winding_down):
            await self._work(live)

    async def _work(self, live: Execution) -> None:
        raise NotImplementedError

    async def _in_thread(self, work: Callable[[], T]) -> T:
        result = await threads.run(work)
        if self.withdrawn:
            raise asyncio.CancelledError
        return result


class _Latest(_KeyRequest):
    kind = "latest"

    async def _work(self, live: Execution) -> None:
        version, tree = await self._in_thread(lambda: self._read(live.runtime.storage))
        try:
            self.value = rebuild(tree, live.replay.classes, f'The value of "{self.name}"', "value")
        except UnreadableValue as error:
            return live.wait(self, Wait(str(error), blocked=True, needs_resume=True))
        live.ledger.begin(self)
        event = ev.CallSucceeded(call=self.number or 0, version=version)
        return live.ledger.answer(self, event, Captured(tree))

    def _read(self, storage: Storage) -> tuple[int, Any]:
        while newest := storage.journal.mentions_of("value", self.name, limit=1):
            try:
                return newest[0].number, Published(storage, newest[0])._tree()
            except Pruned:  # replaced and pruned in the same moment
                if storage.journal.mentions_of("value", self.name, limit=1) == newest:
                    raise
        return 0, self.arguments.tree["default"]


class _Publish(_KeyRequest):
    kind = "publish"

    records_inputs = False  # the `value.published` event holds them

    async def _work(self, live: Execution) -> None:
        if self.number is None:
            live.ledger.begin(self)
        assert self.number
        await live.committed()
        try:
            # It is there already if the process died just after writing it.
            event = live.history.published.get(self.number) or await self._publish(live)
        except Conflict as error:
            failed = ev.AttemptFailed(
                call=self.number, attempt=1, how="error", error=summarize(error), then="fail"
            )
            return live.ledger.fail(self, failed, capture_failure(error, Classes()), error)
        self.value = event.version
        return live.ledger.answer(self, ev.CallSucceeded(call=self.number), Captured(self.value))

    async def _publish(self, live: Execution) -> ev.ValuePublished:
        storage, run_id = live.runtime.storage, live.log.run_id
        reads = (read.outcome for read in reversed(live.history.current_reads(self.name)))
        seen = next((it.version for it in reads if isinstance(it, ev.CallSucceeded)), None)
        event = ev.ValuePublished(call=self.number or 0, key=self.name, version=0)

        def write() -> None:
            # Under the lock and not through the recorder, because other runs have a say in it.
            appender = Appender.at_end(storage, run_id)
            draft = appender.draft(event, Captured(self.arguments.tree["value"]))
            appender.amend(lambda row: decide(row, draft), whole_store=True)

        def decide(row: RunRow | None, draft: Draft) -> list[Draft]:
            if row is None or row.owner != live.recorder.owner:
                raise LeaseLost(f"Another process has taken over run {run_id}.")
            newest = storage.journal.mentions_of("value", self.name, limit=1)
            event.version = newest[0].number + 1 if newest else 1
            if seen is not None:
                self._check_unmoved(storage, run_id, seen, event.version - 1)
            return [draft]

        await self._in_thread(write)
        return event

    def _check_unmoved(self, storage: Storage, run_id: str, seen: int, newest: int) -> None:
        later = storage.journal.mentions_of("value", self.name, limit=max(0, newest - seen))
        other = next((it for it in later if it.run_id != run_id or it.number <= seen), None)
        if other or len(later) != newest - seen:
            who = f"Run {other.run_id}" if other and other.number > seen else "Another run"
            read = f"read version {seen} of it" if seen else "found nothing there"
            raise Conflict(
                f'{who} has published "{self.name}" since this run '
                f"{read}. A resume reads it afresh."
            )


@unguarded
def latest(key: str, default: Any = None) -> Coroutine[Any, Any, Any]:
    """The newest value published under `key` by any run. A replay gets the same one again."""
    replay, key = current_replay("wakelog.latest()"), check_name(key, "A key")
    return ask(_Latest(key, capture_fields({"default": default}, replay.classes, "latest()")))


@unguarded
def publish(key: str, value: Any) -> Coroutine[Any, Any, int]:
    """Add a version of `key`, and give its number.

    Raises `Conflict` if another run has published one since this run last read the key.
    """
    replay, key = current_replay("wakelog.publish()"), check_name(key, "A key")
    return ask(_Publish(key, capture_fields({"value": value}, replay.classes, "publish()")))
