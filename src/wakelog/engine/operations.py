"""What people do to a run from outside: signal it, cancel it, or settle one of its calls."""

import itertools
from collections.abc import Container
from functools import partial
from typing import Any, get_args

from wakelog.engine.ending import capture_failure
from wakelog.engine.record import ownership
from wakelog.engine.record.log import RunLog
from wakelog.model import events as ev
from wakelog.model.authority import signed_in
from wakelog.model.errors import Busy, Conflict, StepError, UsageError
from wakelog.model.history import CallRecord
from wakelog.model.names import check_name
from wakelog.model.rows import RunRow
from wakelog.model.values import Captured, Classes, capture
from wakelog.storage.appender import Appender, Draft
from wakelog.storage.interfaces import Storage

NO_RESULT: Any = object()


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


def cancel_tree(storage: Storage, run_id: str, by: str, *, through_parent: bool = False) -> None:
    """Cancel a run and its unfinished children. A live owner is asked, and stops by itself."""
    found = storage.journal.row(run_id)
    if through_parent and found is None:
        return
    if found and found.status == "failed" and _cancel_queued(storage, run_id, by):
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
        if row.status == "running":
            events.insert(0, ev.RunInterrupted(owner=row.owner or ""))
        pending = (r for r in log.history.current() if r.state == "open")
        events += [ev.CallCancelled(call=record.start.call) for record in pending]
        totals = log.history.spent._asdict()
        stop = ev.RunStopped(status="cancelled", reason=f"cancelled by {by}", **totals)
        return list(map(Draft, [*events, log.completed(stop)]))

    def cancel() -> None:
        log = next(logs)
        log.amend(partial(decide, log))
        if not through_parent:
            wake_parent(storage, run_id)

    # Read before the store is locked, and afresh if an outage undoes the transaction.
    load = partial(RunLog.load, storage, run_id)
    logs = itertools.chain([load()], iter(load, None))
    storage.journal.atomically(cancel)
    for child in storage.journal.rows(parent=run_id):
        if child.status not in ("succeeded", "cancelled"):
            cancel_tree(storage, child.id, f"its parent, run {run_id}", through_parent=True)


def recall_children(log: RunLog, unused: Container[int] = ()) -> None:
    """Cancel what is queued under calls that an edit has dropped, before workers go on with it."""
    for child, record in log.history.child_calls.items():
        if (record.superseded or record.start.call in unused) and child not in log.recalled:
            log.recalled.add(child)
            _cancel_queued(log.storage, child, f"an edit of run {log.run_id}")


def _cancel_queued(storage: Storage, run_id: str, by: str) -> bool:
    """In its whole family. False if there was none."""
    found = [it for it in storage.family(run_id) if it.queue and it.status in ev.UNFINISHED]
    for row in found:
        cancel_tree(storage, row.id, by, through_parent=True)
    return bool(found)


def wake_parent(storage: Storage, run_id: str) -> None:
    def wake() -> None:
        if not ((row := storage.journal.row(run_id)) and row.parent):
            return
        parent = storage.journal.row(row.parent)
        if parent and _cares(storage, parent, row):
            Appender.at_end(storage, parent.id).append(ev.RunWoken(child=run_id))
        if row.owes_parent:
            Appender.at_end(storage, run_id).append(ev.ParentWoken())

    storage.journal.atomically(wake)


def _cares(storage: Storage, parent: RunRow, child: RunRow) -> bool:
    status = storage.taken_with(parent).status
    if status == "failed" and child.status == "succeeded":  # only if it failed with this child
        call = RunLog.load(storage, parent.id).history.child_calls.get(child.id)
        return call is not None and call.state == "failed"
    return status not in ev.FINISHED


def resolve(
    storage: Storage,
    run_id: str,
    call: int | None,
    action: ev.Action,
    result: Any,
    note: str | None,
) -> None:
    if action not in get_args(ev.Action):
        raise UsageError(f"action must be one of {', '.join(get_args(ev.Action))}, not {action!r}.")
    if (action == "result") != (result is not NO_RESULT):
        raise UsageError('result= goes with action="result", and only with that.')
    log = RunLog.load(storage, run_id)
    log.check_unpruned()
    log.payloads.learn_secrets()
    note = checked_note(note)
    if call is None and not unsettled(log):
        blocked = storage.journal.rows(parent=run_id, statuses=["blocked"])
        if len(blocked) == 1:
            return resolve(storage, blocked[0].id, None, action, result, note)
        if found := in_doubt(storage, run_id):
            return resolve(storage, found[0], found[1].start.call, action, result, note)
    value = capture(result, Classes(), "The decision") if action == "result" else None

    def decide(row: RunRow | None) -> list[Draft]:
        assert row
        record = _only_unsettled(log) if call is None else log.call(call)
        if record.state != "blocked" and not record.drift and ownership.has_live_owner(row):
            raise Busy(f"Run {run_id} is live, and {record} is not blocked.")
        event = ev.CallResolved(call=record.start.call, action=action, by=operator(), note=note)
        return [log.draft(event, _outcome(log, record, event) or value)]

    return log.amend(decide)


def _difference(log: RunLog) -> ev.Difference | None:
    """The edit that blocks the run, if a decision on its call could settle it."""
    stop = log.history.last_stop
    difference = stop.difference if stop and stop.status == "blocked" else None
    if not (difference and difference.call and difference.arguments):
        return None
    record = log.history.calls[difference.call]
    settled = (record.arguments, record.code) == (difference.arguments, difference.code)
    return None if settled or record.superseded else difference


def unsettled(log: RunLog) -> list[CallRecord]:
    """The calls that hold the run up until someone decides."""
    history = log.history
    if (difference := _difference(log)) and difference.call:
        return [history.calls[difference.call]]
    blocked = [record for record in history.current() if record.state == "blocked" or record.drift]
    doubted = list(filter(_is_in_doubt, history.current()))
    return blocked or doubted or [history.calls[call] for call in history.fatal]


def _is_in_doubt(record: CallRecord) -> bool:
    return record.once and record.doubt and record.state != "failed"


def in_doubt(storage: Storage, run_id: str) -> tuple[str, CallRecord] | None:
    """The first `once` call of a run or its children whose outcome nobody knows."""
    for record in RunLog.load(storage, run_id, missing_ok=True).history.current():
        if _is_in_doubt(record):
            return run_id, record
        if record.start.child and (found := in_doubt(storage, record.start.child)):
            return found
    return None


def _only_unsettled(log: RunLog) -> CallRecord:
    records = unsettled(log)
    if not records:
        raise Conflict(f"Run {log.run_id} has no blocked or failed call to resolve.")
    if len(records) > 1:
        named = ", ".join(map(str, records[:10]))
        raise UsageError(
            f"Run {log.run_id} has {len(records)} calls to resolve; name one: {named}."
        )
    return records[0]


def _outcome(log: RunLog, record: CallRecord, event: ev.CallResolved) -> Captured | None:
    """Check that the action fits the call, and give the recorded payload that it adopts, if any."""
    difference, failure = _difference(log), record.last_failure
    if record.start.kind == "approval":
        raise Conflict(f"In run {log.run_id}, {record} is an approval: only an answer settles it.")
    if record.drift:
        if event.action != "keep":
            raise Conflict(
                f"In run {log.run_id}, {record} found a change. Keep accepts it; to redo the work, "
                f"resume with --at {record.start.call}."
            )
        return Captured(log.payloads.read(record.drift.payload)["new"])
    if difference and difference.call == record.start.call and event.action != "fail":
        event.arguments, event.code = difference.arguments, difference.code
        return None
    if record.may_have_acted and record.state in ("open", "cancelled") and event.action != "keep":
        unknown = StepError("its outcome was never recorded")
        return capture_failure(unknown, Classes()) if event.action == "fail" else None
    if record.state not in ("blocked", "failed") or failure is None:
        raise Conflict(f"In run {log.run_id}, {record} is {record.state}: nothing to resolve.")
    recorded = log.payloads.read(failure.payload)
    if event.action == "keep" and "result" not in recorded:
        raise Conflict(f"In run {log.run_id}, {record} has no refused or earlier result to keep.")
    if event.action == "keep":
        return Captured(recorded["result"])
    return Captured(recorded) if event.action == "fail" else None
