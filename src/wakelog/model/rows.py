"""The mutable rows that are derived from a run's events, and how events change them."""

from collections.abc import Iterable
from datetime import datetime
from typing import Any, NamedTuple

from wakelog.model import events as ev
from wakelog.model.chain import valid_text

STORE_CHAIN = "-store"  # the id under which acts on the store are chained; no run can have it


class RunRow(NamedTuple):
    id: str
    workflow: str
    goal: str | None
    parent: str | None
    status: ev.Status
    reason: str
    created_at: datetime
    updated_at: datetime
    wake_at: datetime | None  # when resuming would get the run further
    stop_seq: int | None  # the `run.stopped` event that set the status
    executed: int
    reused: int
    usd: float
    tokens: int
    calls: int
    owner: str | None
    lease_seconds_left: float | None  # by the database's clock


_RUNNING = {"status": "running", "reason": "in progress", "wake_at": None}
_TOTALS = ("executed", "reused", "usd", "tokens", "calls")


def row_changes(events: Iterable[ev.Event]) -> dict[str, Any]:
    """The columns that `events` set. Applied to a whole journal, this gives the whole row."""
    changes: dict[str, Any] = {}
    for event in events:
        if type(event) in _CHANGES_ROW:
            changes |= _columns_set_by(event)
            changes["updated_at"] = event.time
    for column in ("reason", "goal") if changes else ():
        if changes.get(column):
            changes[column] = valid_text(changes[column]).replace("\0", "\\x00")
    return changes


def _columns_set_by(event: ev.Event) -> dict[str, Any]:
    match event:
        case ev.StoreCreated():
            return {"workflow": "", "status": "", "reason": "", "created_at": event.time}
        case ev.RunCreated():
            reason = f"forked from {event.forked_from}" if event.forked_from else "not started"
            return _described(event.workflow) | {
                "parent": event.parent,
                "status": "queued",
                "reason": reason,
                "created_at": event.time,
            }
        case ev.RunStarted():
            return _RUNNING | _described(event.workflow) | {"owner": event.owner, "stop_seq": None}
        case ev.RunContinued():
            return _RUNNING
        case ev.RunInterrupted():
            return {"status": "interrupted", "reason": "its process died", "owner": None}
        case ev.RunWaiting():
            return {"status": event.status, "reason": event.reason, "wake_at": event.wake_at}
        case ev.RunStopped():
            copied = {key: getattr(event, key) for key in ("status", "reason", "wake_at", *_TOTALS)}
            return copied | {"owner": None, "stop_seq": event.seq}
        case _:
            return {"wake_at": event.time}


def _described(workflow: ev.Origin | None) -> dict[str, Any]:
    return {"workflow": workflow.name, "goal": workflow.goal} if workflow else {}


_CHANGES_ROW = frozenset(
    {
        ev.RunCreated,
        ev.RunStarted,
        ev.RunContinued,
        ev.RunInterrupted,
        ev.RunWaiting,
        ev.RunStopped,
        ev.SignalSent,
        ev.CallResolved,
        ev.ApprovalAnswered,
        ev.StoreCreated,
    }
)


class ApprovalRow(NamedTuple):
    id: str
    run_id: str
    call: int
    seq: int  # of its `approval.requested` event
    is_open: bool


class ApprovalChange(NamedTuple):
    """With an `id`, a new request. Without, the closing of a call's requests, or of all."""

    call: int | None
    id: str | None = None
    seq: int = 0


_CHANGES_APPROVALS = frozenset(
    {ev.ApprovalRequested, ev.ApprovalAnswered, ev.ApprovalExpired}
    | {ev.CallCancelled, ev.CallsSuperseded, ev.RunStopped}
)


def approval_changes(events: Iterable[ev.Event]) -> list[ApprovalChange]:
    changes = []
    for event in events:
        if type(event) not in _CHANGES_APPROVALS:
            continue
        match event:
            case ev.ApprovalRequested():
                changes.append(ApprovalChange(event.call, event.id, event.seq))
            case ev.CallEvent():
                changes.append(ApprovalChange(event.call))
            case ev.CallsSuperseded():
                changes += map(ApprovalChange, event.calls)
            case ev.RunStopped(status="succeeded" | "cancelled"):
                changes.append(ApprovalChange(None))
    return changes
