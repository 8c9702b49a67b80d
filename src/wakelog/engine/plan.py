"""Replaying a run without launching or writing anything."""

from dataclasses import dataclass
from typing import Any

from wakelog.engine.opening import Intent, opening_events
from wakelog.engine.record import ownership
from wakelog.engine.record.log import RunLog
from wakelog.engine.workflow.definition import Workflow
from wakelog.engine.workflow.replay import Replay
from wakelog.model import events as ev
from wakelog.model.errors import NondeterminismError


@dataclass(frozen=True)
class PlannedCall:
    run_id: str  # differs from the plan's for a call of a child run
    call: int | None  # its number, if it has a record
    name: str
    why: str | None = None


@dataclass(frozen=True)
class Plan:
    """What a resume would do, as far as can be known without running a step."""

    run_id: str
    reused: list[PlannedCall]  # the step calls that the record answers
    restarts: list[PlannedCall]  # the first live call of each branch; what follows them runs too
    difference: str | None  # the first place where the code and the record disagree
    blocked: str | None  # why the resume would block at once


def rehearse(log: RunLog, workflow: Workflow[..., Any], intent: Intent) -> Replay | str:
    """Replay as far as the record goes, or say why the run would not even start.

    Only `log`, in memory, is changed.
    """
    row = log.storage.journal.row(log.run_id)
    if row and ownership.has_live_owner(row):
        row = row._replace(status="waiting")  # not a crash
    for seq, draft in enumerate(opening_events(log, row, workflow, intent, ""), 1):
        draft.event.seq = log.head.seq + seq
        log.history.apply(draft.event)
    if stop := log.history.last_stop:
        return stop.reason
    replay = Replay(log, workflow, intent)  # type: ignore[abstract]  # a loop without I/O
    try:
        replay.advance()
    except NondeterminismError as error:
        replay.obstacle = str(error)
    replay.tear_down()
    return replay


def plan(log: RunLog, workflow: Workflow[..., Any], intent: Intent) -> Plan:
    replay = rehearse(log, workflow, intent)
    if isinstance(replay, str):
        return Plan(log.run_id, [], [], None, replay)
    result = Plan(log.run_id, [], [], _why(replay.difference), replay.obstacle)
    _describe(replay, result)
    return result


def _describe(replay: Replay, result: Plan) -> None:
    result.reused.extend(
        PlannedCall(run_id, record.start.call, record.start.name)
        for run_id, record in replay.reused
    )
    for request in [] if replay.finished or replay.obstacle else replay.unanswered:
        if inner := request.look_inside(replay):
            _describe(inner, result)
            if inner.unanswered and not inner.finished:
                continue
        recorded = request.branch.recorded and request.branch.recorded.calls.get(request.ordinal)
        number = request.difference.call if request.difference else None
        number = recorded.start.call if recorded else number
        result.restarts.append(PlannedCall(replay.log.run_id, number, request.name, request.why))


def _why(difference: ev.Difference | None) -> str | None:
    return difference.why if difference else None
