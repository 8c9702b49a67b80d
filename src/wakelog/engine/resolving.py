"""The calls that hold a run up, and a person's decision on one."""

from typing import Any, get_args

from wakelog.engine.ending import capture_failure
from wakelog.engine.operations import checked_note, operator, wake_above_cancelled
from wakelog.engine.record import ownership
from wakelog.engine.record.log import RunLog
from wakelog.model import events as ev
from wakelog.model.errors import Busy, Conflict, StepError, UsageError
from wakelog.model.history import CallRecord
from wakelog.model.rows import RunRow
from wakelog.model.values import Captured, Classes, capture
from wakelog.storage.appender import Draft, row_of
from wakelog.storage.interfaces import Storage

NO_RESULT: Any = object()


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

    log.amend(decide)
    return wake_above_cancelled(storage, row_of(storage, run_id))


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
