"""A run's whole story as plain JSON: what `show` draws."""

from collections import defaultdict
from datetime import datetime
from typing import Any

from wakelog.engine import operations
from wakelog.engine.record import ownership
from wakelog.engine.record.log import RunLog
from wakelog.model import events as ev
from wakelog.model.history import CallRecord
from wakelog.model.rows import RunRow
from wakelog.model.values import plain, preview
from wakelog.model.values.display import arguments_preview

_PREVIEW_BYTES = 4096  # previews of a growing transcript must not cost its square


def describe(log: RunLog, row: RunRow, events: list[ev.Event] | None) -> dict[str, Any]:
    """Pass the run's `events` to have its calls described too."""
    history, row = log.history, ownership.as_seen(row)
    stop = history.last_stop if row.stop_seq else None
    outcome = plain(log.payloads.read(stop.payload)) if stop and stop.payload else None
    failure = outcome if outcome and row.status == "failed" else {}
    described = {
        "id": row.id,
        "status": row.status,
        "reason": row.reason,
        "result": outcome if row.status == "succeeded" else None,
        "executed": row.executed,
        "reused": row.reused,
        "workflow": row.workflow,
        "goal": row.goal,
        "source": history.workflow.source,
        "arguments": plain(log.payloads.read(history.arguments)),
        "parent": row.parent,
        "forked_from": history.created.forked_from,
        "created_at": _time(row.created_at),
        "updated_at": _time(row.updated_at),
        "spent": history.spent._asdict(),
        "budget": history.budget and vars(history.budget),
        "difference": stop.difference.why if stop and stop.difference else None,
        "traceback": failure.get("traceback"),
        "raised_at": failure.get("raised_at"),
        "bad_input": bool(stop and stop.bad_input),
        "next": _next_command(log, row),
    }
    if events is None:
        return described
    by_call: dict[int, list[ev.CallEvent]] = defaultdict(list)
    for event in events:
        if isinstance(event, ev.CallEvent):
            by_call[event.call].append(event)
    unused, is_live = set(stop.unused if stop else ()), ownership.has_live_owner(row)
    return described | {
        "interruptions": sum(isinstance(event, ev.RunInterrupted) for event in events),
        "branches": {path: plain(log.payloads.read(it)) for path, it in history.labels.items()},
        "calls": [
            _call(log, record, by_call[number], is_live, number in unused)
            for number, record in history.calls.items()
        ],
    }


def _time(moment: datetime | None) -> str | None:
    return moment.isoformat().replace("+00:00", "Z") if moment else None


def _call(
    log: RunLog, record: CallRecord, events: list[ev.CallEvent], is_live: bool, unused: bool
) -> dict[str, Any]:
    start, attempts = record.start, _attempts(events)
    state: str = record.state
    if state == "open":
        is_step_under_way = start.kind == "step" and attempts[-1]["outcome"] is None
        state = ("running" if is_live else "interrupted") if is_step_under_way else "waiting"
    for attempt in attempts:
        attempt["outcome"] = attempt["outcome"] or (
            state if attempt is attempts[-1] else "interrupted"
        )
    arguments = log.payloads.read_start(start.payload, _PREVIEW_BYTES)
    arguments = {k: v for k, v in arguments.items() if v is not None and not k.startswith("^")}
    result = None
    if record.outcome and state == "succeeded":
        result = preview(log.payloads.read_start(record.outcome.payload, _PREVIEW_BYTES))
    return {
        "call": start.call,
        "branch": start.branch,
        "ordinal": start.ordinal,
        "kind": start.kind,
        "name": start.name,
        "state": state,
        "superseded": record.superseded or ("no longer made" if unused else None),
        "arguments": "" if start.kind == "race" else arguments_preview(arguments),
        "result": result,
        "child": start.child,
        "until": _time(start.until),
        "attempts": attempts,
        "decisions": [
            {"action": event.action, "by": event.by, "note": event.note, "time": _time(event.time)}
            for event in events
            if isinstance(event, ev.CallResolved)
        ],
    }


def _attempts(events: list[ev.CallEvent]) -> list[dict[str, Any]]:
    attempts: dict[int, dict[str, Any]] = {}
    number = 1
    for event in events:
        if isinstance(event, ev.CallStarted | ev.AttemptStarted):
            number, began = getattr(event, "attempt", 1), event.time
            attempts[number] = {"attempt": number, "started_at": _time(began), "seconds": None}
            attempts[number] |= {"outcome": None, "error": None, "usd": 0.0, "tokens": 0}
        elif isinstance(event, ev.UsageReported):
            attempts[event.attempt]["usd"] = round(attempts[event.attempt]["usd"] + event.usd, 10)
            attempts[event.attempt]["tokens"] += event.tokens
        elif isinstance(event, ev.AttemptFailed | ev.CallSucceeded | ev.CallCancelled):
            attempt = attempts[number]
            attempt["seconds"] = max(0.0, (event.time - began).total_seconds())
            if isinstance(event, ev.AttemptFailed):
                attempt["outcome"], attempt["error"] = event.how, event.error
            elif attempt["error"] is None:
                succeeded = isinstance(event, ev.CallSucceeded)
                attempt["outcome"] = "succeeded" if succeeded else "cancelled"
    return list(attempts.values())


def _next_command(log: RunLog, row: RunRow) -> list[str]:
    """The arguments of the `wakelog` command most likely to be wanted next."""
    history = log.history
    if row.status in ("succeeded", "cancelled"):
        return ["log", row.id]
    is_live = ownership.has_live_owner(row)
    carry_on = ["log", row.id, "--follow"] if is_live else ["resume", row.id]
    if history.fatal and history.cleanup:
        return [*carry_on, "--at", str(history.fatal[0])]
    if row.status == "failed":
        has_failures = any(record.state == "failed" for record in history.current())
        return [*carry_on, "--retry-failed"] if has_failures and not history.fatal else carry_on
    if row.status == "blocked":
        if is_live and (unsettled := operations.unsettled(log)):
            return ["resolve", row.id, str(unsettled[0].start.call), "--retry"]
        reached = history.budget and history.budget.reached_by(history.spent, new_call=True)
        if reached and not is_live:
            limits = {k: v for k, v in vars(history.budget).items() if v is not None}
            raised = (
                f"{k}={2 * max(v, getattr(history.spent, k)) or 1}" for k, v in limits.items()
            )
            return [*carry_on, "--budget", ",".join(raised)]
    if row.status == "waiting":
        return _awaited_signal(log) or carry_on
    return carry_on


def _awaited_signal(log: RunLog) -> list[str] | None:
    for record in log.history.current():
        if record.state != "open":
            continue
        if record.start.kind == "receive":
            name = log.payloads.read(record.start.payload)["name"]
            if log.history.inbox.oldest(name):
                return None
            return ["signal", log.run_id, name, "VALUE"]
        if record.start.child:
            child = RunLog.load(log.storage, record.start.child, missing_ok=True)
            if command := _awaited_signal(child):
                return command
    return None
