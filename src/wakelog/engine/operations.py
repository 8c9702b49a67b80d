"""What people do to a run from outside: signal it or cancel it, and tell its family."""

import itertools
from collections.abc import Container
from functools import partial
from typing import Any

from wakelog.engine.record import ownership
from wakelog.engine.record.log import RunLog
from wakelog.engine.record.recorder import Recorder
from wakelog.model import events as ev
from wakelog.model.authority import signed_in
from wakelog.model.errors import Conflict, LeaseLost, UsageError
from wakelog.model.names import check_name
from wakelog.model.rows import RunRow
from wakelog.model.values import Classes, capture
from wakelog.storage.appender import Appender, Draft
from wakelog.storage.interfaces import Storage


def operator() -> str:
    """Whoever is signed in, else the process's user: by its id, not by variables anyone can set."""
    if person := signed_in.get():
        return person
    import psutil

    return psutil.Process().username()


def checked_note(note: object) -> str | None:
    """A note as an event may hold it."""
    if note is not None and (not isinstance(note, str) or len(note) > ev.MAX_TEXT_LENGTH):
        raise UsageError(f"A note is text of at most {ev.MAX_TEXT_LENGTH} characters.")
    return ev.clipped(note) if isinstance(note, str) else None


def signal(storage: Storage, run_id: str, name: str, value: Any) -> None:
    event = ev.SignalSent(name=check_name(name, "A signal's name"), by=operator())
    log = Appender.at_end(storage, run_id)
    draft = log.draft(event, capture(value, Classes(), f'Signal "{name}"', "value"))

    def decide(row: RunRow | None) -> list[Draft]:
        if row and row.status in ("succeeded", "cancelled"):
            raise Conflict(f"Run {run_id} has ended ({row.status}), so it takes no signals.")
        event.wakes = not (row and "failed" in (row.status, storage.root_of(row).status))
        return [draft]

    log.amend(decide)


def cancel_tree(
    storage: Storage,
    run_id: str,
    by: str,
    *,
    through_parent: bool = False,
    canceller: Recorder | None = None,
) -> None:
    """Cancel a run and its unfinished children. A live owner is asked, and stops by itself.

    A `canceller` that has lost its own run cancels nothing, and hears of it at its next commit.
    """
    found = storage.journal.row(run_id)
    if through_parent and found is None:
        return
    if found and found.status == "failed" and _cancel_queued(storage, run_id, by, canceller):
        return  # they are all that is left of it to stop

    def decide(log: RunLog, row: RunRow | None) -> list[Draft]:
        assert row
        if log.history.is_thread:
            raise Conflict(
                f"{run_id} is a LangGraph thread. Only the saver's delete_thread ends it."
            )
        if row.status in ("succeeded", "failed") and not through_parent:
            raise Conflict(f"Run {run_id} has already {row.status}; there is nothing to cancel.")
        if row.status in ev.FINISHED:
            return []
        events: list[ev.Event] = [ev.CancelRequested(by=by, through_parent=through_parent)]
        if ownership.has_live_owner(row):
            return [] if log.history.cancel else [Draft(events[0])]
        pending = (r for r in log.history.current() if r.state == "open")
        events += [ev.CallCancelled(call=record.start.call, with_run=True) for record in pending]
        totals = log.history.spent._asdict()
        stop = ev.RunStopped(status="cancelled", reason=f"cancelled by {by}", **totals)
        return [*ownership.death_of_owner(row), *map(Draft, [*events, log.completed(stop)])]

    def cancel() -> None:
        if canceller:
            canceller.fence()
        log = next(logs)
        log.amend(partial(decide, log))
        if not through_parent:
            wake_parent(storage, run_id)

    # Read before the store is locked, and afresh if an outage undoes the transaction.
    load = partial(RunLog.load, storage, run_id)
    logs = itertools.chain([load()], iter(load, None))
    try:
        storage.journal.atomically(cancel)
    except LeaseLost:
        return
    for child in storage.journal.rows(parent=run_id):
        if child.status not in ("succeeded", "cancelled"):
            its_parent = f"its parent, run {run_id}"
            cancel_tree(storage, child.id, its_parent, through_parent=True, canceller=canceller)


def recall_children(parent: Recorder, unused: Container[int] = ()) -> None:
    """Cancel what is queued under calls that an edit has dropped, before workers go on with it."""
    log = parent.log
    for child, record in log.history.child_calls.items():
        if (record.superseded or record.start.call in unused) and child not in log.recalled:
            log.recalled.add(child)
            _cancel_queued(log.storage, child, f"an edit of run {log.run_id}", parent)


def with_workers(storage: Storage, run_id: str) -> list[RunRow]:
    """The unfinished runs, of this one and all under it, that have a queue."""
    return [it for it in storage.family(run_id) if it.queue and it.status in ev.UNFINISHED]


def _cancel_queued(storage: Storage, run_id: str, by: str, canceller: Recorder | None) -> bool:
    """In its whole family. False if there was none."""
    found = with_workers(storage, run_id)
    for row in found:
        cancel_tree(storage, row.id, by, through_parent=True, canceller=canceller)
    return bool(found)


def wake_parent(storage: Storage, run_id: str, *, known_to: str | None = None) -> None:
    """Unless the parent still has the owner that the news is `known_to`."""

    def wake() -> None:
        if not ((row := storage.journal.row(run_id)) and row.parent):
            return
        parent = storage.journal.row(row.parent)
        if parent and not (known_to and parent.owner == known_to) and _cares(storage, parent, row):
            Appender.at_end(storage, parent.id).append(ev.RunWoken(child=run_id))
        elif parent:
            wake_above_cancelled(storage, parent)
        if row.owes_parent:
            Appender.at_end(storage, run_id).append(ev.ParentWoken())

    storage.journal.atomically(wake)


def wake_above_cancelled(storage: Storage, row: RunRow) -> None:
    """No worker takes a cancelled child, yet its parent may be held by a doubt in or under it."""
    taken = storage.taken_with(row)
    if taken.parent and taken.status == "cancelled":
        wake_parent(storage, taken.id)


def _cares(storage: Storage, parent: RunRow, child: RunRow) -> bool:
    status = storage.taken_with(parent).status
    if status == "failed" and child.status == "succeeded":  # only if it failed with this child
        call = RunLog.load(storage, parent.id).history.child_calls.get(child.id)
        return call is not None and call.state == "failed"
    return status not in ev.FINISHED
